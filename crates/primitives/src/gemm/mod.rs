//! Matrix products.

mod blocking;
mod driver;
mod epilogue;
mod float;
mod integer;
mod packed;
mod pairs;
mod product;
mod rounding;
mod small;
mod stretches;

pub use float::Gemm;
pub use integer::{IntegerGemm, shift_compensation};
pub use packed::PackedMatrix;
pub use product::Matrix;
