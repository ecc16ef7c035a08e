//! Products with block weights.

mod driver;
mod packed;
mod rounded;

pub(super) use driver::{BlockProduct, rows_per_chunk};
pub(super) use packed::PackedBlocks;
pub use rounded::RoundedRows;
pub(super) use rounded::with_rounded;
