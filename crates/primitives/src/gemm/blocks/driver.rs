//! The loops round the tile for block weights.
//!
//! All of A is rounded or packed first, once for all workers. A task is then one strip times one
//! panel, whose weights it reads from end to end.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_strided::{Buffer, MatMut, Placement, Raw, RawMut, copy};
use tilewise_tile::blocks::{BlockPanel, SCRATCH};
use tilewise_tile::{PANEL, panel_range};

use super::packed::PackedBlocks;
use super::rounded::RoundedRows;
use crate::gemm::blocking::{GRAIN, strip_height, work};
use crate::gemm::epilogue::{Epilogue, FloatEpilogue};
use crate::rows::{RowShape, read_row};
use crate::work::{Batches, with_scratch};

/// `a` has the leading axes of `c`, which is not empty.
pub(crate) fn run_rounded(
    a: &RoundedRows,
    b: &PackedBlocks,
    c: RawMut<'_>,
    epilogue: &FloatEpilogue<'_>,
) -> Result<()> {
    let all_rows = RowShape::new("c", c.shape())?.count;
    run(b, c, epilogue, &|panel, rows, sums, scratch| {
        panel.multiply_rounded(&a.chunks, all_rows, rows, sums, scratch)
    })
}

/// As [`run_rounded`].
pub(crate) fn run_floats(
    a: &Raw<'_>,
    b: &PackedBlocks,
    c: RawMut<'_>,
    epilogue: &FloatEpilogue<'_>,
) -> Result<()> {
    thread_local!(static PACKED: Cell<Buffer> = Cell::default());
    let RowShape { count: all_rows, len: k } = RowShape::new("a", a.shape())?;
    let len = element_count("a", &[k.div_ceil(PANEL), all_rows, PANEL])?;
    tilewise_tasks::with_spare(&PACKED, |buffer| {
        let packed = buffer.at_least::<f32>(len)?.as_chunks_mut::<PANEL>().0;
        Batches::new(packed.len(), PANEL).fill(packed, &|first, rows| {
            for (index, packed) in (first..).zip(rows) {
                let columns = panel_range(index / all_rows, k);
                let packed = MatMut::row(&mut packed[..columns.len()]);
                copy(read_row(a, index % all_rows).part(0..1, columns), packed);
            }
        });
        run(b, c, epilogue, &|panel, rows, sums, scratch| {
            panel.multiply_floats(packed, all_rows, rows, sums, scratch)
        })
    })
}

/// Takes a panel, a strip among the rows of all batches, its sums, and scratch.
type Multiply<'a> = &'a (dyn Fn(BlockPanel<'_>, Range<usize>, &mut [f32], &mut [f32]) + Sync);

fn run(
    b: &PackedBlocks,
    c: RawMut<'_>,
    epilogue: &FloatEpilogue<'_>,
    multiply: Multiply<'_>,
) -> Result<()> {
    let [k, n] = b.shape;
    let m = c.shape()[c.shape().len() - 2];
    let batches = c.layout().count() / (m * n);
    let panels = n.div_ceil(PANEL);
    let workers = tilewise_tasks::workers(work(batches, [m, n, k]), 2 * GRAIN);
    let height = strip_height(m, batches * panels, workers);
    let strips = m.div_ceil(height);

    with_scratch(workers, batches * strips * panels, SCRATCH + height * PANEL, &|scratch, task| {
        let panel = task % panels;
        let first = task / panels % strips * height;
        let batch = task / panels / strips;
        let rows = first..m.min(first + height);
        let (scratch, sums) = scratch.split_at_mut(SCRATCH);
        multiply(b.panel(panel), batch * m + rows.start..batch * m + rows.end, sums, scratch);

        let placement = Placement::matrix_of(c.layout(), batch).part(rows, panel_range(panel, n));
        // SAFETY: this function owns C, tasks partition it, and it does not overlap itself.
        let c = unsafe { c.matrix(placement) };
        epilogue.finish(sums, c, batch, [first, panel * PANEL], scratch);
    })
}
