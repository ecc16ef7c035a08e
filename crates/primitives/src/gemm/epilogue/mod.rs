//! What happens to finished accumulators on their way to C.

mod float;
mod integer;

pub(super) use float::{FloatEpilogue, RowScaled};
pub(super) use integer::{IntegerEpilogue, round_wrapping};
use tilewise_strided::MatMut;
use tilewise_tile::{PANEL, Staging};

use crate::work::pieces;

/// Some rows of one panel of accumulators.
type Accumulators<T> = [[T; PANEL]];

/// Where some accumulators start.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    /// In C, and so in a residual.
    pub(super) matrix: usize,
    pub(super) row: usize,
    pub(super) column: usize,
    /// The same row, numbered through all the matrices of a batch.
    pub(super) row_among_all: usize,
    /// In B, and so in its scales and its bias. For experts, B is wider than C.
    pub(super) column_of_b: usize,
}

pub(super) trait Epilogue<T>: Sync {
    /// Prefetches what finishing reads for a panel that starts at this column of B.
    fn prefetch(&self, _column_of_b: usize) {}

    /// Like [`finish`](Self::finish), for at most [`PANEL`] rows.
    fn finish_rows(
        &self,
        acc: &mut Accumulators<T>,
        c: MatMut<'_>,
        at: Corner,
        staging: &mut Staging,
    );

    /// Writes one panel of accumulators to `c`.
    fn finish(
        &self,
        acc: &mut Accumulators<T>,
        mut c: MatMut<'_>,
        at: Corner,
        staging: &mut Staging,
    ) {
        let [height, width] = c.as_ref().shape();
        // Each stage of the epilogue then finds its block in L1.
        for rows in pieces(0..height, PANEL) {
            let [row, row_among_all] = [at.row, at.row_among_all].map(|first| first + rows.start);
            let at = Corner { row, row_among_all, ..at };
            self.finish_rows(&mut acc[rows.clone()], c.part(rows, 0..width), at, staging);
        }
    }
}
