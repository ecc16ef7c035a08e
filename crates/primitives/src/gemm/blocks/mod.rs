//! Products with block weights.

mod driver;
mod packed;
mod rounded;

pub(super) use driver::{run_floats, run_rounded};
pub(super) use packed::PackedBlocks;
pub use rounded::RoundedRows;
pub(super) use rounded::with_rounded;
