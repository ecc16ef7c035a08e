//! What the driver prefetches while it multiplies a block.
//!
//! | Rows of the task | First | Then |
//! |---|---|---|
//! | Few, on packed weights | The memory that follows the block | |
//! | Few, on a plain B | The next block | |
//! | More | The next block | A few [rows](RowPrefetcher) of the next slab of A, or else of C |
//!
//! A single row that [takes a whole panel](Product::multiply_row) does its own prefetching of B, and
//! so do the kernels on rounded bytes.

use std::ops::Range;

use tilewise_strided::MatRef;
use tilewise_tile::{PANEL, Panel, Prefetch, Product, Region};

use super::matrix::PanelOfB;
use super::plan::Task;
use super::problem::Problem;

/// The prefetches that go with `block`, which ends at the depth `done` in `panel`.
#[inline(always)]
pub(super) fn prefetch_for<'a, P: Product<B<'a>: PanelOfB<'a>>>(
    problem: &Problem<'a>,
    task: &Task,
    slab: &Range<usize>,
    [done, panel]: [usize; 2],
    block: &P::B<'a>,
    upcoming: Option<MatRef<'_>>,
) -> Prefetch {
    if P::BLOCKING.prefetches_b {
        return Prefetch::none();
    }
    let height = task.rows.len();
    let (is_streaming, tiles) = (height <= P::BLOCKING.streaming_rows(), P::BLOCKING.tiles(height));
    if is_streaming && problem.b.is_packed() {
        return block.prefetch_beyond(height, tiles);
    }
    let [first, panel] = match panel + 1 {
        _ if done < slab.end => [done, panel],
        next if next < task.panels.end => [slab.start, next],
        // The worker's next task is most likely the next panels.
        next if done == problem.k && next * PANEL < task.columns.end => [0, next],
        _ => [slab.end, task.panels.start],
    };
    let depth = first..problem.k.min(first + P::BLOCKING.depth);
    let next_block = match depth.is_empty() {
        true => Region::EMPTY,
        false => P::B::of(&problem.b, task.matrix, panel).block(depth).region(),
    };
    let rows = upcoming.filter(|_| !is_streaming).map_or(Region::EMPTY, Region::of);
    Prefetch::of_both(next_block, rows, tiles)
}

/// A schedule that prefetches a few rows during each block. If all were prefetched at once, rows
/// that are a power of two apart would evict each other. The rows go with the last blocks, so that
/// they are still in cache when they are needed.
pub(super) struct RowPrefetcher<'a> {
    /// `None` if the rows are gathered from several places. They are then scheduled, but not
    /// prefetched.
    matrix: Option<MatRef<'a>>,
    rows: usize,
    rows_per_block: usize,
    blocks_left: usize,
}

impl<'a> RowPrefetcher<'a> {
    #[inline]
    pub(super) fn new(matrix: Option<MatRef<'a>>, rows: usize, blocks: usize) -> Self {
        let rows_per_block = if rows <= Region::ROWS {
            Region::ROWS
        } else {
            rows.div_ceil(blocks.max(1)).next_multiple_of(Region::ROWS)
        };
        Self { matrix, rows, rows_per_block, blocks_left: blocks }
    }

    /// The rows that go with the next block, which may be none, and their part of the matrix.
    #[inline(always)]
    pub(super) fn next(&mut self) -> (Range<usize>, Option<MatRef<'a>>) {
        self.blocks_left -= 1;
        let end = self.rows.saturating_sub(self.blocks_left * self.rows_per_block);
        let rows = end.saturating_sub(self.rows_per_block)..end;
        let matrix = self.matrix.as_ref().filter(|_| end > 0);
        (rows.clone(), matrix.map(|matrix| matrix.part(rows, 0..matrix.shape()[1])))
    }
}
