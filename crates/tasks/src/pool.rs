//! rayon as an executor.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::Executor;
use crate::executor::{Inline, process_id};

/// The pool that the caller is in, or else the global one.
pub(crate) struct CurrentPool;

impl Executor for CurrentPool {
    fn threads(&self) -> usize {
        if is_lost_in_a_fork() { 1 } else { rayon_core::current_num_threads() }
    }

    fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
        if is_lost_in_a_fork() { Inline.run(workers, run_task) } else { fork(0..workers, run_task) }
    }
}

/// Whether a job would go to the global pool, and a parent process started that. Its threads do
/// not exist here, so rayon would wait for them forever.
fn is_lost_in_a_fork() -> bool {
    static FIRST_USER: AtomicU32 = AtomicU32::new(0);
    rayon_core::current_thread_index().is_none() && {
        let own = process_id();
        FIRST_USER.compare_exchange(0, own, Relaxed, Relaxed).is_err_and(|first| first != own)
    }
}

/// Unlike a scope, `join` does not allocate.
fn fork(workers: Range<usize>, run_task: &(dyn Fn(usize) -> bool + Sync)) {
    if workers.len() <= 1 {
        return workers.for_each(|worker| while run_task(worker) {});
    }
    let middle = workers.start.midpoint(workers.end);
    rayon_core::join(
        || fork(workers.start..middle, run_task),
        || fork(middle..workers.end, run_task),
    );
}
