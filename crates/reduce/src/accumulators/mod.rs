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

    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    /// The tiled loop: lanes hold parts of one output. Each of `totals` takes a row of `len`.
    fn rows(rows: Rows<'_, Self::Input>, len: usize, indices: Indices, totals: &mut [Self::Total]);
    /// Like [`rows`](Self::rows), for long rows that no cache holds.
    fn distant_rows(
        rows: Rows<'_, Self::Input>,
        len: usize,
        indices: Indices,
        totals: &mut [Self::Total],
    ) {
        Self::rows(rows, len, indices, totals);
    }
    /// The streaming loop: lanes hold different outputs, one for each of `totals`.
    fn columns(rows: Rows<'_, Self::Input>, indices: Indices, totals: &mut [Self::Total]);
    fn finish(total: Self::Total, count: usize) -> Self::Output;
}

/// The row-major indices of a chunk's elements, or of its rows, within the reduced axes.
#[derive(Clone, Copy)]
pub(crate) struct Indices {
    pub(crate) first: usize,
    pub(crate) step: usize,
}

/// Contiguous rows.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) stride: usize,
    pub(crate) count: usize,
}

impl<'a, T> Rows<'a, T> {
    pub(crate) fn one(data: &'a [T]) -> Self {
        Self { data, stride: 0, count: 1 }
    }

    #[inline(always)]
    fn run(&self, row: usize, first: usize, len: usize) -> &'a [T] {
        &self.data[row * self.stride + first..][..len]
    }
}
