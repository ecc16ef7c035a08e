//! Cutting a product into tasks. No size here affects the bits of a result.

use std::ops::Range;

use tilewise_simd::tile::{PANEL, TILE_ROWS};

use super::product::Product;

/// The rows times the panels in a task, whose sums then stay in the second-level cache...
const MAX_AREA: usize = 2048;
/// ...beside two stretches of A, each of this many rows of one block.
const A_ROWS: usize = 704;
/// What taking in a block of B costs, in rows of A packed: as it lies, and if it is transposed.
const BLOCK_COST: usize = 16;
const TRANSPOSED_BLOCK_COST: usize = 64;
/// Enough tasks that a slow core holds nobody up.
const TASKS_PER_WORKER: usize = 4;
/// Reading a weight from memory costs about as much as multiplying this many rows by it.
const FETCH_ROWS: usize = 8;
/// The multiply-adds that make another thread worth waking: about 10 µs.
pub(super) const GRAIN: usize = 500_000;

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
    pub(super) fn new(&Product { ref b, batches, m, n, k, .. }: &Product<'_>) -> Self {
        let work = (batches * n).saturating_mul(m + FETCH_ROWS).saturating_mul(k.max(1));
        let workers = tilewise_tasks::workers(work, GRAIN);
        let (all_panels, all_blocks) = (n.div_ceil(PANEL), k.div_ceil(PANEL).max(1));
        // The divisions below would show in a product this small.
        if workers == 1 && m.saturating_mul(all_panels.max(all_blocks)) <= A_ROWS {
            let (row_blocks, column_blocks) = (1, 1);
            return Self {
                workers,
                tasks: batches,
                rows: m,
                panels: all_panels,
                depth_blocks: all_blocks,
                row_blocks,
                column_blocks,
            };
        }
        let wanted = if workers == 1 { 1 } else { (workers * TASKS_PER_WORKER).div_ceil(batches) };

        // A task packs each of its rows and takes in each of its panels. For a given area, the
        // sum of those costs is least when they are equal.
        let area = (m * all_panels).div_ceil(wanted).min(MAX_AREA);
        let block_cost = if b.has_contiguous_rows() { BLOCK_COST } else { TRANSPOSED_BLOCK_COST };
        let ideal =
            (area * block_cost).isqrt().max(area / all_panels).clamp(8 * TILE_ROWS, A_ROWS / 2);
        let rows = m.div_ceil(((m + ideal / 2) / ideal).max(1)).next_multiple_of(TILE_ROWS).min(m);
        let row_blocks = m.div_ceil(rows);
        let for_cache = all_panels.div_ceil((MAX_AREA / rows).max(1));
        let mut column_blocks = for_cache.max(wanted.div_ceil(row_blocks));
        if !(batches * row_blocks).is_multiple_of(workers) {
            column_blocks = column_blocks.next_multiple_of(workers);
        }
        let column_blocks = column_blocks.min(all_panels);
        let depth_blocks = (A_ROWS / rows).clamp(1, all_blocks);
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

    /// Tasks that follow each other share their columns of B, or go on to the next ones.
    pub(super) fn task(&self, product: &Product<'_>, index: usize) -> Task {
        if self.row_blocks * self.column_blocks == 1 {
            return Task { batch: index, rows: 0..product.m, panels: 0..self.panels };
        }
        let (row_block, rest) = (index % self.row_blocks, index / self.row_blocks);
        let (column_block, batch) = (rest % self.column_blocks, rest / self.column_blocks);
        let panels = product.n.div_ceil(PANEL);
        let start = |block: usize| (block * panels).div_ceil(self.column_blocks);
        Task {
            batch,
            rows: row_block * self.rows..product.m.min((row_block + 1) * self.rows),
            panels: start(column_block)..start(column_block + 1),
        }
    }
}
