#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod queues;
mod spares;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use queues::Queues;
#[cfg(feature = "rayon")]
use rayon::join;
pub use spares::{WorkerScratch, with_spare};

#[cfg(not(feature = "rayon"))]
fn join(first: impl FnOnce(), second: impl FnOnce()) {
    first();
    second();
}

/// How many workers a job is worth, if each should get at least `grain` of its `work`.
///
/// A small job does not touch rayon, so it never starts the global pool.
#[inline]
pub fn workers(work: usize, grain: usize) -> usize {
    if work / 2 < grain { 1 } else { threads().min(work / grain) }
}

/// The threads in the current pool.
pub fn threads() -> usize {
    #[cfg(feature = "rayon")]
    return rayon::current_num_threads();
    #[cfg(not(feature = "rayon"))]
    1
}

/// Calls `task` once for each index below `count`, on up to `workers` threads.
pub fn run(workers: usize, count: usize, task: &(dyn Fn(usize) + Sync)) {
    run_with_scratch::<()>(workers, count, &mut [], &|_, index| task(index));
}

/// Like [`run`], lending each worker an equal part of `scratch`.
pub fn run_with_scratch<T: Send>(
    workers: usize,
    count: usize,
    scratch: &mut [T],
    task: &(dyn Fn(&mut [T], usize) + Sync),
) {
    run_workers(workers, count, scratch, &|scratch, indices| {
        indices.for_each(|index| task(scratch, index))
    });
}

/// The indices that one worker draws, mostly in runs that count up.
pub type Indices<'a> = &'a mut dyn Iterator<Item = usize>;

/// Like [`run_with_scratch`], for a worker that carries something over from task to task.
pub fn run_workers<T: Send>(
    workers: usize,
    count: usize,
    scratch: &mut [T],
    work: &(dyn Fn(&mut [T], Indices<'_>) + Sync),
) {
    let per_worker = scratch.len() / workers.max(1);
    if workers <= 1 || count <= 1 {
        return work(&mut scratch[..per_worker], &mut (0..count));
    }
    let queues = Queues::new(workers, count);
    let workers = workers.min(count);
    fork(0..workers, per_worker, scratch, &|worker, scratch| {
        work(scratch, &mut queues.draw(worker))
    });
}

/// Calls `task` on each item, with its index, on every thread.
pub fn for_each<T: Send>(items: &mut [T], task: impl Fn(usize, &mut T) + Sync) {
    for_each_piece(workers(items.len(), 1), items, 1, &|index, item| task(index, &mut item[0]));
}

/// Calls `task` on each piece of `len` items, with the index of its first, on up to `workers` threads.
pub fn for_each_piece<T: Send>(
    workers: usize,
    items: &mut [T],
    len: usize,
    task: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let count = items.len().div_ceil(len);
    let pieces = Mutex::new(items.chunks_mut(len).enumerate());
    run(workers, count, &|_| {
        let next = pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        if let Some((index, piece)) = next {
            task(index * len, piece);
        }
    });
}

fn fork<T: Send>(
    workers: Range<usize>,
    per_worker: usize,
    scratch: &mut [T],
    work: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    if workers.len() == 1 {
        return work(workers.start, &mut scratch[..per_worker]);
    }
    let half = workers.len() / 2;
    let (first, second) = scratch.split_at_mut(half * per_worker);
    let middle = workers.start + half;
    join(
        || fork(workers.start..middle, per_worker, first, work),
        || fork(middle..workers.end, per_worker, second, work),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_with_its_own_scratch() {
        for (workers, count) in [(1, 5), (2, 0), (3, 2), (7, 1000), (40, 999)] {
            let mut scratch = vec![0; workers * 2];
            tilewise_testkit::on_threads(workers, || {
                run_with_scratch(workers, count, &mut scratch, &|own, index| {
                    assert_eq!(own.len(), 2);
                    own[0] += index + 1;
                });
            });
            assert_eq!(scratch.iter().sum::<usize>(), count * (count + 1) / 2);
        }
    }
}
