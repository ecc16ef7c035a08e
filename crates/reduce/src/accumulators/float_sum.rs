//! Float sums that are bit-identical on every tier.
//!
//! Elements go to 64 fixed lanes, whatever the vector width. A lane adds at most 16 of them in
//! `f32`, and those blocks are added in `f64`, so the error does not grow with the length.

use std::marker::PhantomData;

use tilewise_dtypes::Float;
use tilewise_dtypes::internal::bytes;
use tilewise_simd::{Cpu, Lane, Simd, dispatch, lanes_of, prefetch_ahead};
use tilewise_strided::with_float;

use super::{Access, Accumulator, INTERLEAVED_ROWS, Indices, Resume, Rows};

const LANES: usize = 64;
const BLOCK: usize = 16 * LANES;
/// Vectors enough for `LANES` on the narrowest tier.
const VECTORS: usize = 16;
/// Rows of fewer bytes are usually in cache, where a prefetch is only overhead.
const WORTH_PREFETCHING: usize = 4096;

pub(crate) struct FloatSum<T, const SQUARED: bool, const MEAN: bool = false>(PhantomData<T>);
pub(crate) type Mean<T> = FloatSum<T, false, true>;

impl<T: Float, const SQUARED: bool, const MEAN: bool> Accumulator for FloatSum<T, SQUARED, MEAN> {
    type Input = T;
    type Total = f64;
    type Output = f32;
    const IDENTITY: f64 = 0.0;
    const RESUME: Resume<f32, f64> = if MEAN { None } else { Some(f64::from) };

    fn merge(a: f64, b: f64) -> f64 {
        a + b
    }

    fn rows(input: Rows<'_, T>, len: usize, _: Indices, totals: &mut [f64]) {
        with_float!(T::FORMAT, |L| rows::<L, SQUARED>(as_lanes(input), len, totals));
    }

    fn columns(input: Rows<'_, T>, _: Indices, totals: &mut [f64]) {
        with_float!(T::FORMAT, |L| columns::<L, SQUARED>(as_lanes(input), totals));
    }

    fn finish(total: f64, count: usize) -> f32 {
        (if MEAN { total / count as f64 } else { total }) as f32
    }
}

#[inline]
fn as_lanes<T: Float, L: Lane>(Rows { data, stride, count, access }: Rows<'_, T>) -> Rows<'_, L> {
    Rows { data: lanes_of(bytes(data)), stride, count, access }
}

fn rows<T: Lane, const SQUARED: bool>(rows: Rows<'_, T>, len: usize, totals: &mut [f64]) {
    if rows.access == Access::Interleaved {
        return dispatch!(|s| interleaved_on::<_, T, SQUARED>(s, rows, len, totals));
    }
    dispatch!(|s| rows_on::<_, T, SQUARED>(s, rows, len, totals));
}

fn columns<T: Lane, const SQUARED: bool>(rows: Rows<'_, T>, totals: &mut [f64]) {
    dispatch!(|s| columns_on::<_, T, SQUARED>(s, rows, totals));
}

/// As arguments, `rows` and `len` stay in registers. A closure would load them again after each store,
/// and on Zen 5 the next row would then wait for this one's horizontal sum.
#[inline(always)]
fn rows_on<S: Simd, T: Lane, const SQUARED: bool>(
    s: S,
    rows: Rows<'_, T>,
    len: usize,
    totals: &mut [f64],
) {
    for (row, total) in totals.iter_mut().enumerate() {
        *total = row_on::<S, T, SQUARED>(s, *total, rows.run(row, 0, len));
    }
}

#[inline(always)]
fn row_on<S: Simd, T: Lane, const SQUARED: bool>(s: S, mut total: f64, values: &[T]) -> f64 {
    // Zen 3's hardware prefetcher follows a row of `f32` better alone.
    let core = Cpu::current().core;
    let is_followed = size_of::<T>() == 4 && core.prefers_few_prefetches();
    let distance = (size_of_val(values) >= WORTH_PREFETCHING && !is_followed)
        .then(|| core.prefetch_distance());
    for block in values.chunks(BLOCK) {
        let mut sums = [s.splat(0.0); VECTORS];
        let (whole, tail) = block.as_chunks::<LANES>();
        for run in whole {
            if let Some(distance) = distance {
                prefetch_ahead(run, distance);
            }
            add::<S, T, SQUARED>(s, &mut sums, run);
        }
        add::<S, T, SQUARED>(s, &mut sums, tail);
        total += sum_of_lanes(s, sums);
    }
    total
}

/// The same additions as [`row_on`], interleaved over a few rows.
#[inline(always)]
fn interleaved_on<S: Simd, T: Lane, const SQUARED: bool>(
    s: S,
    rows: Rows<'_, T>,
    len: usize,
    totals: &mut [f64],
) {
    for start in (0..len).step_by(BLOCK) {
        let end = len.min(start + BLOCK);
        let tail = end - end % LANES;
        let mut sums = [[s.splat(0.0); VECTORS]; INTERLEAVED_ROWS];
        let sums = &mut sums[..totals.len()];
        for first in (start..tail).step_by(LANES) {
            for (row, sums) in sums.iter_mut().enumerate() {
                add::<S, T, SQUARED>(s, sums, rows.run(row, first, LANES));
            }
        }
        for (row, (total, sums)) in totals.iter_mut().zip(sums).enumerate() {
            add::<S, T, SQUARED>(s, sums, rows.run(row, tail, end - tail));
            *total += sum_of_lanes(s, *sums);
        }
    }
}

/// Adds up the lanes pairwise, in a fixed tree: across vectors first, and then within one.
#[inline(always)]
fn sum_of_lanes<S: Simd>(s: S, mut sums: [S::F32; VECTORS]) -> f64 {
    for level in 0..(LANES / S::LANES).ilog2() {
        let half = (LANES / S::LANES) >> (level + 1);
        for vector in 0..half {
            sums[vector] = sums[vector] + sums[vector + half];
        }
    }
    f64::from(s.sum_lanes(sums[0]))
}

#[inline(always)]
fn columns_on<S: Simd, T: Lane, const SQUARED: bool>(s: S, rows: Rows<'_, T>, totals: &mut [f64]) {
    let done = totals.len() / LANES * LANES;
    let (whole, tail) = totals.as_chunks_mut::<LANES>();
    for (index, totals) in whole.iter_mut().enumerate() {
        column_group::<S, T, SQUARED>(s, rows, index * LANES, totals);
    }
    if !tail.is_empty() {
        column_group::<S, T, SQUARED>(s, rows, done, tail);
    }
}

#[inline(always)]
fn column_group<S: Simd, T: Lane, const SQUARED: bool>(
    s: S,
    rows: Rows<'_, T>,
    first: usize,
    totals: &mut [f64],
) {
    let mut sums = [s.splat(0.0); VECTORS];
    for row in 0..rows.count {
        add::<S, T, SQUARED>(s, &mut sums, rows.run(row, first, totals.len()));
    }
    let mut block = [0.0_f32; LANES];
    for vector in 0..LANES / S::LANES {
        s.store(&mut block[vector * S::LANES..], sums[vector]);
    }
    for (total, &sum) in totals.iter_mut().zip(&block) {
        *total += f64::from(sum);
    }
}

/// Adds up to `LANES` values, one to each lane.
#[inline(always)]
fn add<S: Simd, T: Lane, const SQUARED: bool>(s: S, sums: &mut [S::F32; VECTORS], values: &[T]) {
    for vector in 0..LANES / S::LANES {
        if vector * S::LANES < values.len() {
            let x = s.load(&values[vector * S::LANES..]);
            sums[vector] = sums[vector] + if SQUARED { x * x } else { x };
        }
    }
}

#[cfg(test)]
mod tests {
    use tilewise_simd::Tier;

    use super::*;

    #[test]
    fn every_tier_gives_the_same_bits() {
        let values = tilewise_testkit::random::<f32>(1, 5000);
        for len in (0..200).chain([1023, 1025, 4096]) {
            let on = |tier: Tier| {
                let row = &values[..len];
                let rows = Rows { data: &values, stride: 7, count: 16, access: Access::Sequential };
                let mut totals = vec![0.0; len];
                dispatch!(tier, |s| {
                    columns_on::<_, f32, true>(s, rows, &mut totals);
                    totals.extend([
                        row_on::<_, f32, false>(s, 0.0, row),
                        row_on::<_, f32, true>(s, 0.0, row),
                    ]);
                });
                totals
            };
            assert!(
                Tier::available().all(|tier| on(tier) == on(Cpu::current().tier)),
                "length {len}"
            );
        }
    }
}
