//! Choosing where tasks run.

use std::cell::Cell;
use std::mem::transmute;
use std::ptr::NonNull;

#[cfg(feature = "rayon")]
use crate::pool::CurrentPool as Unchosen;
#[cfg(not(feature = "rayon"))]
use Inline as Unchosen;

/// The most workers in a job, so that what they keep between tasks fits on the stack.
pub(crate) const MAX_WORKERS: usize = 256;

/// Threads that kernels can run on. No result depends on which executor runs a kernel, or how.
///
/// ```
/// use tilewise_tasks::Executor;
///
/// struct NewThreads(usize);
///
/// impl Executor for NewThreads {
///     fn threads(&self) -> usize {
///         self.0
///     }
///
///     fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
///         std::thread::scope(|scope| {
///             for worker in 0..workers {
///                 scope.spawn(move || while run_task(worker) {});
///             }
///         });
///     }
/// }
/// ```
pub trait Executor {
    /// How many workers are worth having at once. A kernel uses at most 256.
    fn threads(&self) -> usize;

    /// Runs `workers` workers. Each calls `run_task` with its index until that returns false.
    ///
    /// Each call runs one task, or returns false if none is left. Any worker can take any task. So
    /// once one worker has been told false, a worker that has not started yet may be skipped.
    fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync));

    /// Whether idle workers spin, so that starting one costs next to nothing. If there are many,
    /// kernels then share out jobs of a few microseconds too.
    fn spins(&self) -> bool {
        false
    }
}

thread_local!(static CHOSEN: Cell<Option<NonNull<dyn Executor>>> = const { Cell::new(None) });

/// Runs `job` on this thread. The kernels that it calls there run on `executor`.
///
/// Elsewhere they run on the current rayon pool, or on their caller without the `rayon` feature.
pub fn with_executor<R>(executor: &dyn Executor, job: impl FnOnce() -> R) -> R {
    struct Restore(Option<NonNull<dyn Executor>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHOSEN.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and `Restore` withdraws the pointer before that ends.
    let executor = unsafe { transmute::<&dyn Executor, NonNull<dyn Executor>>(executor) };
    let _outer = Restore(CHOSEN.replace(Some(executor)));
    job()
}

#[inline]
pub(crate) fn with_current<R>(task: impl FnOnce(&dyn Executor) -> R) -> R {
    // SAFETY: a pointer is set only while this thread is inside the `with_executor` that borrows it.
    task(CHOSEN.get().map_or(&Unchosen, |chosen| unsafe { chosen.as_ref() }))
}

/// The threads of the current executor.
pub fn threads() -> usize {
    with_current(|executor| executor.threads()).clamp(1, MAX_WORKERS)
}

/// How many times finer than usual a job should be cut. With many threads, a stage that runs on one
/// is a large part of the whole, by Amdahl's law. rayon is never asked, so its pool does not start.
#[inline]
pub(crate) fn fineness() -> usize {
    let of = |executor: &dyn Executor| {
        if executor.spins() { (executor.threads() / 4).clamp(1, 16) } else { 1 }
    };
    if CHOSEN.get().is_some() { with_current(of) } else { 1 }
}

/// Tells a forked child from its parent. Where there is no `fork`, `std::process::id` may panic.
pub(crate) fn process_id() -> u32 {
    if cfg!(unix) { std::process::id() } else { 1 }
}

/// The calling thread alone.
pub(crate) struct Inline;

impl Executor for Inline {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
        while workers > 0 && run_task(0) {}
    }
}
