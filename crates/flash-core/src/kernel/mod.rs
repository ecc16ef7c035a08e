//! Running a plan's tasks.
//!
//! Every buffer is laid out in panels, as `[panel][row][64]`, which is what the register tile reads
//! and writes. Only one key block of the score matrix exists at a time.

mod branches;
mod key_block;
mod merge_tree;
mod rotation;
mod rows;
mod segment;
mod softmax;
mod source;
mod state;
mod visible;

use bytemuck::cast_slice_mut;
use key_block::{Buffers, KeyBlock};
use merge_tree::MergeTree;
use rows::{StripRows, with_list};
use source::{Gathered, KvSource};
use state::State;
use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_kv_pack::internal::Pages;
use tilewise_strided::{RawMut, Scratch};
use tilewise_tile::{PANEL, Product, Staging};

use crate::job::{Job, with_product};
use crate::prefixes::MAX_SHARED_ROWS;
use crate::schedule::{BLOCK_PAGES, DECODE_QUERIES, KEY_BLOCK, Schedule, StripTask};

/// The depth of the merge tree's stack for 2^15 key blocks, or eight million keys. A decode batch
/// has scratch for that many, so that later steps do not allocate.
const DECODE_DEPTH: usize = 17;
/// The elements of partial results that make another thread worth waking to merge them.
const MERGE_GRAIN: usize = 1 << 12;

/// How the scratch is divided, in words of four bytes: each worker's own, then the split tasks' slots.
#[derive(Debug, Default)]
pub(crate) struct ScratchSizes {
    queries: usize,
    scores: usize,
    state: usize,
    /// For one more state if rows may branch, and for some rearranged pages if there is a tree.
    branches: usize,
    worker: usize,
    pub(crate) total_bytes: usize,
}

impl ScratchSizes {
    /// With `may_share`, there is also room for any strips that `join_prefixes` could make.
    pub(crate) fn new(schedule: &Schedule, may_share: bool) -> Result<Self> {
        let shared_rows = if may_share {
            MAX_SHARED_ROWS.min(schedule.ranges.len() * schedule.heads.group())
        } else {
            0
        };
        let rows =
            schedule.strips.iter().map(|strip| strip.rows.len()).fold(shared_rows, usize::max);
        let keys = schedule.strips.iter().map(|strip| strip.keys.end).max().unwrap_or(0);
        let depth = (keys / KEY_BLOCK + 1).ilog2() as usize + 2;
        let queries = schedule.segments.iter().map(|segment| segment.queries.len());
        let (depth, workers, slots) = if queries.max() <= Some(DECODE_QUERIES) {
            (depth.max(DECODE_DEPTH), schedule.threads, schedule.slot_limit().max(schedule.slots))
        } else {
            (depth, schedule.workers, schedule.slots)
        };
        let queries = rows * schedule.heads.dim.next_multiple_of(PANEL);
        let scores = rows * KEY_BLOCK;
        let state = State::len(rows, schedule.heads.value_dim);
        let pages =
            BLOCK_PAGES * Pages::scratch_to_rearrange(schedule.heads.dim, schedule.heads.value_dim);
        let branches = match (schedule.nodes.is_empty(), may_share) {
            (false, _) => state + pages,
            (true, true) => state,
            (true, false) => 0,
        };
        let states = element_count("scratch", &[depth, state])?;
        let worker = (size_of::<Staging>() + size_of::<Gathered>()) / 4
            + queries
            + scores
            + branches
            + states;
        let total_bytes = element_count("scratch", &[workers, worker, 4])?
            + element_count("scratch", &[slots, state, 4])?;
        Ok(Self { queries, scores, state, branches, worker, total_bytes })
    }
}

pub(crate) fn run(job: Job<'_>, sizes: &ScratchSizes, scratch: &mut [u8]) {
    if job.out.is_empty() {
        return;
    }
    let job = &job;
    let Schedule { tasks, strips, slots, workers, .. } = job.schedule;
    let (workers_memory, slot_memory) = scratch.split_at_mut(workers * sizes.worker * 4);
    let slot_memory: &mut [f32] = cast_slice_mut(slot_memory);
    let shared_slots = RawMut::slice(slot_memory);
    tilewise_tasks::run_with_scratch(*workers, tasks.len(), workers_memory, &|memory, index| {
        let task = &tasks[index];
        StripRows::with(job, &strips[task.strip], |rows| {
            let state = attend(rows, task, sizes, memory);
            let Some(slot) = task.slot else {
                // SAFETY: this function owns the output, and this is the strip's only task.
                return unsafe { rows.finish(state) };
            };
            // SAFETY: the schedule gives each slot to one task, and each task runs once.
            let slot = unsafe { shared_slots.line(slot * sizes.state, state.len()) };
            slot.copy_from_slice(state);
        });
    });
    if *slots == 0 {
        return;
    }

    let slot_memory = &*slot_memory;
    let mergers = tilewise_tasks::workers(slots * sizes.state, MERGE_GRAIN).min(*workers);
    tilewise_tasks::run_with_scratch(
        mergers,
        strips.len(),
        &mut workers_memory[..mergers * sizes.worker * 4],
        &|memory, index| {
            let splits = &tasks[strips[index].tasks.clone()];
            if splits.len() > 1 {
                StripRows::with(job, &strips[index], |rows| {
                    let mut merge_tree = MergeTree::new(rows, cast_slice_mut(memory));
                    for (task, slot) in splits.iter().filter_map(|task| Some((task, task.slot?))) {
                        let state = merge_tree.push(task.keys.start / KEY_BLOCK);
                        state.copy_from_slice(&slot_memory[slot * sizes.state..][..state.len()]);
                    }
                    // SAFETY: this function owns the output, and each split strip is merged once.
                    unsafe { rows.finish(merge_tree.finish()) };
                });
            }
        },
    );
}

/// Takes a strip through one task's keys, and returns its state.
fn attend<'s>(
    rows: &StripRows<'_>,
    task: &StripTask,
    sizes: &ScratchSizes,
    memory: &'s mut [u8],
) -> &'s mut [f32] {
    let _host_state = with_product!(rows.job.product, |product| product.start_task());
    let mut memory = Scratch(memory);
    let mut buffers = Buffers {
        gathered: &mut memory.take(1)[0],
        staging: &mut memory.take(1)[0],
        queries: memory.take(sizes.queries / PANEL),
        scores: memory.take(sizes.scores / PANEL),
    };
    let for_branches = memory.take(sizes.branches);
    let states = cast_slice_mut(memory.0);
    let source = KvSource::new(rows, None);
    rows.load_queries(&source, buffers.queries);
    let mut merge_tree = MergeTree::new(rows, states);
    let key_blocks = task.keys.start / KEY_BLOCK..task.keys.end.div_ceil(KEY_BLOCK);
    // The rows of other sequences may go further than those of the first, whose pages are prefetched.
    let prefetched_blocks = key_blocks.end.min(rows.segment.seen.end.div_ceil(KEY_BLOCK));
    let fork = rows
        .forking_block()
        .map_or(key_blocks.end, |key_block| key_block.clamp(key_blocks.start, key_blocks.end));
    with_list(rows.len(), [0; BLOCK_PAGES], &mut |visible| {
        let mut key_block = KeyBlock::new(rows, &source, visible, buffers.reborrow());
        let mut index = key_blocks.start;
        while index < fork {
            if key_block.select(index) {
                key_block.run(merge_tree.push(index), index + 1 < prefetched_blocks);
                index += 1;
            } else {
                index = rows.first_key_from((index + 1) * KEY_BLOCK) / KEY_BLOCK;
            }
        }
    });
    if fork < key_blocks.end {
        let (state, pages) = for_branches.split_at_mut(sizes.state);
        let scratch = &mut branches::BranchScratch { buffers, state, pages };
        (fork..key_blocks.end).for_each(|key_block| {
            branches::run_key_block(rows, key_block, merge_tree.push(key_block), scratch)
        });
    }
    merge_tree.finish()
}
