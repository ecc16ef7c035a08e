#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod cache;
mod config;
mod handles;
#[doc(hidden)]
pub mod internal;
pub mod ipu;
mod layers;
mod page;
mod pool;
mod saved;
mod sequence;
mod table;

pub use cache::KvCache;
pub use config::{CacheConfig, LayerConfig, Storage, Window};
pub use handles::SequenceId;
pub use tilewise_dtypes::{
    AnyFloat, DynView, DynViewMut, Dynamic, Element, Error, ErrorKind, Float, FloatType, Result,
    View, ViewMut, bf16, f16,
};
pub use tilewise_tasks::{Executor, Team, with_executor};
