//! `ln(Σ e^x)`, as a running maximum and a sum of exponentials below it.

use std::marker::PhantomData;

use tilewise_dtypes::internal::{Format, cast};
use tilewise_simd::math::softmax_weight;
use tilewise_simd::{MAX_LANES, Simd, dispatch};
use tilewise_strided::{MatMut, MatRef, Ordered, copy};

use super::{Accumulator, Indices, Resume, Rows};
use crate::plan::STREAM_ROWS;

const GROUP: usize = 64;
const BLOCK: usize = STREAM_ROWS * GROUP;

pub(crate) struct LogSumExp<T>(PhantomData<T>);

/// The maximum, and the sum of `e^(x - maximum)`.
type Total = (f32, f64);

/// Aligns a stack buffer to a cache line, so that no load straddles two.
#[repr(align(64))]
struct Aligned<T>(T);

impl<T: Ordered> Accumulator for LogSumExp<T> {
    type Input = T;
    type Total = Total;
    type Output = f32;
    const IDENTITY: Total = (f32::NEG_INFINITY, 0.0);
    const RESUME: Resume<f32, Total> = Some(|earlier| (earlier, 1.0));

    fn merge(a: Total, b: Total) -> Total {
        let max = a.0.max(b.0);
        let share = |(own, sum): Total| {
            if own == max { sum } else { sum * (f64::from(own) - f64::from(max)).exp() }
        };
        (max, share(a) + share(b))
    }

    fn rows(rows: Rows<'_, T>, len: usize, _: Indices, totals: &mut [Total]) {
        let Aligned(wide) = &mut Aligned([0.0; BLOCK]);
        for (index, total) in totals.iter_mut().enumerate() {
            for block in rows.run(index, 0, len).chunks(BLOCK) {
                *total = Self::merge(*total, row(whole_vectors(block, wide)));
            }
        }
    }

    fn columns(rows: Rows<'_, T>, _: Indices, totals: &mut [Total]) {
        let Aligned(wide) = &mut Aligned([[0.0; GROUP]; STREAM_ROWS]);
        for (group, totals) in totals.chunks_mut(GROUP).enumerate() {
            for (row, wide) in wide[..rows.count].iter_mut().enumerate() {
                widen(rows.run(row, group * GROUP, totals.len()), wide);
            }
            columns(&wide[..rows.count], totals);
        }
    }

    fn finish((max, sum): Total, _: usize) -> f32 {
        (f64::from(max) + sum.ln()) as f32
    }
}

/// The block as `f32`, padded with values that weigh nothing. It is copied only if it must be.
fn whole_vectors<'a, T: Ordered>(block: &'a [T], wide: &'a mut [f32]) -> &'a [f32] {
    let padded = block.len().next_multiple_of(MAX_LANES);
    if T::FORMAT == Format::F32 && padded == block.len() {
        return cast(block);
    }
    widen(block, wide);
    wide[block.len()..padded].fill(f32::NEG_INFINITY);
    &wide[..padded]
}

fn widen<T: Ordered>(values: &[T], out: &mut [f32]) {
    if T::FORMAT.is_float() {
        return copy(MatRef::row(values), MatMut::row(&mut out[..values.len()]));
    }
    dispatch!(|_s| {
        for (out, x) in out.iter_mut().zip(values) {
            *out = x.as_();
        }
    });
}

fn row(values: &[f32]) -> Total {
    dispatch!(|s| row_on(s, values))
}

fn columns(rows: &[[f32; GROUP]], totals: &mut [Total]) {
    dispatch!(|s| columns_on(s, rows, totals));
}

/// `e^(x - max)`, and 1 where they are equal, so that infinities do not make NaN.
#[inline(always)]
fn weight<S: Simd>(s: S, x: S::F32, max: S::F32) -> S::F32 {
    softmax_weight(s, s.select(s.eq(x, max), s.splat(0.0), x - max))
}

#[inline(always)]
fn row_on<S: Simd>(s: S, values: &[f32]) -> Total {
    let mut max = s.splat(f32::NEG_INFINITY);
    let mut sum = s.splat(0.0);
    for lanes in values.chunks_exact(S::LANES) {
        max = s.max(s.load(lanes), max);
    }
    let max = s.max_lanes(max);
    for lanes in values.chunks_exact(S::LANES) {
        sum = sum + weight(s, s.load(lanes), s.splat(max));
    }
    (max, s.sum_lanes(sum).into())
}

#[inline(always)]
fn columns_on<S: Simd>(s: S, rows: &[[f32; GROUP]], totals: &mut [Total]) {
    for (vector, totals) in totals.chunks_mut(S::LANES).enumerate() {
        let mut earlier = [0.0; MAX_LANES];
        for (earlier, total) in earlier.iter_mut().zip(&*totals) {
            *earlier = total.0;
        }
        let mut max = s.vector(&earlier);
        let mut sum = s.splat(0.0);
        for row in rows {
            max = s.max(s.load(&row[vector * S::LANES..]), max);
        }
        for row in rows {
            sum = sum + weight(s, s.load(&row[vector * S::LANES..]), max);
        }
        let rescale = s.lanes(weight(s, s.vector(&earlier), max));
        let max = s.lanes(max);
        let sum = s.lanes(sum);
        for (lane, total) in totals.iter_mut().enumerate() {
            *total = (max[lane], total.1 * f64::from(rescale[lane]) + f64::from(sum[lane]));
        }
    }
}
