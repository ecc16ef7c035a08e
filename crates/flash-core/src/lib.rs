#![doc = include_str!("../README.md")]

mod call;
mod context;
mod job;
mod kernel;
mod merge;
mod online;
mod output;
mod plan;
mod scoring;
mod visibility;

pub use call::attention;
pub use context::Context;
pub use merge::{Partial, merge};
pub use online::OnlineSoftmax;
pub use output::Output;
pub use plan::{Heads, Plan, Row, Segment, Strip};
pub use scoring::Scoring;
pub use tilewise_dtypes::{
    Element, Error, ErrorKind, Float, Result, View, ViewMut, bf16, f16, simd_tier,
};
pub use tilewise_kv_pack::{CacheConfig, KvCache, SequenceId, Storage, Window};
pub use visibility::Visibility;
