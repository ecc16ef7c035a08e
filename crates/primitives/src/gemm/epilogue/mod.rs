//! What happens to finished sums on their way to C.

mod float;
mod integer;

pub(super) use float::{FloatEpilogue, RowScaled, scale_rows};
pub(super) use integer::{IntegerEpilogue, round_wrapping};
use tilewise_strided::MatMut;
use tilewise_tile::PANEL;

use crate::work::pieces;

pub(super) trait Epilogue<Sum>: Sync {
    /// Fetches what finishing reads for each column of a panel.
    fn prefetch(&self, _column: usize) {}

    /// Like [`finish`](Self::finish), for at most [`PANEL`] rows.
    fn finish_block(
        &self,
        sums: &mut [Sum],
        c: MatMut<'_>,
        batch: usize,
        corner: [usize; 2],
        staging: &mut [f32],
    );

    /// Writes one panel of `sums` to `c`, which starts at `[row, column]` of its matrix.
    fn finish(
        &self,
        sums: &mut [Sum],
        mut c: MatMut<'_>,
        batch: usize,
        [row, column]: [usize; 2],
        staging: &mut [f32],
    ) {
        let [height, width] = c.as_ref().shape();
        // Each stage finds a block in the first-level cache.
        for rows in pieces(0..height, PANEL) {
            let sums = &mut sums[rows.start * PANEL..rows.end * PANEL];
            let corner = [row + rows.start, column];
            self.finish_block(sums, c.part(rows, 0..width), batch, corner, staging);
        }
    }
}
