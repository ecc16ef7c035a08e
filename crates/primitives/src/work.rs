//! Sharing a job among threads.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use tilewise_dtypes::Result;
use tilewise_strided::{Buffer, Scratch};
use tilewise_tasks::WorkerScratch;

/// A pass over memory gets one more thread for each this many elements. 128 KiB of `f32` takes
/// about 5 µs, which is several times the cost of waking a thread.
pub(crate) const GRAIN: usize = 1 << 15;

/// Calls `job` with scratch that is kept from call to call, and with the number of `workers` that
/// it may use.
#[inline]
pub(crate) fn with_workspace(
    workers: usize,
    job: impl FnOnce(&mut Buffer, usize) -> Result<()>,
) -> Result<()> {
    thread_local!(static OWN: Cell<Buffer> = Cell::default());
    static WORKSPACE: WorkerScratch<Buffer> = WorkerScratch::new(&OWN);
    WORKSPACE.lend(workers, job)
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
            per_task: if workers == 1 {
                count.max(1)
            } else {
                (GRAIN / 2 / size).min(count / workers).max(1)
            },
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
        let chunks = items.chunks_mut(self.per_task).enumerate();
        tilewise_tasks::for_each_of(self.workers, chunks.len(), chunks, &|(index, chunk)| {
            task(index * self.per_task, chunk)
        });
    }

    /// Lends each worker `len` items of scratch.
    pub(crate) fn run_with_scratch<T: Pod>(
        self,
        len: usize,
        task: &(dyn Fn(&mut [T], Range<usize>) + Sync),
    ) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        with_workspace(self.workers, |memory, workers| {
            let memory = memory.at_least(Scratch::bytes_for::<T>(len).saturating_mul(workers))?;
            let tasks = self.count.div_ceil(self.per_task);
            tilewise_tasks::run_with_scratch(workers, tasks, memory, &|memory, index| {
                task(Scratch(memory).take(len), self.items(index))
            });
            Ok(())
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
