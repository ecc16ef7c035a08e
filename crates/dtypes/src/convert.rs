//! Conversion among the float types.

use crate::internal::{Block, BlockMut, copy, same_len};
use crate::{Float, Result};

/// Converts `x` into `out`.
///
/// Rounding is to nearest, ties to even. Subnormals, infinities and NaN are kept.
///
/// # Errors
///
/// If the lengths differ.
pub fn convert<T: Float, U: Float>(x: &[T], out: &mut [U]) -> Result<()> {
    same_len("out", out.len(), x.len())?;
    copy(Block::row(x), BlockMut::row(out));
    Ok(())
}
