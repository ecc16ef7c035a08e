//! What happens to finished accumulators on their way to C.

mod float;
mod integer;

pub(super) use float::{FloatEpilogue, RowScaled};
pub(super) use integer::{IntegerEpilogue, round_wrapping};
use tilewise_strided::MatMut;
use tilewise_tile::{PANEL, Staging};

use crate::work::pieces;

/// Where some accumulators start.
#[derive(Clone, Copy)]
pub(super) struct Origin {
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
    fn finish_block(
        &self,
        sums: &mut [[T; PANEL]],
        c: MatMut<'_>,
        at: Origin,
        staging: &mut Staging,
    );

    /// Writes one panel of accumulators to `c`.
    fn finish(
        &self,
        sums: &mut [[T; PANEL]],
        mut c: MatMut<'_>,
        at: Origin,
        staging: &mut Staging,
    ) {
        let [height, width] = c.as_ref().shape();
        // Each stage of the epilogue then finds its block in L1.
        for rows in pieces(0..height, PANEL) {
            let at = Origin {
                row: at.row + rows.start,
                row_among_all: at.row_among_all + rows.start,
                ..at
            };
            self.finish_block(&mut sums[rows.clone()], c.part(rows, 0..width), at, staging);
        }
    }
}
