#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod amp;
mod attention;
mod cost;
mod exchange;
mod fault;
mod graph;
mod memory;
mod pipeline;
mod profile;
mod program;
mod simulator;
mod target;
mod tensor;
mod value;
mod vertex;
pub mod vertices;
mod weights;
mod worker;

pub use attention::{Attention, AttentionRun, AttentionShape};
pub use fault::{Fault, FaultKind, Result};
pub use graph::{ComputeSet, Graph, Mapping, Stream};
pub use pipeline::CachePipeline;
pub use profile::{Cycles, Profile, Step};
pub use program::{Program, Transfer};
pub use simulator::Simulator;
pub use target::Target;
pub use tensor::Tensor;
pub use tilewise_dtypes::{Element, Error, ErrorKind, View, ViewMut, f16};
pub use tilewise_kv_pack::ipu::{SequenceAxis, ShiftShape};
pub use tilewise_tasks::{Executor, Team, with_executor};
pub use value::{Scalar, Value};
pub use vertex::{Field, Vertex, Workers};
pub use worker::Worker;
