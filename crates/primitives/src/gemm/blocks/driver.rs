//! The loops round the tile for block weights.
//!
//! The rows of A are rounded or packed first, once for all workers, in chunks of a bounded size. A
//! task is then one strip times one panel, whose weights it reads from end to end.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_strided::{Buffer, MatMut, Placement, Raw, RawMut, copy};
use tilewise_tile::blocks::{BlockPanel, SCRATCH};
use tilewise_tile::{PANEL, TILE_ROWS, panel_range};

use super::packed::PackedBlocks;
use super::rounded::{RoundedRows, with_rounded};
use crate::gemm::batch::{Operands, RowOrder, fold_into_rows};
use crate::gemm::blocking::{GRAIN, strip_height, work};
use crate::gemm::epilogue::{Epilogue, FloatEpilogue};
use crate::rows::read_row;
use crate::work::{Batches, pieces, with_scratch};

/// The most that a calling thread keeps of A. At a depth of 14,336 that is 146 rows of floats, or
/// over 400 rounded ones, so B is read little more often than strips read it anyway.
const CHUNK_BYTES: usize = 8 << 20;

/// The rows of A, of so many bytes each, that are prepared at once.
pub(crate) fn rows_per_chunk(row_bytes: usize) -> usize {
    (CHUNK_BYTES / row_bytes.max(1)).max(4 * TILE_ROWS)
}

/// The weights, and a C that is not empty. A has the leading axes that C was given with.
pub(crate) struct BlockProduct<'a> {
    b: &'a PackedBlocks,
    c: RawMut<'a>,
    epilogue: FloatEpilogue<'a>,
    batches: usize,
    m: usize,
}

/// The same rows of each of some matrices: all the rows, or else of one matrix.
struct Chunk {
    batches: Range<usize>,
    rows: Range<usize>,
}

/// Takes a panel, a strip among the rows of a chunk, its accumulators, and scratch.
type Multiply<'a> = &'a (dyn Fn(BlockPanel<'_>, Range<usize>, &mut [f32], &mut [f32]) + Sync);

impl<'a> BlockProduct<'a> {
    pub(crate) fn new(
        b: &'a PackedBlocks,
        mut c: RawMut<'a>,
        mut epilogue: FloatEpilogue<'a>,
    ) -> Self {
        let residual = epilogue.residual.as_mut().map(|residual| &mut residual.layout);
        fold_into_rows(Operands { residual, ..Operands::default() }, &mut c, RowOrder::Fixed);
        let [ref leading @ .., m, _] = *c.shape() else { unreachable!("C is a matrix") };
        let batches = leading.iter().product();
        Self { b, c, epilogue, batches, m }
    }

    pub(crate) fn run_rounded(&mut self, a: &RoundedRows) -> Result<()> {
        self.run_chunk_of_rounded(a, &Chunk { batches: 0..self.batches, rows: 0..self.m })
    }

    pub(crate) fn round_and_run(&mut self, a: &Raw<'_>) -> Result<()> {
        for chunk in self.chunks(RoundedRows::row_bytes(self.b.shape[0])) {
            with_rounded(a, self.rows_of_a(&chunk), |a| self.run_chunk_of_rounded(a, &chunk))?;
        }
        Ok(())
    }

    pub(crate) fn run_floats(&mut self, a: &Raw<'_>) -> Result<()> {
        thread_local!(static PACKED: Cell<Buffer> = Cell::default());
        let k = self.b.shape[0];
        tilewise_tasks::with_spare(&PACKED, |buffer| {
            for chunk in self.chunks(k.next_multiple_of(PANEL) * size_of::<f32>()) {
                let rows = self.rows_of_a(&chunk);
                let len = element_count("a", &[k.div_ceil(PANEL), rows.len(), PANEL])?;
                let packed = buffer.at_least::<f32>(len)?.as_chunks_mut::<PANEL>().0;
                Batches::new(packed.len(), PANEL).fill(packed, &|first, packed| {
                    for (index, packed) in (first..).zip(packed) {
                        let row = read_row(a, rows.start + index % rows.len());
                        let columns = panel_range(index / rows.len(), k);
                        let packed = MatMut::row(&mut packed[..columns.len()]);
                        copy(row.part(0..1, columns), packed);
                    }
                });
                self.run_chunk(&chunk, &|panel, strip, sums, scratch| {
                    panel.multiply_floats(packed, rows.len(), strip, sums, scratch)
                })?;
            }
            Ok(())
        })
    }

    fn chunks(&self, row_bytes: usize) -> impl Iterator<Item = Chunk> + use<> {
        let Self { batches, m, .. } = *self;
        let most = rows_per_chunk(row_bytes);
        let height = m.div_ceil(m.div_ceil(most)).next_multiple_of(TILE_ROWS);
        pieces(0..batches, (most / m).max(1)).flat_map(move |batches| {
            pieces(0..m, height).map(move |rows| Chunk { batches: batches.clone(), rows })
        })
    }

    /// Counted through all the matrices of the batch.
    fn rows_of_a(&self, Chunk { batches, rows }: &Chunk) -> Range<usize> {
        batches.start * self.m + rows.start..(batches.end - 1) * self.m + rows.end
    }

    fn run_chunk_of_rounded(&mut self, a: &RoundedRows, chunk: &Chunk) -> Result<()> {
        let rows = self.rows_of_a(chunk).len();
        self.run_chunk(chunk, &|panel, strip, sums, scratch| {
            panel.multiply_rounded(&a.chunks, rows, strip, sums, scratch)
        })
    }

    fn run_chunk(&mut self, chunk: &Chunk, multiply: Multiply<'_>) -> Result<()> {
        let Self { b, ref c, ref epilogue, .. } = *self;
        let [k, n] = b.shape;
        let [batches, m] = [chunk.batches.len(), chunk.rows.len()];
        let panels = n.div_ceil(PANEL);
        let workers = tilewise_tasks::workers(work(batches, [m, n, k]), 2 * GRAIN);
        let height = strip_height(m, batches * panels, workers);
        let strips = m.div_ceil(height);

        let tasks = batches * strips * panels;
        with_scratch(workers, tasks, SCRATCH + height * PANEL, &|scratch, task| {
            let panel = task % panels;
            let first = task / panels % strips * height;
            let end = m.min(first + height);
            let batch = task / panels / strips;
            let (scratch, sums) = scratch.split_at_mut(SCRATCH);
            multiply(b.panel(panel), batch * m + first..batch * m + end, sums, scratch);

            let batch = chunk.batches.start + batch;
            let rows = chunk.rows.start + first..chunk.rows.start + end;
            let corner = [rows.start, panel * PANEL];
            let placement =
                Placement::matrix_of(c.layout(), batch).part(rows, panel_range(panel, n));
            // SAFETY: `self` holds C exclusively, the tasks partition the chunk's part of it, and
            // `ViewMut` checked that it does not overlap itself.
            epilogue.finish(sums, unsafe { c.matrix(placement) }, batch, corner, scratch);
        })
    }
}
