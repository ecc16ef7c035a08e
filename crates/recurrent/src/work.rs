//! Sharing a call among threads.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_strided::{Buffer, Scratch};
use tilewise_tasks::WorkerScratch;

/// The elements of state, times tokens, that make another thread worth waking: about 5 µs.
const GRAIN: usize = 1 << 15;

/// Workers whose scratch is allocated, so that running tasks on them cannot fail.
pub(crate) struct Workers<'a> {
    pub(crate) count: usize,
    memory: &'a mut [u8],
}

impl Workers<'_> {
    /// Lends `job` as many workers as `work` is worth, each with `bytes` of scratch that is kept from
    /// call to call. `bytes` is a sum of [`Scratch::bytes_for`].
    pub(crate) fn lend(
        work: usize,
        bytes: usize,
        job: impl FnOnce(Workers<'_>) -> Result<()>,
    ) -> Result<()> {
        thread_local!(static OWN: Cell<Buffer> = Cell::default());
        static SCRATCH: WorkerScratch<Buffer> = WorkerScratch::new(&OWN);
        SCRATCH.lend(tilewise_tasks::workers(work, GRAIN), |buffer, count| {
            job(Workers { count, memory: buffer.at_least(bytes.saturating_mul(count))? })
        })
    }

    /// Calls `task` once for each index below `tasks`.
    pub(crate) fn run(&mut self, tasks: usize, task: &(dyn Fn(Scratch<'_>, usize) + Sync)) {
        tilewise_tasks::run_with_scratch(self.count, tasks, self.memory, &|memory, index| {
            task(Scratch(memory), index)
        });
    }
}

/// Cuts `range` into pieces of at most `len`.
pub(crate) fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
