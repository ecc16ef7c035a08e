//! argmin and argmax.

use std::marker::PhantomData;

use tilewise_dtypes::internal::{bytes, cast};
use tilewise_simd::dispatch;
use tilewise_strided::Ordered;

use super::exact::Monoid;
use super::{Accumulator, Exact, Extreme, Indices, Resume, Rows};

const GROUP: usize = 64;

pub(crate) struct Arg<T, const LEAST: bool>(PhantomData<T>);

impl<T: Ordered, const LEAST: bool> Arg<T, LEAST> {
    /// A key on which equal numbers tie, as do all NaNs, so that the first of them wins.
    #[inline(always)]
    fn rank(x: T) -> T::Key {
        T::tied(Extreme::<T, LEAST>::lift(x))
    }

    /// The place of the first value with this rank. Most ranks have one bit pattern, which is
    /// quicker to look for.
    fn position(values: &[T], rank: T::Key) -> usize {
        if T::is_shared(rank) {
            return dispatch!(|_s| first_match(values, |x| Self::rank(x) == rank));
        }
        let extreme = [Extreme::<T, LEAST>::finish(rank, 1)];
        let bits: T::Key = cast(bytes(&extreme))[0];
        dispatch!(|_s| first_match(cast(bytes(values)), |x: T::Key| x == bits))
    }

    #[inline(always)]
    fn sweep(rows: Rows<'_, T>, indices: Indices, totals: &mut [(T::Key, usize)]) {
        for (group, totals) in totals.chunks_mut(GROUP).enumerate() {
            let mut best = [T::LEAST_KEY; GROUP];
            let mut at = [0_u8; GROUP];
            for row in 0..rows.count {
                for ((best, at), &x) in
                    best.iter_mut().zip(&mut at).zip(rows.run(row, group * GROUP, totals.len()))
                {
                    let rank = Self::rank(x);
                    *at = if rank > *best { row as u8 } else { *at };
                    *best = rank.max(*best);
                }
            }
            for (i, total) in totals.iter_mut().enumerate() {
                *total = Self::merge(
                    *total,
                    (best[i], indices.first + usize::from(at[i]) * indices.index_stride),
                );
            }
        }
    }
}

#[inline(always)]
fn first_match<T: Copy>(values: &[T], matches: impl Fn(T) -> bool) -> usize {
    let mut first = 0;
    for group in values.as_chunks::<GROUP>().0 {
        let mut found = false;
        for &x in group {
            found |= matches(x);
        }
        if found {
            break;
        }
        first += GROUP;
    }
    first + values[first..].iter().take_while(|&&x| !matches(x)).count()
}

impl<T: Ordered, const LEAST: bool> Accumulator for Arg<T, LEAST> {
    type Input = T;
    type Total = (T::Key, usize);
    type Output = usize;
    const IDENTITY: Self::Total = (T::LEAST_KEY, usize::MAX);
    const RESUME: Resume<usize, Self::Total> = None;
    const INDEXED: bool = true;

    #[inline(always)]
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total {
        if b.0 > a.0 || (b.0 == a.0 && b.1 < a.1) { b } else { a }
    }

    /// Finds the extreme without indices, and looks for it only in a chunk that can win.
    fn rows(rows: Rows<'_, T>, len: usize, indices: Indices, totals: &mut [Self::Total]) {
        for (row, total) in totals.iter_mut().enumerate() {
            let values = rows.run(row, 0, len);
            let mut extreme = [T::LEAST_KEY];
            Exact::<Extreme<T, LEAST>>::rows(Rows::one(values), len, indices, &mut extreme);
            let rank = T::tied(extreme[0]);
            if Self::merge(*total, (rank, indices.first)) != *total {
                let position = Self::position(values, rank);
                *total =
                    Self::merge(*total, (rank, indices.first + position * indices.index_stride));
            }
        }
    }

    fn columns(rows: Rows<'_, T>, indices: Indices, totals: &mut [Self::Total]) {
        dispatch!(|_s| Self::sweep(rows, indices, totals));
    }

    fn finish((_, index): Self::Total, _: usize) -> usize {
        index
    }
}
