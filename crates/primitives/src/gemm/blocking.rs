//! Cutting a product into tasks. No size here affects the bits of a result.

use std::ops::Range;

use tilewise_tile::{PANEL, TILE_ROWS};

use super::product::Product;

/// The rows times the panels in a task, whose sums then stay in the second-level cache...
const MAX_AREA: usize = 1032;
/// ...beside a slab of A, of this many rows of one block.
const A_ROWS: usize = 1032;
/// A worker keeps up to this many rows of one block, about 4 MB, from one task to the next.
const KEPT_ROWS: usize = 16 * A_ROWS;
/// The most rows in a strip: more if B is transposed, which each strip does again.
const MAX_ROWS: usize = 258;
const MAX_TRANSPOSING_ROWS: usize = 516;
/// The same if A is packed for all. The sums of a panel must stay in the second-level cache.
const MAX_SHARED_ROWS: usize = 44 * TILE_ROWS;
/// What taking in a block of B costs, in rows of A packed: as it lies, and if it is transposed.
const BLOCK_COST: usize = 16;
const TRANSPOSED_BLOCK_COST: usize = 64;
/// Enough tasks that a slow core holds nobody up. Fewer are better if each must pack its own rows.
const TASKS_PER_WORKER: usize = 16;
const PACKING_TASKS_PER_WORKER: usize = 4;
/// With more workers than this for each strip, A is packed once for all, if it is within this many
/// rows of one block.
const MOST_PACKERS: usize = 2;
const SHARED_ROWS: usize = 16 * KEPT_ROWS;
/// Reading a weight from memory costs about as much as multiplying this many rows by it.
const FETCH_ROWS: usize = 8;
/// Up to this many rows are bound by reading B, and have no time to spare for fetching more.
pub(super) const STREAMING_ROWS: usize = 4 * TILE_ROWS;
/// The multiply-adds that make another thread worth waking: about 10 µs.
pub(super) const GRAIN: usize = 500_000;

/// What a batch of products costs, in multiply-adds.
#[inline]
pub(super) fn work(batches: usize, [m, n, k]: [usize; 3]) -> usize {
    (batches * n).saturating_mul(m + FETCH_ROWS).saturating_mul(k.max(1))
}

/// The rows in a strip with which `workers` finish soonest, if A is packed already and a task is one
/// strip times one of `panels`. Shorter strips even out the finish, but each fetches B again.
pub(super) fn strip_height(m: usize, panels: usize, workers: usize) -> usize {
    let fewest = m.div_ceil(MAX_SHARED_ROWS);
    let height = |strips: usize| m.div_ceil(strips).next_multiple_of(TILE_ROWS).min(m);
    // In quarters of a task, with one to spare for a worker that is late.
    let time = |&height: &usize| {
        let rounds = (m.div_ceil(height) * panels).div_ceil(workers);
        rounds.saturating_mul(4 * (height + FETCH_ROWS)).saturating_add(height)
    };
    let most = fewest + 4 * (workers - 1) / panels;
    (fewest..=most).map(height).min_by_key(time).unwrap_or(m)
}

pub(super) struct Blocking {
    pub(super) workers: usize,
    pub(super) tasks: usize,
    /// The most rows and panels in a task.
    pub(super) rows: usize,
    pub(super) panels: usize,
    /// The blocks of depth in a slab of A.
    pub(super) slab_blocks: usize,
    /// The slabs that a worker has room for: all of them, two, or none if A is packed for all.
    pub(super) slabs: usize,
    pub(super) strips: usize,
    tasks_per_strip: usize,
}

/// One strip of rows, times some panels.
pub(super) struct Task {
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
}

impl Blocking {
    /// The product has at least one result.
    pub(super) fn new(product: &Product<'_>, block_depth: usize) -> Self {
        let Product { batches, m, n, k, .. } = *product;
        let workers = tilewise_tasks::workers(work(batches, [m, n, k]), GRAIN);
        let panels = n.div_ceil(PANEL);
        let blocks = k.div_ceil(block_depth).max(1);
        let whole = Self {
            workers,
            tasks: batches,
            rows: m,
            panels,
            slab_blocks: blocks,
            slabs: 1,
            strips: 1,
            tasks_per_strip: 1,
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
        let Self { workers, tasks: batches, rows: m, panels, slab_blocks: blocks, .. } = self;
        let (block_cost, most_rows) = if b_has_contiguous_rows {
            (BLOCK_COST, MAX_ROWS)
        } else {
            (TRANSPOSED_BLOCK_COST, MAX_TRANSPOSING_ROWS)
        };
        // A worker packs each of its rows and takes in each of its panels. For a given area, the
        // sum of those costs is least when they are equal.
        let area = (m * panels).div_ceil(workers.div_ceil(batches));
        let ideal = area.saturating_mul(block_cost).isqrt();
        let strips = m.div_ceil(ideal.clamp(8 * TILE_ROWS, most_rows));
        let rows = m.div_ceil(strips).next_multiple_of(TILE_ROWS).min(m);
        // A transposed B keeps its strips, since more of them would transpose it more often.
        let is_shared = workers > MOST_PACKERS * batches * m.div_ceil(rows)
            && (batches * m).saturating_mul(blocks) <= SHARED_ROWS;
        let rows = if is_shared && b_has_contiguous_rows {
            strip_height(m, batches * panels, workers)
        } else {
            rows
        };
        let strips = m.div_ceil(rows);

        let slab_blocks = (A_ROWS / rows).clamp(1, blocks);
        let (slabs, max_area, per_worker) = if is_shared {
            (0, MAX_AREA, TASKS_PER_WORKER)
        } else if rows.saturating_mul(blocks) <= KEPT_ROWS {
            (blocks.div_ceil(slab_blocks), MAX_AREA, TASKS_PER_WORKER)
        } else {
            (2, 2 * MAX_AREA, PACKING_TASKS_PER_WORKER)
        };
        let wanted = if workers == 1 { 1 } else { workers * per_worker };
        let for_cache = panels.div_ceil((max_area / rows).max(1));
        let tasks_per_strip = for_cache.max(wanted.div_ceil(batches * strips)).min(panels);
        Self {
            workers,
            tasks: batches * strips * tasks_per_strip,
            rows,
            panels: panels.div_ceil(tasks_per_strip),
            slab_blocks,
            slabs,
            strips,
            tasks_per_strip,
        }
    }

    pub(super) fn packs_a_for_all(&self) -> bool {
        self.slabs == 0
    }

    /// Strips are counted through all the batches.
    pub(super) fn strip_of(&self, task: usize) -> usize {
        task / self.tasks_per_strip
    }

    /// Tasks that follow each other share their rows of A, or go on to the next ones.
    pub(super) fn task(&self, product: &Product<'_>, index: usize) -> Task {
        if self.strips * self.tasks_per_strip == 1 {
            return Task { batch: index, rows: 0..product.m, panels: 0..self.panels };
        }
        let part = index % self.tasks_per_strip;
        let rest = index / self.tasks_per_strip;
        let strip = rest % self.strips;
        let batch = rest / self.strips;
        let panels = product.n.div_ceil(PANEL);
        let start = |part: usize| (part * panels).div_ceil(self.tasks_per_strip);
        Task {
            batch,
            rows: strip * self.rows..product.m.min((strip + 1) * self.rows),
            panels: start(part)..start(part + 1),
        }
    }
}
