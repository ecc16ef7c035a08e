//! Sharing a call among threads.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_simd::{LINE, prefetch_l2};
use tilewise_strided::{Buffer, MatRef, Scratch};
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

/// Prefetches one row, if there is such a row. A task's rows are too short and too far apart for the
/// hardware prefetcher.
#[inline(always)]
pub(crate) fn prefetch_row(rows: &MatRef<'_>, row: usize) {
    let ([count, len], [stride, step], size) = (rows.shape(), rows.strides(), rows.format().size());
    if row < count && step == 1 {
        let start = rows.as_ptr().wrapping_add(row * stride * size);
        (0..len * size).step_by(LINE).for_each(|offset| prefetch_l2(start.wrapping_add(offset)));
    }
}
