//! What each reduction does with a chunk, in the tiled loop and in the streaming loop.

mod arg;
mod exact;
mod float_sum;
mod log_sum_exp;
mod monoids;

pub(crate) use arg::Arg;
pub(crate) use exact::Exact;
pub(crate) use float_sum::{FloatSum, Mean};
pub(crate) use log_sum_exp::LogSumExp;
pub(crate) use monoids::{AbsMax, Extreme, IntegerMean, IntegerSum, MinMax};
use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{Format, cast};

/// The most rows that are interleaved.
pub(crate) const INTERLEAVED_ROWS: usize = 4;

/// Turns an earlier result back into a total, if that can be done.
pub(crate) type Resume<Output, Total> = Option<fn(Output) -> Total>;

pub(crate) trait Accumulator {
    type Input: Element;
    /// The running result of one output.
    type Total: Copy + Send + Sync;
    type Output: Copy + Send;

    const IDENTITY: Self::Total;
    const RESUME: Resume<Self::Output, Self::Total>;
    /// Whether results depend on where elements are, so that [`Indices`] must be right.
    const INDEXED: bool = false;
    /// Whether the kernels take chunks of any size, and no result depends on where they are cut.
    const EXACT: bool = false;

    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    /// The tiled loop: lanes hold parts of one output. Each of `totals` takes a row of `len`.
    fn rows(rows: Rows<'_, Self::Input>, len: usize, indices: Indices, totals: &mut [Self::Total]);
    /// The streaming loop: lanes hold different outputs, one for each of `totals`.
    fn columns(rows: Rows<'_, Self::Input>, indices: Indices, totals: &mut [Self::Total]);
    fn finish(total: Self::Total, count: usize) -> Self::Output;
}

/// An [`Accumulator`] as a value. The loops round the kernels are then compiled once for each type of
/// total, and not for each of the seventy reductions.
pub(crate) struct Operation<T> {
    pub(crate) format: Format,
    pub(crate) identity: T,
    pub(crate) is_indexed: bool,
    pub(crate) is_exact: bool,
    pub(crate) can_resume: bool,
    /// Merges each of the later totals into the earlier.
    pub(crate) merge: fn(&mut [T], &[T]),
    /// These take rows as bytes, with their stride in elements.
    pub(crate) rows: fn(Rows<'_, u8>, usize, Indices, &mut [T]),
    pub(crate) columns: fn(Rows<'_, u8>, Indices, &mut [T]),
}

impl<T: Copy> Operation<T> {
    pub(crate) const fn of<A: Accumulator<Total = T>>() -> Self {
        Self {
            format: format_of::<A::Input>(),
            identity: A::IDENTITY,
            is_indexed: A::INDEXED,
            is_exact: A::EXACT,
            can_resume: A::RESUME.is_some(),
            merge: |earlier, later| {
                earlier.iter_mut().zip(later).for_each(|(a, &b)| *a = A::merge(*a, b))
            },
            rows: |rows, len, at, totals| A::rows(rows.typed(), len, at, totals),
            columns: |rows, at, totals| A::columns(rows.typed(), at, totals),
        }
    }
}

const fn format_of<T: Element>() -> Format {
    T::FORMAT
}

/// The row-major indices of a chunk's elements, or of its rows, within the reduced axes.
#[derive(Clone, Copy)]
pub(crate) struct Indices {
    pub(crate) first: usize,
    pub(crate) index_stride: usize,
}

/// Contiguous rows.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) stride: usize,
    pub(crate) count: usize,
    pub(crate) access: Access,
}

/// The fastest way to read some rows. It is a hint, and never affects a result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// One row after another, with no software prefetch.
    Sequential,
    /// The same with software prefetches, for long rows that no cache holds.
    Prefetched,
    /// A few cache lines of each row alternately, so that the hardware prefetches several streams.
    Interleaved,
}

impl<'a> Rows<'a, u8> {
    #[inline]
    fn typed<T: Element>(self) -> Rows<'a, T> {
        Rows { data: cast(self.data), stride: self.stride, count: self.count, access: self.access }
    }
}

impl<'a, T> Rows<'a, T> {
    pub(crate) fn one(data: &'a [T]) -> Self {
        Self { data, stride: 0, count: 1, access: Access::Sequential }
    }

    #[inline(always)]
    fn run(&self, row: usize, first: usize, len: usize) -> &'a [T] {
        &self.data[row * self.stride + first..][..len]
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use tilewise_dtypes::f16;
    use tilewise_testkit::{Number, random};

    use super::*;

    fn interleaving_agrees<A: Accumulator<Input: Number, Total: PartialEq + Debug>>() {
        let stride = 2500;
        let data = random::<A::Input>(1, INTERLEAVED_ROWS * stride);
        let indices = Indices { first: 0, index_stride: 1 };
        for len in [0, 63, 64, 257, 1024, 1025, 2499] {
            for count in 1..=INTERLEAVED_ROWS {
                let rows = Rows { data: &data, stride, count, access: Access::Sequential };
                let mut got = vec![A::IDENTITY; count];
                let mut want = got.clone();
                // The second chunk continues the totals.
                for _chunk in 0..2 {
                    A::rows(Rows { access: Access::Interleaved, ..rows }, len, indices, &mut got);
                    A::rows(rows, len, indices, &mut want);
                }
                assert_eq!(got, want, "{count} rows of {len}");
            }
        }
    }

    /// Only some CPUs choose this access, so the test asks for it.
    #[test]
    fn interleaved_rows_have_the_totals_of_sequential_ones() {
        interleaving_agrees::<FloatSum<f32, false>>();
        interleaving_agrees::<FloatSum<f16, true>>();
        interleaving_agrees::<Exact<IntegerSum<i8, false>>>();
        interleaving_agrees::<Exact<Extreme<f32, false>>>();
        interleaving_agrees::<Exact<Extreme<i8, true>>>();
        interleaving_agrees::<Exact<MinMax<f16>>>();
    }
}
