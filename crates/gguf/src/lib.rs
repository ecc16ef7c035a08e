#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod context;
mod file;
mod header;
mod reader;
mod shards;
mod tensor;
mod value;

pub use file::Gguf;
pub use header::Header;
pub use shards::first_shard;
pub use tensor::{Tensor, TensorInfo};
pub use tilewise_dtypes::{
    BlockFormat, DynView, Error, ErrorKind, FloatType, Result, WeightType, Weights,
};
pub use value::Value;
