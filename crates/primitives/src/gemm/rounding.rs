//! Rounding the rows of A, so that quantised weights are multiplied as integers.

use std::cell::Cell;

use tilewise_dtypes::internal::{cast_mut, element_count};
use tilewise_dtypes::{Result, View};
use tilewise_simd::math::round_to_int;
use tilewise_simd::{Simd, dispatch, each_vector};
use tilewise_strided::{Buffer, Raw, RawMut, largest_magnitude};

use crate::rows::{RowShape, read_row, sum_of, widened};
use crate::work::Batches;

/// What [`Gemm::run`](crate::Gemm::run) does to `a` before it multiplies.
///
/// A row is rounded the same way in any batch. One that holds a NaN or an infinity gives NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Nothing: the products are in `f32`.
    #[default]
    None,
    /// To 16-bit integers with a scale for each row, for [quantised](crate::PackedMatrix::quantized)
    /// weights. The step is the row's largest magnitude over 32,767, or the sum of its magnitudes
    /// over 2^24 if that is more: over 2^23 for weights that hold -128.
    I16,
    /// To 8-bit integers with an `f32` scale for every 32, for
    /// [block](crate::PackedMatrix::from_blocks) weights. The step is their largest magnitude over 127.
    I8,
}

/// The most that a row's magnitudes add up to before rounding. Rounding adds at most 2^16 at the
/// greatest depth, and 127 times the total still fits in an `i32`.
const BUDGET: f64 = (1 << 24) as f64;

/// Lends `job` the rows of `a` as `i16`, and a scale for each of its rows.
pub(super) fn with_rounded(
    a: Raw<'_>,
    largest_weight: u64,
    job: impl FnOnce(Raw<'_>, &[f32]) -> Result<()>,
) -> Result<()> {
    thread_local!(static ROUNDED: Cell<Buffer> = Cell::default());
    let RowShape { count, len } = RowShape::new("a", a.shape())?;
    let budget = if largest_weight <= 127 { BUDGET } else { BUDGET / 2.0 };
    let words = element_count("a", &[count, 1 + len.div_ceil(2)])?;
    tilewise_tasks::with_spare(&ROUNDED, |buffer| {
        let (scales, rounded) = buffer.at_least::<f32>(words)?.split_at_mut(count);
        let rounded: &mut [i16] = cast_mut(rounded);
        let shared_scales = RawMut::slice(scales);
        let shared_rows = RawMut::slice(rounded);
        Batches::new(count, len).run_with_scratch(len, &|scratch, batch| {
            for row in batch {
                let values = widened(read_row(&a, row), scratch);
                // SAFETY: each row is in one batch, and has a scale and `len` elements of its own.
                unsafe {
                    shared_scales.line(row, 1)[0] =
                        round_row(values, budget, shared_rows.line(row * len, len))
                };
            }
        })?;
        job(Raw::new(View::new(&rounded[..count * len], a.shape())?), scales)
    })
}

/// Returns the scale, which is NaN if any value is not finite.
fn round_row(values: &[f32], budget: f64, out: &mut [i16]) -> f32 {
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        out.fill(0);
        return f32::NAN;
    }
    let finest = (largest / f32::from(i16::MAX)).max(f32::MIN_POSITIVE);
    dispatch!(|s| round_within_budget(s, values, finest, budget, out))
}

#[inline(always)]
fn round_within_budget<S: Simd>(
    s: S,
    values: &[f32],
    finest: f32,
    budget: f64,
    out: &mut [i16],
) -> f32 {
    let len = values.len();
    let inverse = s.splat(1.0 / finest);
    let total = sum_of!(s, len, |lanes| s.abs(s.load(&values[lanes()])) * inverse);
    let scale = finest * (total / budget).max(1.0) as f32;
    let out = &mut out[..len];
    let inverse = s.splat(1.0 / scale);
    each_vector!(S, len, |lanes| {
        let rounded = round_to_int(s, s.load(&values[lanes()]) * inverse);
        s.store(&mut out[lanes()], s.as_floats(rounded));
    });
    scale
}
