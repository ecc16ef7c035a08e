//! Sharing a job among threads.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_simd::MAX_LANES;
use tilewise_strided::Buffer;
use tilewise_tasks::{Drawn, WorkerScratch};

/// The elements that make another thread worth waking for a pass over memory.
pub(crate) const GRAIN: usize = 1 << 15;

/// Runs `count` tasks, lending each worker `len` elements of scratch that is kept.
pub(crate) fn with_scratch(
    workers: usize,
    count: usize,
    len: usize,
    task: &(dyn Fn(&mut [f32], usize) + Sync),
) -> Result<()> {
    with_drawn(workers, count, len, &|scratch, drawn| task(scratch, drawn.index))
}

/// Like [`with_scratch`], for tasks that can use what the previous one left there.
pub(crate) fn with_drawn(
    workers: usize,
    count: usize,
    len: usize,
    task: &(dyn Fn(&mut [f32], Drawn) + Sync),
) -> Result<()> {
    thread_local!(static OWN_SCRATCH: Cell<Buffer> = Cell::default());
    static SCRATCH: WorkerScratch<Buffer> = WorkerScratch::new(&OWN_SCRATCH);
    if count == 0 {
        return Ok(());
    }
    SCRATCH.lend(workers, |scratch, workers| {
        let total = element_count("scratch", &[workers, len.div_ceil(MAX_LANES), MAX_LANES])?;
        tilewise_tasks::run_drawn(workers, count, scratch.at_least(total)?, task);
        Ok(())
    })
}

/// `count` items of `size` elements each, cut into tasks.
#[derive(Clone, Copy)]
pub(crate) struct Batches {
    count: usize,
    per_task: usize,
    pub(crate) workers: usize,
}

impl Batches {
    pub(crate) fn new(count: usize, size: usize) -> Self {
        let workers = tilewise_tasks::workers(count.saturating_mul(size), GRAIN);
        Self {
            count,
            per_task: if workers == 1 { count.max(1) } else { (GRAIN / 2 / size).max(1) },
            workers,
        }
    }

    pub(crate) fn run(self, task: &(dyn Fn(Range<usize>) + Sync)) {
        tilewise_tasks::run(self.workers, self.count.div_ceil(self.per_task), &|index| {
            task(self.items(index))
        });
    }

    /// Hands each task its own `items`, and the index of the first.
    pub(crate) fn fill<T: Send>(self, items: &mut [T], task: &(dyn Fn(usize, &mut [T]) + Sync)) {
        tilewise_tasks::for_each_piece(self.workers, items, self.per_task, task);
    }

    pub(crate) fn run_with_scratch(
        self,
        len: usize,
        task: &(dyn Fn(&mut [f32], Range<usize>) + Sync),
    ) -> Result<()> {
        with_scratch(self.workers, self.count.div_ceil(self.per_task), len, &|scratch, index| {
            task(scratch, self.items(index))
        })
    }

    fn items(&self, task: usize) -> Range<usize> {
        task * self.per_task..self.count.min((task + 1) * self.per_task)
    }
}

/// Cuts `range` into pieces of at most `len`.
pub(crate) fn pieces(
    range: Range<usize>,
    len: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
