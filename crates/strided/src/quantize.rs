//! Symmetric 8-bit quantising, shared by the cache and the linear layers.

use tilewise_simd::dispatch;

use crate::{MatMut, MatRef, copy};

/// The largest absolute value, or NaN if there is one.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    dispatch!(|_s| {
        let mut largest = 0;
        for x in values {
            largest = largest.max(x.abs().to_bits());
        }
        f32::from_bits(largest)
    })
}

/// Quantises `row` into the single row `out` and returns the scale: `row ≈ out * scale`.
///
/// `row` is overwritten. The scale is 1 for a row of zeros, and NaN if any value is not finite.
pub fn quantize_row(row: &mut [f32], out: MatMut<'_>) -> f32 {
    let scale = match largest_magnitude(row) {
        0.0 => 1.0,
        finite if finite.is_finite() => (finite / 127.0).max(f32::MIN_POSITIVE),
        _ => f32::NAN,
    };
    dispatch!(|_s| {
        for x in &mut *row {
            *x /= scale;
        }
    });
    copy(MatRef::row(row), out);
    scale
}
