//! Cutting a product into tasks. No size here affects the bits of a result.

use std::ops::Range;

use tilewise_simd::tile::{PANEL, TILE_ROWS};

use super::product::Product;

/// A block of B is widened or transposed once for this many rows.
const MAX_ROWS: usize = 264;
/// A task's sums, 400 KiB, stay in the second-level cache...
const SUM_ELEMENTS: usize = 6 * MAX_ROWS * PANEL;
/// ...beside its packed rows of A, 132 KiB.
const A_ELEMENTS: usize = 2 * MAX_ROWS * PANEL;
/// Enough tasks that a slow core holds nobody up.
const TASKS_PER_WORKER: usize = 4;
/// Reading a weight from memory costs about as much as multiplying this many rows by it.
const FETCH_ROWS: usize = 8;
/// The multiply-adds that make another thread worth waking: about 10 µs.
const GRAIN: usize = 500_000;

pub(super) struct Blocking {
    pub(super) workers: usize,
    pub(super) tasks: usize,
    /// The most rows and panels in a task.
    pub(super) rows: usize,
    pub(super) panels: usize,
    /// The blocks of depth for which A is packed at once.
    pub(super) depth_blocks: usize,
    row_blocks: usize,
    column_blocks: usize,
}

#[derive(Clone)]
pub(super) struct Task {
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
}

impl Blocking {
    /// The product has at least one result.
    pub(super) fn new(&Product { batches, m, n, k, .. }: &Product<'_>) -> Self {
        let work = (batches * n).saturating_mul(m + FETCH_ROWS).saturating_mul(k.max(1));
        let workers = tilewise_tasks::workers(work, GRAIN);
        let wanted = if workers == 1 { 1 } else { (workers * TASKS_PER_WORKER).div_ceil(batches) };
        let all_panels = n.div_ceil(PANEL);

        // Columns are cut first, since that repeats only the cheap packing of A. Rows are cut
        // further only when there are too few columns to go round.
        let for_sharing = wanted.div_ceil(all_panels).min(m.div_ceil(8 * TILE_ROWS));
        let rows =
            m.div_ceil(m.div_ceil(MAX_ROWS).max(for_sharing)).next_multiple_of(TILE_ROWS).min(m);
        let row_blocks = m.div_ceil(rows);
        let for_cache = all_panels.div_ceil(SUM_ELEMENTS / PANEL / rows);
        let mut column_blocks = for_cache.max(wanted.div_ceil(row_blocks));
        if !(batches * row_blocks).is_multiple_of(workers) {
            column_blocks = column_blocks.next_multiple_of(workers);
        }
        let column_blocks = column_blocks.min(all_panels);
        let depth_blocks = (A_ELEMENTS / PANEL / rows).min(k.div_ceil(PANEL)).max(1);
        let tasks = batches * row_blocks * column_blocks;
        Self {
            workers,
            tasks,
            rows,
            panels: all_panels.div_ceil(column_blocks),
            depth_blocks,
            row_blocks,
            column_blocks,
        }
    }

    /// Wider tasks come first, so that the narrow ones even out the finish.
    pub(super) fn task(&self, product: &Product<'_>, index: usize) -> Task {
        let (row_block, rest) = (index % self.row_blocks, index / self.row_blocks);
        let (column_block, batch) = (rest % self.column_blocks, rest / self.column_blocks);
        let panels = product.n.div_ceil(PANEL);
        let start = |block: usize| {
            block * (panels / self.column_blocks) + block.min(panels % self.column_blocks)
        };
        Task {
            batch,
            rows: row_block * self.rows..product.m.min((row_block + 1) * self.rows),
            panels: start(column_block)..start(column_block + 1),
        }
    }
}
