//! Running a plan's tasks.
//!
//! Every buffer is a stack of panels, `[panel][row][64]`, which is what the register tile reads and
//! writes. A step's scores are the only part of the score matrix that ever exists.

mod branches;
mod fold;
mod rotation;
mod rows;
mod segment;
mod softmax;
mod source;
mod state;
mod step;
mod visible;

use bytemuck::cast_slice_mut;
use fold::Fold;
use rows::{StripRows, with_list};
use source::{Gathered, Source};
use state::State;
use step::{Buffers, Step};
use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_kv_pack::internal::Pages;
use tilewise_strided::{RawMut, Scratch};
use tilewise_tile::{PANEL, Staging};

use crate::job::Job;
use crate::schedule::{STEP_KEYS, STEP_PAGES, Schedule, Task};

/// Sequences with so few queries are decoding, and get scratch for more keys than they have yet.
const DECODE_QUERIES: usize = 64;
/// Enough states for 2^15 steps, or eight million keys.
const DECODE_DEPTH: usize = 17;
/// The elements of partial results that make another thread worth waking to merge them.
const MERGE_GRAIN: usize = 1 << 12;

/// How the scratch is divided, in words of four bytes: each worker's own, then the split tasks' slots.
#[derive(Debug, Default)]
pub(crate) struct ScratchSizes {
    queries: usize,
    scores: usize,
    state: usize,
    /// For one more state and some rearranged pages, if there is a tree.
    branches: usize,
    worker: usize,
    pub(crate) total_bytes: usize,
}

impl ScratchSizes {
    pub(crate) fn new(schedule: &Schedule) -> Result<Self> {
        let rows = schedule.strips.iter().map(|strip| strip.rows.len()).max().unwrap_or(0);
        let keys = schedule.strips.iter().map(|strip| strip.keys.end).max().unwrap_or(0);
        let depth = (keys / STEP_KEYS + 1).ilog2() as usize + 2;
        let queries = schedule.segments.iter().map(|segment| segment.queries.len());
        let (depth, workers, slots) = if queries.max() <= Some(DECODE_QUERIES) {
            (depth.max(DECODE_DEPTH), schedule.threads, schedule.slot_limit().max(schedule.slots))
        } else {
            (depth, schedule.workers, schedule.slots)
        };
        let queries = rows * schedule.heads.dim.next_multiple_of(PANEL);
        let scores = rows * STEP_KEYS;
        let state = State::len(rows, schedule.heads.value_dim);
        let pages =
            STEP_PAGES * Pages::room_to_rearrange(schedule.heads.dim, schedule.heads.value_dim);
        let branches = if schedule.nodes.is_empty() { 0 } else { state + pages };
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
                    let mut fold = Fold::new(rows, cast_slice_mut(memory));
                    for (task, slot) in splits.iter().filter_map(|task| Some((task, task.slot?))) {
                        let state = fold.push(task.keys.start / STEP_KEYS);
                        state.copy_from_slice(&slot_memory[slot * sizes.state..][..state.len()]);
                    }
                    // SAFETY: this function owns the output, and each split strip is merged once.
                    unsafe { rows.finish(fold.finish()) };
                });
            }
        },
    );
}

/// Takes a strip through one task's keys, and returns its state.
fn attend<'s>(
    rows: &StripRows<'_>,
    task: &Task,
    sizes: &ScratchSizes,
    memory: &'s mut [u8],
) -> &'s mut [f32] {
    let mut memory = Scratch(memory);
    let mut buffers = Buffers {
        gathered: &mut memory.take(1)[0],
        staging: &mut memory.take(1)[0],
        queries: memory.take(sizes.queries / PANEL),
        scores: memory.take(sizes.scores / PANEL),
    };
    let for_branches = memory.take(sizes.branches);
    let states = cast_slice_mut(memory.0);
    let source = Source::new(rows, None);
    rows.load_queries(&source, buffers.queries);
    let mut fold = Fold::new(rows, states);
    let steps = task.keys.start / STEP_KEYS..task.keys.end.div_ceil(STEP_KEYS);
    let fork =
        rows.segment.forking_step.map_or(steps.end, |step| step.clamp(steps.start, steps.end));
    with_list(rows.len(), [0; STEP_PAGES], &mut |visible| {
        let mut step = Step::new(rows, &source, visible, buffers.reborrow());
        let mut index = steps.start;
        while index < fork {
            if step.select(index) {
                step.run(fold.push(index), index + 1 < steps.end);
                index += 1;
            } else {
                index = rows.first_key_from((index + 1) * STEP_KEYS) / STEP_KEYS;
            }
        }
    });
    if fork < steps.end {
        let (state, pages) = for_branches.split_at_mut(sizes.state);
        let scratch = &mut branches::BranchScratch { buffers, state, pages };
        (fork..steps.end).for_each(|step| branches::run_step(rows, step, fold.push(step), scratch));
    }
    fold.finish()
}
