#![doc = include_str!("../README.md")]

mod accumulators;
mod driver;
mod kernels;
mod loops;
mod plan;
mod reduction;
mod slices;

pub use kernels::Reducible;
pub use reduction::Reduction;
pub use slices::{abs_max, argmax, argmin, log_sum_exp, max, mean, min, min_max, sum, sum_squares};
pub use tilewise_dtypes::{Element, Error, ErrorKind, Result, View, ViewMut, bf16, f16, simd_tier};
pub use tilewise_tasks::{Executor, Team, for_each_chunk, with_executor};
