//! Rounding operands into the form that the kernels read.

use std::slice;

use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::cast_mut;
use tilewise_simd::math::round_to_bf16;
use tilewise_simd::{Bf16Dots, Bf16Unit, Lane, Simd, dispatch, each_vector, with_bf16_dots};
use tilewise_strided::{MatMut, MatRef, copy};

use crate::floats::with_widened;
use crate::{COLUMN_GROUP, PANEL};

/// Rounds `values` where they lie. They stay `f32`.
pub fn round_floats(values: &mut [f32]) {
    dispatch!(|s| round_floats_on(s, values));
}

#[inline(always)]
fn round_floats_on<S: Simd>(s: S, values: &mut [f32]) {
    each_vector!(S, values.len(), |lanes| {
        let rounded = round_to_bf16(s, s.load(&values[lanes()]));
        s.store(&mut values[lanes()], rounded);
    });
}

/// Makes rows of A ready for [`Block::multiply`](super::Block::multiply), where they lie. If their
/// depth is odd, a zero must follow it.
pub fn round_rows(rows: &mut [[f32; PANEL]]) {
    let Some(unit) = Bf16Unit::current() else { return round_floats(rows.as_flattened_mut()) };
    with_bf16_dots!(unit, |d| d.run(
        #[inline(always)]
        || pair_in_place(d, rows)
    ));
}

/// Zeroes one element of a row that is [ready](round_rows).
pub fn zero_in_row(row: &mut [f32], index: usize) {
    match Bf16Unit::current() {
        Some(_) => cast_mut(row)[index] = bf16::ZERO,
        None => row[index] = 0.0,
    }
}

#[inline(always)]
fn pair_in_place<S: Simd, D: Bf16Dots<Tier = S>>(d: D, rows: &mut [[f32; PANEL]]) {
    let s = d.tier();
    for row in rows {
        for lane in (0..PANEL / 2).step_by(S::LANES) {
            let first = s.load_whole(&row[2 * lane..]);
            let second = s.load_whole(&row[2 * lane + S::LANES..]);
            s.store_whole(&mut row[lane..], s.as_floats(d.pair_along(first, second)));
        }
    }
}

/// Makes one row of `pairs` from each two of `b`, padded with zeros. `b` has at most [`PANEL`]
/// rows, and goes through `spare` unless they are contiguous.
pub(super) fn interleave(unit: Bf16Unit, b: MatRef<'_>, pairs: &mut [i32], spare: &mut [f32]) {
    let b = if b.strides()[1] == 1 {
        b
    } else {
        copy(b, MatMut::rows(spare, b.shape(), PANEL));
        MatRef::rows(spare, b.shape(), PANEL)
    };
    with_bf16_dots!(unit, |d| with_widened!(b.format(), |T| d.run(
        #[inline(always)]
        // SAFETY: the rows are contiguous by now, and `T` is the format's type.
        || unsafe { interleave_on::<_, _, T>(d, b, pairs.as_chunks_mut().0) }
    )));
}

/// # Safety
///
/// `b` has contiguous rows of `T`.
#[inline(always)]
unsafe fn interleave_on<S: Simd, D: Bf16Dots<Tier = S>, T: Lane>(
    d: D,
    b: MatRef<'_>,
    pairs: &mut [[i32; PANEL]],
) {
    let s = d.tier();
    let [depth, width] = b.shape();
    let row = |index: usize| -> &[T] {
        let start = b.as_ptr().cast::<T>().wrapping_add(index * b.strides()[0]);
        // SAFETY: the matrix checked its rows, and the caller vouches for their elements.
        if index < depth { unsafe { slice::from_raw_parts(start, width) } } else { &[] }
    };
    for (index, pairs) in pairs[..depth.div_ceil(2)].iter_mut().enumerate() {
        let even = row(2 * index);
        let odd = row(2 * index + 1);
        if let (Some(even), Some(odd)) = (even.first_chunk::<PANEL>(), odd.first_chunk::<PANEL>()) {
            for lane in (0..PANEL).step_by(S::LANES) {
                let paired = d.pair_across(s.load(&even[lane..]), s.load(&odd[lane..]));
                s.store_int(&mut pairs[lane..], paired);
            }
            continue;
        }
        for lane in (0..width.next_multiple_of(COLUMN_GROUP)).step_by(S::LANES) {
            let even = s.load(even.get(lane..).unwrap_or_default());
            let odd = s.load(odd.get(lane..).unwrap_or_default());
            s.store_int(&mut pairs[lane..], d.pair_across(even, odd));
        }
    }
}
