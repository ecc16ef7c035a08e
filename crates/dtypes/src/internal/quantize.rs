//! Symmetric 8-bit quantising, shared by the cache and the linear layers.

use tilewise_simd::dispatch;

use super::{Block, BlockMut, copy};

/// Quantises `row` into the single row `out` and returns the scale: `row ≈ out * scale`.
///
/// `row` is overwritten. The scale is 1 for a row of zeros, and NaN if any value is not finite.
pub fn quantize_row(row: &mut [f32], out: BlockMut<'_>) -> f32 {
    let scale = dispatch!(|_s| {
        let mut largest = 0;
        for x in &*row {
            largest = largest.max(x.abs().to_bits());
        }
        let scale = match f32::from_bits(largest) {
            0.0 => 1.0,
            finite if finite.is_finite() => (finite / 127.0).max(f32::MIN_POSITIVE),
            _ => f32::NAN,
        };
        for x in &mut *row {
            *x /= scale;
        }
        scale
    });
    copy(Block::row(row), out);
    scale
}
