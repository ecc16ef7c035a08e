//! Cutting a product into tasks. No size here affects the bits of a result.

use std::ops::Range;

use tilewise_simd::tile::{PANEL, TILE_ROWS};

use super::product::Product;

/// The rows times the panels in a task, whose sums then stay in the second-level cache...
const MAX_AREA: usize = 1032;
/// ...beside a stretch of A, of this many rows of one block.
const A_ROWS: usize = 1032;
/// A worker keeps up to this many rows of one block, about 4 MB, from one task to the next.
const KEPT_ROWS: usize = 16 * A_ROWS;
/// The most rows in a task: more if B is transposed, which each block of rows does again.
const MAX_ROWS: usize = 258;
const MAX_TRANSPOSING_ROWS: usize = 516;
/// What taking in a block of B costs, in rows of A packed: as it lies, and if it is transposed.
const BLOCK_COST: usize = 16;
const TRANSPOSED_BLOCK_COST: usize = 64;
/// Enough tasks that a slow core holds nobody up. Fewer are better if each must pack its own rows.
const TASKS_PER_WORKER: usize = 16;
const PACKING_TASKS_PER_WORKER: usize = 4;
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
    /// The blocks of depth in a stretch of A.
    pub(super) depth_blocks: usize,
    /// The stretches that a worker has room for: all of them, or two.
    pub(super) stretches: usize,
    row_blocks: usize,
    column_blocks: usize,
}

#[derive(Clone, Default)]
pub(super) struct Task {
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
}

impl Blocking {
    /// The product has at least one result.
    pub(super) fn new(product @ &Product { batches, m, n, k, .. }: &Product<'_>) -> Self {
        let work = (batches * n).saturating_mul(m + FETCH_ROWS).saturating_mul(k.max(1));
        let workers = tilewise_tasks::workers(work, GRAIN);
        let (panels, blocks) = (n.div_ceil(PANEL), k.div_ceil(product.block_depth()).max(1));
        let whole = Self {
            workers,
            tasks: batches,
            rows: m,
            panels,
            depth_blocks: blocks,
            stretches: 1,
            row_blocks: 1,
            column_blocks: 1,
        };
        // The divisions in `cut` would show in a product this small.
        if workers == 1 && m.saturating_mul(panels.max(blocks)) <= MAX_TRANSPOSING_ROWS {
            whole
        } else {
            whole.cut(product.b.has_contiguous_rows())
        }
    }

    /// Cuts up tasks that are each a whole matrix.
    fn cut(self, b_has_contiguous_rows: bool) -> Self {
        let Self { workers, tasks: batches, rows: m, panels, depth_blocks: blocks, .. } = self;
        let (block_cost, most_rows) = if b_has_contiguous_rows {
            (BLOCK_COST, MAX_ROWS)
        } else {
            (TRANSPOSED_BLOCK_COST, MAX_TRANSPOSING_ROWS)
        };
        // A worker packs each of its rows and takes in each of its panels. For a given area, the
        // sum of those costs is least when they are equal.
        let area = (m * panels).div_ceil(workers.div_ceil(batches));
        let ideal = area.saturating_mul(block_cost).isqrt();
        let row_blocks = m.div_ceil(ideal.clamp(8 * TILE_ROWS, most_rows));
        let rows = m.div_ceil(row_blocks).next_multiple_of(TILE_ROWS).min(m);
        let row_blocks = m.div_ceil(rows);

        let depth_blocks = (A_ROWS / rows).clamp(1, blocks);
        let (stretches, max_area, per_worker) = if rows.saturating_mul(blocks) <= KEPT_ROWS {
            (blocks.div_ceil(depth_blocks), MAX_AREA, TASKS_PER_WORKER)
        } else {
            (2, 2 * MAX_AREA, PACKING_TASKS_PER_WORKER)
        };
        let wanted = if workers == 1 { 1 } else { workers * per_worker };
        let for_cache = panels.div_ceil((max_area / rows).max(1));
        let column_blocks = for_cache.max(wanted.div_ceil(batches * row_blocks)).min(panels);
        Self {
            workers,
            tasks: batches * row_blocks * column_blocks,
            rows,
            panels: panels.div_ceil(column_blocks),
            depth_blocks,
            stretches,
            row_blocks,
            column_blocks,
        }
    }

    /// Tasks that follow each other share their rows of A, or go on to the next ones.
    pub(super) fn task(&self, product: &Product<'_>, index: usize) -> Task {
        if self.row_blocks * self.column_blocks == 1 {
            return Task { batch: index, rows: 0..product.m, panels: 0..self.panels };
        }
        let (column_block, rest) = (index % self.column_blocks, index / self.column_blocks);
        let (row_block, batch) = (rest % self.row_blocks, rest / self.row_blocks);
        let panels = product.n.div_ceil(PANEL);
        let start = |block: usize| (block * panels).div_ceil(self.column_blocks);
        Task {
            batch,
            rows: row_block * self.rows..product.m.min((row_block + 1) * self.rows),
            panels: start(column_block)..start(column_block + 1),
        }
    }
}
