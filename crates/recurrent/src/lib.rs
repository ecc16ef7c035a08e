#![doc = include_str!("../README.md")]

mod attention;
mod cache;
mod convolution;
mod state;
mod work;

pub use attention::{LinearAttention, Tokens};
pub use cache::{StateCache, StateConfig, StateId};
pub use convolution::CausalConv;
pub use state::State;
pub use tilewise_dtypes::{
    AnyFloat, DynView, DynViewMut, Dynamic, Element, Error, ErrorKind, Float, FloatType, Result,
    View, ViewMut, bf16, f16, simd_tier,
};
pub use tilewise_tasks::{Executor, Team, with_executor};
