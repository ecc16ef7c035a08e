//! Rounding the rows of A, so that they are multiplied in a narrower type.

use std::cell::Cell;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::Format;
use tilewise_simd::math::round_to_int;
use tilewise_simd::{Simd, dispatch, each_vector};
use tilewise_strided::{Buffer, MatMut, MatRef, Raw, RawMut, copy, largest_magnitude};
use tilewise_tile::Arithmetic;
use tilewise_tile::bf16::{Bf16Pairs, round_floats};
use tilewise_tile::pairs::Pairs;

use crate::rows::{RowShape, read_row, sum_of, widened};
use crate::work::{Batches, pieces};

/// What [`Gemm::run`](crate::Gemm::run) does to `a` before it multiplies.
///
/// A row is rounded the same way in any batch. One that holds a NaN gives NaN, and so does one
/// that holds an infinity and is rounded to integers.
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
    /// To bf16, for any weights but blocks. On bf16 weights, AVX-512 BF16 then doubles the peak, and
    /// counts subnormals as zero. Otherwise the rounded values are multiplied in `f32`, and the last
    /// bits may differ.
    Bf16,
}

/// The most that a row's magnitudes add up to before rounding. Rounding adds at most 2^16 at the
/// greatest depth, and 127 times the total still fits in an `i32`.
const BUDGET: f64 = (1 << 24) as f64;

/// Whether rows that are rounded to bf16 meet weights of this format in an instruction for pairs.
pub(super) fn multiplies_pairs(weights: Format) -> bool {
    weights == Format::Bf16 && Bf16Pairs::is_available()
}

/// Packs `rows` as floats that bf16 holds. Each has an equal part of `packed`.
pub(super) fn pack_as_bf16(rows: MatRef<'_>, _first: usize, packed: &mut [f32]) {
    let stride = packed.len() / rows.shape()[0];
    copy(rows, MatMut::rows(packed, rows.shape(), stride));
    round_floats(packed);
}

/// Lends `job` a scale for each row of `a`.
pub(super) fn with_scales(
    a: Raw<'_>,
    largest_weight: u64,
    job: impl FnOnce(&[f32]) -> Result<()>,
) -> Result<()> {
    thread_local!(static SCALES: Cell<Buffer> = Cell::default());
    let RowShape { count, len } = RowShape::new("a", a.shape())?;
    let budget = if largest_weight <= 127 { BUDGET } else { BUDGET / 2.0 };
    tilewise_tasks::with_spare(&SCALES, |buffer| {
        let scales = buffer.at_least::<f32>(count)?;
        let shared = RawMut::slice(scales);
        Batches::new(count, len).run_with_scratch(len, &|scratch, batch| {
            for row in batch {
                let scale = scale_of(widened(read_row(&a, row), scratch), budget);
                // SAFETY: each row is in one batch, and has a scale of its own.
                unsafe { shared.line(row, 1)[0] = scale };
            }
        })?;
        job(scales)
    })
}

/// NaN if any value is not finite.
fn scale_of(values: &[f32], budget: f64) -> f32 {
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        return f32::NAN;
    }
    let finest = (largest / f32::from(i16::MAX)).max(f32::MIN_POSITIVE);
    let total = dispatch!(|s| total_magnitude(s, values, 1.0 / finest));
    finest * (total / budget).max(1.0) as f32
}

#[inline(always)]
fn total_magnitude<S: Simd>(s: S, values: &[f32], factor: f32) -> f64 {
    sum_of!(s, values.len(), |lanes| s.abs(s.load(&values[lanes()])) * s.splat(factor))
}

/// Rounds `rows` as they are packed, so that no copy of all of A is needed. Each row has an equal
/// part of `packed`, which it pads to whole pairs.
pub(super) fn round_rows(rows: MatRef<'_>, scales: &[f32], packed: &mut [i16]) {
    let [count, len] = rows.shape();
    let wide = &mut [0.0; Pairs::DEPTH];
    let parts = packed.chunks_exact_mut((packed.len() / count).max(1));
    dispatch!(|s| {
        for (row, (out, &scale)) in parts.zip(scales).enumerate() {
            for piece in pieces(0..len, Pairs::DEPTH) {
                let values = widened(rows.part(row..row + 1, piece.clone()), wide);
                round(s, values, scale, &mut out[piece]);
            }
            if len % 2 == 1 {
                out[len] = 0;
            }
        }
    });
}

#[inline(always)]
fn round<S: Simd>(s: S, values: &[f32], scale: f32, out: &mut [i16]) {
    if scale.is_nan() {
        return out.fill(0);
    }
    let out = &mut out[..values.len()];
    let inverse = s.splat(1.0 / scale);
    each_vector!(S, values.len(), |lanes| {
        let rounded = round_to_int(s, s.load(&values[lanes()]) * inverse);
        s.store(&mut out[lanes()], s.as_floats(rounded));
    });
}
