//! Conversion among the float types.

use crate::internal::{Block, BlockMut, copy, same_len};
use crate::{Float, Result};

/// Converts `input` into `out`.
///
/// Rounding is to nearest, ties to even. Subnormals, infinities and NaN are kept.
///
/// # Errors
///
/// If the lengths differ.
pub fn convert<T: Float, U: Float>(input: &[T], out: &mut [U]) -> Result<()> {
    same_len("out", out.len(), input.len())?;
    copy(Block::row(input), BlockMut::row(out));
    Ok(())
}
