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

/// The scale of a row with this largest magnitude: 1 for zeros, and NaN if it is not finite.
#[inline]
pub fn int8_scale(largest: f32) -> f32 {
    match largest {
        0.0 => 1.0,
        finite if finite.is_finite() => (finite / 127.0).max(f32::MIN_POSITIVE),
        _ => f32::NAN,
    }
}

/// Quantises `row` into the single row `out` and returns the scale: `row ≈ out * scale`.
///
/// `row` is overwritten.
pub fn quantize_row(row: &mut [f32], out: MatMut<'_>) -> f32 {
    let scale = int8_scale(largest_magnitude(row));
    dispatch!(|_s| {
        for x in &mut *row {
            *x /= scale;
        }
    });
    copy(MatRef::row(row), out);
    scale
}
