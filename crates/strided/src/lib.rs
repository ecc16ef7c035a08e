#![doc = include_str!("../README.md")]

mod axes;
mod buffer;
mod copy;
mod formats;
mod matrix;
mod order;
mod quantize;
mod raw;

pub use axes::{Axis, merge_axes};
pub use buffer::Buffer;
pub use copy::copy;
pub use matrix::{MatMut, MatRef, Placement};
pub use order::Ordered;
pub use quantize::{int8_scale, largest_magnitude, quantize_row};
pub use raw::{Raw, RawMut};
