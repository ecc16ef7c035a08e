#![doc = include_str!("../README.md")]

mod batch;
mod call;
mod context;
mod job;
mod kernel;
mod merge;
mod online;
mod output;
mod paged;
mod plain_rows;
mod plan;
mod prefixes;
mod schedule;
mod scoring;
mod shapes;
mod shard;
mod strip;
mod tree;
mod visibility;

pub use batch::{Heads, Segment};
pub use call::attention;
pub use context::Context;
pub use merge::{Partial, merge};
pub use online::OnlineSoftmax;
pub use output::Output;
pub use plan::Plan;
pub use scoring::Scoring;
pub use shard::ShardState;
pub use strip::{Row, Strip};
pub use tilewise_dtypes::{
    AnyFloat, DynView, DynViewMut, Dynamic, Element, Error, ErrorKind, Float, FloatType, Result,
    View, ViewMut, bf16, bf16_instructions, f16, has_bf16_products, simd_tier,
};
pub use tilewise_kv_pack::{CacheConfig, KvCache, LayerConfig, SequenceId, Storage, Window};
pub use tilewise_tasks::{Executor, Team, for_each_chunk, with_executor};
pub use visibility::Visibility;
