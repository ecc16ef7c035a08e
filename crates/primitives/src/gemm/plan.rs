//! Cutting a product into tasks. No size that is chosen here affects a result.

use std::ops::Range;

use tilewise_tile::{Blocking, PANEL};

use super::problem::{Groups, Problem};
use crate::routing::Expert;

/// Rows of C times panels that one task accumulates. A row of a panel is 64 `f32`, so 1032 of them
/// are 258 KiB: half of Zen 3's L2. A slab of A takes the other half.
const MAX_AREA: usize = 1032;
/// The most packed A that a worker keeps from one task to the next: 258 rows at a depth of 4,096.
const KEPT_BYTES: usize = 258 * 4096 * size_of::<f32>();
/// A is packed once for all workers only if that takes no more memory than their own copies would,
/// clamped to this range.
pub(super) const SHARED_BYTES: Range<usize> = 8 << 20..64 << 20;
/// Staging one block of B takes about as long as packing this many rows of A, or four times as long
/// if B must be transposed.
const BLOCK_COST: usize = 16;
const TRANSPOSED_BLOCK_COST: usize = 64;
/// With 16 tasks each, workers finish within a sixteenth of each other. If each task must pack its
/// own rows of A, fewer tasks are faster.
const TASKS_PER_WORKER: usize = 16;
const PACKING_TASKS_PER_WORKER: usize = 4;
/// If more workers than this would each pack the same strip, A is packed once for all.
const MOST_PACKERS: usize = 2;
/// Reading a weight from memory takes about as long as multiplying this many rows by it.
const READ_ROWS: usize = 8;

/// What a product costs, in multiply-adds.
#[inline]
pub(super) fn work(problem: &Problem<'_>) -> usize {
    let rows = match problem.groups {
        Groups::Matrices { count, rows } => count.saturating_mul(rows + READ_ROWS),
        Groups::Experts(experts) => problem.c.shape()[0] + experts.len() * READ_ROWS,
    };
    rows.saturating_mul(problem.n).saturating_mul(problem.k.max(1))
}

/// The sizes of A, in the form that a micro-kernel packs it.
#[derive(Clone, Copy)]
pub(super) struct PackedSize {
    pub(super) rows: usize,
    pub(super) blocks: usize,
    /// Of one row of one block.
    pub(super) bytes: usize,
    pub(super) is_packed_already: bool,
}

pub(super) struct TaskPlan {
    pub(super) tasks: usize,
    /// The most rows in a task, and the most panels whose accumulators it holds at once.
    pub(super) rows: usize,
    pub(super) open_panels: usize,
    /// Whether all of A is packed before any task runs.
    pub(super) shares_a: bool,
    /// Whether a worker holds all blocks of its strip. If not, it alternates between two slabs.
    pub(super) keeps_a: bool,
    grid: TaskGrid,
}

/// How a task's index maps to its rows and panels.
struct TaskGrid {
    /// The most rows in any strip, as whole tiles.
    strip_rows: usize,
    tile_rows: usize,
    tasks_per_strip: usize,
    /// The most panels that one group reaches into.
    panels: usize,
}

/// One strip of a group's rows, times some panels.
pub(super) struct Task {
    /// The matrix of the batch, and its first row among all.
    pub(super) matrix: usize,
    pub(super) first_row: usize,
    pub(super) rows: Range<usize>,
    /// The group's columns of B, and the task's share of their panels.
    pub(super) columns: Range<usize>,
    pub(super) panels: Range<usize>,
}

impl TaskPlan {
    /// The product has at least one result.
    #[inline]
    pub(super) fn new(
        problem: &Problem<'_>,
        blocking: &Blocking,
        a: PackedSize,
        workers: usize,
    ) -> Self {
        let panels = problem.n.div_ceil(PANEL);
        // A product this small is one task. The divisions in `cut` would be a noticeable part of
        // its time.
        if let Groups::Matrices { count, rows } = problem.groups
            && workers == 1
            && rows.saturating_mul(panels.max(a.blocks)) <= MAX_AREA / 2
        {
            let grid = TaskGrid { strip_rows: rows, tile_rows: 1, tasks_per_strip: 1, panels };
            let shares_a = a.is_packed_already;
            return Self { tasks: count, rows, open_panels: 1, shares_a, keeps_a: true, grid };
        }
        Self::cut(problem, blocking, a, workers)
    }

    fn cut(problem: &Problem<'_>, blocking: &Blocking, a: PackedSize, workers: usize) -> Self {
        let Problem { n, k, .. } = *problem;
        let tile_rows = blocking.tile_rows;
        let row_bytes = a.blocks.max(1).saturating_mul(a.bytes);
        let budget = (workers * KEPT_BYTES).clamp(SHARED_BYTES.start, SHARED_BYTES.end);
        let can_share = a.rows.saturating_mul(row_bytes) <= budget;
        let mut shares_a = a.is_packed_already || (blocking.packs_once && can_share);
        let mut most_rows = blocking.strip_rows;
        if blocking.packs_once && (!shares_a || problem.sources.is_some()) {
            most_rows = (KEPT_BYTES / row_bytes / tile_rows * tile_rows)
                .clamp(blocking.streaming_rows(), most_rows);
        }

        let mut panels = n.div_ceil(PANEL);
        let (strip_rows, rows, strips) = match problem.groups {
            Groups::Matrices { count, rows: m } => {
                let share = (m * panels).div_ceil(workers.div_ceil(count));
                let most = cheapest_height(share, most_rows, problem.b.is_transposed(), blocking);
                let mut rows = even_height(m, most, tile_rows);
                shares_a |= can_share && m > 1 && workers > MOST_PACKERS * count * m.div_ceil(rows);
                // A transposed B keeps its strips, since more of them would transpose it more often.
                if shares_a && !problem.b.is_transposed() {
                    rows = quickest_height(m, count * panels, workers, blocking);
                }
                (rows, rows, count * m.div_ceil(rows))
            }
            Groups::Experts(experts) => {
                // An expert that starts within a panel may reach into one more.
                panels += usize::from(!n.is_multiple_of(PANEL));
                let tallest = experts.iter().map(|expert| expert.slots.len()).max().unwrap_or(0);
                let strips = experts.len() + problem.c.shape()[0] / most_rows;
                (most_rows, tallest.min(most_rows), strips)
            }
        };

        let is_one_slab = blocking.slab_size / rows >= a.blocks;
        let keeps_a = shares_a || is_one_slab || rows.saturating_mul(row_bytes) <= KEPT_BYTES;
        let (max_area, per_worker) = if keeps_a {
            (MAX_AREA, TASKS_PER_WORKER)
        } else {
            (2 * MAX_AREA, PACKING_TASKS_PER_WORKER)
        };
        let for_balance = if workers == 1 { 1 } else { (workers * per_worker).div_ceil(strips) };
        // The panels of a task reuse each slab of A while it is in L2, so more panels are better,
        // up to the size of the accumulators. With only one slab there is no such gain, and a task
        // needs only enough panels to outweigh its overhead.
        let panel_work = (rows + READ_ROWS).saturating_mul(k.max(1)).saturating_mul(PANEL);
        let most_panels = if is_one_slab { blocking.grain / panel_work } else { max_area / rows };
        let tasks_per_strip = panels.div_ceil(most_panels.max(1)).max(for_balance).min(panels);
        let open_panels = if is_one_slab { 1 } else { panels.div_ceil(tasks_per_strip) };
        let grid = TaskGrid { strip_rows, tile_rows, tasks_per_strip, panels };
        Self { tasks: strips * tasks_per_strip, rows, open_panels, shares_a, keeps_a, grid }
    }

    /// The task with this index. Consecutive tasks have the same rows of A, or the next ones, so a
    /// worker can often reuse what it packed. With experts, a few indices have no task.
    #[inline]
    pub(super) fn task(&self, problem: &Problem<'_>, index: usize) -> Option<Task> {
        let TaskGrid { strip_rows, tile_rows, tasks_per_strip, panels } = self.grid;
        let (strip, panels) = match tasks_per_strip {
            1 => (index, 0..panels),
            parts => {
                let start = |part: usize| (part * panels).div_ceil(parts);
                (index / parts, start(index % parts)..start(index % parts + 1))
            }
        };
        let experts = match problem.groups {
            Groups::Experts(experts) => experts,
            Groups::Matrices { rows: m, .. } => {
                let strips = if self.rows == m { 1 } else { m.div_ceil(self.rows) };
                let (matrix, start) = if strips == 1 {
                    (strip, 0)
                } else {
                    (strip / strips, strip % strips * self.rows)
                };
                let first_row = matrix * m;
                let rows = first_row + start..first_row + m.min(start + self.rows);
                return Some(Task { matrix, first_row, rows, columns: 0..problem.n, panels });
            }
        };
        // Each expert's strips are numbered from `rank + first slot / strip_rows`. That leaves
        // enough numbers for all of them, so a binary search finds the expert with no table.
        let first_strip = |expert: &Expert| expert.rank + expert.slots.start / strip_rows;
        let expert = &experts[experts.partition_point(|expert| first_strip(expert) <= strip) - 1];
        let height = even_height(expert.slots.len(), strip_rows, tile_rows);
        let start = expert.slots.start + (strip - first_strip(expert)) * height;
        let rows = start..expert.slots.end.min(start + height);
        let columns = expert.id * problem.n..(expert.id + 1) * problem.n;
        let first_panel = columns.start / PANEL;
        let panels =
            first_panel + panels.start..columns.end.div_ceil(PANEL).min(first_panel + panels.end);
        let has_work = !rows.is_empty() && !panels.is_empty();
        has_work.then_some(Task { matrix: 0, first_row: 0, rows, columns, panels })
    }
}

/// The height of the fewest strips of at most `most` rows that cover `rows`, as whole tiles.
fn even_height(rows: usize, most: usize, tile_rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(most)).next_multiple_of(tile_rows).min(rows)
}

/// The strip height for a worker that packs its own rows, and whose share of C is `area` rows times panels.
///
/// A worker packs each of its rows and stages each of its panels. For a given area, the sum of those
/// two costs is least when they are equal.
fn cheapest_height(area: usize, most: usize, is_transposed: bool, blocking: &Blocking) -> usize {
    let (cost, most) =
        if is_transposed { (TRANSPOSED_BLOCK_COST, 2 * most) } else { (BLOCK_COST, most) };
    area.saturating_mul(cost).isqrt().max(2 * blocking.streaming_rows()).min(most)
}

/// The strip height with which `workers` finish soonest, if A is packed already and a task is one
/// strip times one of `panels`. Shorter strips balance better, but each reads B again.
fn quickest_height(m: usize, panels: usize, workers: usize, blocking: &Blocking) -> usize {
    let fewest = m.div_ceil(blocking.strip_rows);
    let height = |strips: usize| m.div_ceil(strips).next_multiple_of(blocking.tile_rows).min(m);
    // The time of the busiest worker, plus a quarter of a task in case it starts late. Both are
    // multiplied by 4 to stay in integers.
    let time = |&height: &usize| {
        let rounds = (m.div_ceil(height) * panels).div_ceil(workers);
        rounds.saturating_mul(4 * (height + READ_ROWS)).saturating_add(height)
    };
    let most = fewest + 4 * (workers - 1) / panels;
    (fewest..=most).map(height).min_by_key(time).unwrap_or(m)
}
