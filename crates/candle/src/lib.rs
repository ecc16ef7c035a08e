#![doc = include_str!("../README.md")]

mod attention;
mod cache;
mod gradients;
mod linear;
mod tensor;

pub use attention::attention;
pub use cache::KvCache;
pub use candle_core;
pub use linear::Linear;
pub use tilewise_flash_core::{Executor, Scoring, Storage, Team, Visibility, with_executor};
pub use tilewise_primitives::Rounding;
