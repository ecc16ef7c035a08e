//! Matrix products.

mod ahead;
mod batch;
mod blocking;
mod blocks;
mod driver;
mod elements;
mod epilogue;
mod float;
mod grouped;
mod integer;
mod matrix;
mod overflow;
mod packed;
mod product;
mod rounding;
mod slabs;
mod small;

pub use blocks::RoundedRows;
pub use float::Gemm;
pub use integer::{IntegerGemm, scaled_shift_compensation, shift_compensation};
pub use matrix::Matrix;
pub use packed::PackedMatrix;
pub use rounding::Rounding;
