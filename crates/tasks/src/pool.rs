//! rayon as an executor.

use std::ops::Range;

use crate::Executor;

/// The pool that the caller is in, or else the global one.
pub(crate) struct CurrentPool;

impl Executor for CurrentPool {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, workers: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        fork(0..workers, step);
    }
}

/// Unlike a scope, `join` does not allocate.
fn fork(workers: Range<usize>, step: &(dyn Fn(usize) -> bool + Sync)) {
    if workers.len() <= 1 {
        return workers.for_each(|worker| while step(worker) {});
    }
    let middle = workers.start.midpoint(workers.end);
    rayon::join(|| fork(workers.start..middle, step), || fork(middle..workers.end, step));
}
