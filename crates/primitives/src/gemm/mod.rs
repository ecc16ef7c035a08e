//! Matrix products. The public types check their arguments into a `Problem`, the `tile` crate
//! chooses a micro-kernel, and `driver` runs the loops round it.

mod batch;
mod driver;
mod epilogue;
mod experts;
mod float;
mod integer;
mod linear;
mod matrix;
mod overflow;
mod packed;
mod packed_a;
mod packed_blocks;
mod packed_elements;
mod plan;
mod prefetch;
mod problem;
mod rounded;
mod rounding;
mod small;

pub use float::Gemm;
pub use integer::{IntegerGemm, scaled_shift_compensation, shift_compensation};
pub use linear::Linear;
pub use matrix::Matrix;
pub use packed::PackedMatrix;
pub use rounded::RoundedRows;
pub use rounding::Rounding;
