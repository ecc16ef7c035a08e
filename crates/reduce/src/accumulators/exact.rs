//! Reductions that are integer operations, and so exact in any order. The compiler vectorises
//! their loops for each tier.

use tilewise_dtypes::Element;
use tilewise_simd::{Cpu, LINE, Simd, dispatch, outline, prefetch_ahead, with_tier};

use super::{Access, Accumulator, INTERLEAVED_ROWS, Indices, Resume, Rows};

/// From this many bytes in a row, it pays to start with a scalar loop up to a cache-line boundary.
const ALIGN_FROM_BYTES: usize = 16 << 10;

/// The prefetching loop keeps 64 totals, and merges four elements into each before it stores them.
const PREFETCHING_LANES: usize = LINE;
const PREFETCHING_GROUP: usize = 4 * PREFETCHING_LANES;

pub(crate) trait Monoid {
    type Input: Element;
    type Total: Copy + Send + Sync;
    type Output: Copy + Send;
    const IDENTITY: Self::Total;
    const RESUME: Resume<Self::Output, Self::Total>;

    fn lift(x: Self::Input) -> Self::Total;
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    fn finish(total: Self::Total, count: usize) -> Self::Output;

    #[inline(always)]
    fn fold<S: Simd>(total: Self::Total, values: &[Self::Input]) -> Self::Total {
        fold_each::<Self>(total, values)
    }
}

#[inline(always)]
pub(super) fn fold_each<M: Monoid + ?Sized>(mut total: M::Total, values: &[M::Input]) -> M::Total {
    for &x in values {
        total = M::merge(total, M::lift(x));
    }
    total
}

pub(crate) struct Exact<M>(M);

impl<M: Monoid> Accumulator for Exact<M> {
    type Input = M::Input;
    type Total = M::Total;
    type Output = M::Output;
    const IDENTITY: M::Total = M::IDENTITY;
    const RESUME: Resume<M::Output, M::Total> = M::RESUME;
    const EXACT: bool = true;

    fn merge(a: M::Total, b: M::Total) -> M::Total {
        M::merge(a, b)
    }

    fn rows(rows: Rows<'_, M::Input>, len: usize, _: Indices, totals: &mut [M::Total]) {
        let done = match rows.access {
            // With wider totals, the plain loop is as fast or faster.
            Access::Prefetched if const { size_of::<M::Total>() <= 2 } => {
                dispatch!(|_s| along_prefetching::<M>(rows, len, totals))
            }
            Access::Interleaved => with_tier!(|s| interleaved_on::<_, M>(s, rows, len, totals)),
            _ => 0,
        };
        let rest = Rows { data: &rows.data[done..], ..rows };
        dispatch!(|s| along::<_, M>(s, rest, len - done, totals));
    }

    fn columns(rows: Rows<'_, M::Input>, _: Indices, totals: &mut [M::Total]) {
        dispatch!(|_s| sweep::<M>(rows, totals));
    }

    fn finish(total: M::Total, count: usize) -> M::Output {
        M::finish(total, count)
    }
}

#[inline(always)]
fn along<S: Simd, M: Monoid>(_: S, rows: Rows<'_, M::Input>, len: usize, totals: &mut [M::Total]) {
    for (row, slot) in totals.iter_mut().enumerate() {
        let mut total = *slot;
        let mut rest = rows.run(row, 0, len);
        while !rest.is_empty() {
            // A long row is cut at its first cache line, so that no load straddles two.
            let head = rest.as_ptr().align_offset(LINE);
            let whole = head == 0 || size_of_val(rest) < ALIGN_FROM_BYTES;
            let run;
            (run, rest) = rest.split_at(if whole { rest.len() } else { head.min(rest.len()) });
            total = M::fold::<S>(total, run);
        }
        *slot = total;
    }
}

/// Takes the whole groups of each row, and returns their length. A prefetch would stop the compiler from vectorising [`along`]'s loop.
#[inline(always)]
fn along_prefetching<M: Monoid>(
    rows: Rows<'_, M::Input>,
    len: usize,
    out: &mut [M::Total],
) -> usize {
    let distance = Cpu::current().core.prefetch_distance();
    for (row, total) in out.iter_mut().enumerate() {
        let mut lanes = [M::IDENTITY; PREFETCHING_LANES];
        for group in rows.run(row, 0, len).as_chunks::<PREFETCHING_GROUP>().0 {
            prefetch_ahead(group, distance);
            for lane in 0..PREFETCHING_LANES {
                let at = |quarter: usize| M::lift(group[quarter * PREFETCHING_LANES + lane]);
                let of_group = M::merge(M::merge(at(0), at(1)), M::merge(at(2), at(3)));
                lanes[lane] = M::merge(of_group, lanes[lane]);
            }
        }
        for lane in lanes {
            *total = M::merge(*total, lane);
        }
    }
    len - len % PREFETCHING_GROUP
}

/// The cores that gain from this have AVX2, so it is compiled for no other tier.
fn interleaved_on<S: Simd, M: Monoid>(
    s: S,
    rows: Rows<'_, M::Input>,
    len: usize,
    totals: &mut [M::Total],
) -> usize {
    if const { S::LANES == 8 } { outline!(s, interleaved::<M>(rows, len, totals)) } else { 0 }
}

/// Reads four cache lines of each row alternately. Returns how many elements of each row that
/// covers.
#[inline(always)]
fn interleaved<M: Monoid>(rows: Rows<'_, M::Input>, len: usize, totals: &mut [M::Total]) -> usize {
    let per_line = LINE / size_of::<M::Input>();
    let rounds = len / (4 * per_line);
    let mut lanes = [[M::IDENTITY; LINE]; INTERLEAVED_ROWS];
    for round in 0..rounds {
        for (row, lanes) in lanes[..totals.len()].iter_mut().enumerate() {
            let lines = rows.run(row, round * 4 * per_line, 4 * per_line);
            for lane in 0..per_line {
                let mut total = lanes[lane];
                for line in 0..4 {
                    total = M::merge(total, M::lift(lines[line * per_line + lane]));
                }
                lanes[lane] = total;
            }
        }
    }
    for (total, lanes) in totals.iter_mut().zip(&lanes) {
        for &lane in &lanes[..per_line] {
            *total = M::merge(*total, lane);
        }
    }
    rounds * 4 * per_line
}

/// Four rows a sweep, so that the totals are loaded and stored a quarter as often.
#[inline(always)]
fn sweep<M: Monoid>(rows: Rows<'_, M::Input>, totals: &mut [M::Total]) {
    let len = totals.len();
    let whole = rows.count / 4 * 4;
    for row in (0..whole).step_by(4) {
        let a = rows.run(row, 0, len);
        let b = rows.run(row + 1, 0, len);
        let c = rows.run(row + 2, 0, len);
        let d = rows.run(row + 3, 0, len);
        for ((((total, &a), &b), &c), &d) in totals.iter_mut().zip(a).zip(b).zip(c).zip(d) {
            *total = M::merge(
                *total,
                M::merge(M::merge(M::lift(a), M::lift(b)), M::merge(M::lift(c), M::lift(d))),
            );
        }
    }
    for row in whole..rows.count {
        for (total, &x) in totals.iter_mut().zip(rows.run(row, 0, len)) {
            *total = M::merge(*total, M::lift(x));
        }
    }
}
