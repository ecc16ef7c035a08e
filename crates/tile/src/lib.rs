#![doc = include_str!("../README.md")]

mod arithmetic;
pub mod bf16;
#[cfg(feature = "integers")]
pub mod blocks;
mod fetch;
pub mod floats;
mod kernel;
mod loops;
pub mod nibbles;
#[cfg(feature = "integers")]
pub mod pairs;
pub mod rotation;
mod shape;

pub use arithmetic::Arithmetic;
pub use fetch::{Fetching, Lookahead, Region};
pub use shape::{COLUMN_GROUP, Extent, PANEL, STAGING, TILE_ROWS, panel_range, row_tiles};
