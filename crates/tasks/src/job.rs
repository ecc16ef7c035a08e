//! Running a job's tasks on the current executor.

use crate::executor::{MAX_WORKERS, fineness, threads, with_current};
use crate::lock::SpinLock;
use crate::queues::Queues;

/// How many workers a job is worth, if each should get at least `grain` of its `work`. Many spinning
/// workers get less each.
///
/// A small job never starts rayon's global pool.
#[inline]
pub fn workers(work: usize, grain: usize) -> usize {
    let work = work.saturating_mul(fineness());
    if work / 2 < grain { 1 } else { threads().min(work / grain) }
}

/// Calls `task` once for each index below `count`, on up to `workers` threads.
pub fn run(workers: usize, count: usize, task: &(dyn Fn(usize) + Sync)) {
    run_drawn::<()>(workers, count, &mut [], &|_, drawn| task(drawn.index));
}

/// Like [`run`], lending each worker an equal part of `scratch`.
pub fn run_with_scratch<T: Send>(
    workers: usize,
    count: usize,
    scratch: &mut [T],
    task: &(dyn Fn(&mut [T], usize) + Sync),
) {
    run_drawn(workers, count, scratch, &|scratch, drawn| task(scratch, drawn.index));
}

/// A task that a worker has drawn. Most follow on from the one before.
#[derive(Clone, Copy, Debug)]
pub struct Drawn {
    /// The task's index.
    pub index: usize,
    /// That of the task that last had this worker's scratch.
    pub previous: Option<usize>,
}

/// Like [`run_with_scratch`], for tasks that can use what the previous one left there.
pub fn run_drawn<T: Send>(
    workers: usize,
    count: usize,
    scratch: &mut [T],
    task: &(dyn Fn(&mut [T], Drawn) + Sync),
) {
    let per_worker = scratch.len() / workers.max(1);
    let workers = workers.min(count).min(MAX_WORKERS);
    let job = Job { workers, count, per_worker, task };
    match workers {
        0 | 1 => (0..count).for_each(|index| {
            task(&mut scratch[..per_worker], Drawn { index, previous: index.checked_sub(1) })
        }),
        2..=8 => job.share::<8>(scratch),
        9..=64 => job.share::<64>(scratch),
        _ => job.share::<MAX_WORKERS>(scratch),
    }
}

/// Calls `task` on each chunk of `chunk_len` items, in parallel on the current executor. It also gets
/// the index of the chunk's first item.
///
/// This runs a kernel of your own on the threads that Tilewise's run on. The last chunk may be short,
/// and a `chunk_len` of 0 counts as 1. A chunk should take a few microseconds or more. A single one
/// runs on the calling thread.
///
/// ```
/// let x = vec![3.0_f32; 100_000];
/// let mut squares = vec![0.0; x.len()];
/// tilewise_tasks::for_each_chunk(&mut squares, 16_384, |first, chunk| {
///     for (square, x) in chunk.iter_mut().zip(&x[first..]) {
///         *square = x * x;
///     }
/// });
/// assert!(squares.iter().all(|&square| square == 9.0));
/// ```
pub fn for_each_chunk<T: Send>(
    items: &mut [T],
    chunk_len: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let chunk_len = chunk_len.max(1);
    let chunks = items.chunks_mut(chunk_len).enumerate();
    let count = chunks.len();
    for_each_of(workers(count, 1), count, chunks, &|(index, chunk)| task(index * chunk_len, chunk));
}

/// Calls `task` on each of the first `count` items, on up to `workers` threads.
pub fn for_each_of<I: Iterator + Send>(
    workers: usize,
    count: usize,
    items: I,
    task: &(dyn Fn(I::Item) + Sync),
) {
    let items = SpinLock::new(items);
    run(workers, count, &|_| {
        let next = items.lock().next();
        if let Some(item) = next {
            task(item);
        }
    });
}

struct Job<'a, T> {
    workers: usize,
    count: usize,
    per_worker: usize,
    task: &'a (dyn Fn(&mut [T], Drawn) + Sync),
}

/// What a worker keeps from one task to the next.
struct Worker<'a, T> {
    scratch: &'a mut [T],
    previous: Option<usize>,
    emptied_queues: usize,
    /// Stays true if a task panics.
    is_in_a_task: bool,
}

#[repr(align(64))]
struct OwnLine<T>(T);

impl<T: Send> Job<'_, T> {
    /// Each task runs once whatever the executor does, since `unsafe` code counts on that.
    #[inline(never)]
    fn share<const CAPACITY: usize>(&self, mut scratch: &mut [T]) {
        let queues = Queues::new(self.workers, self.count);
        let workers: [_; CAPACITY] = std::array::from_fn(|_| {
            let scratch = scratch.split_off_mut(..self.per_worker).unwrap_or_default();
            let worker = Worker { scratch, previous: None, emptied_queues: 0, is_in_a_task: false };
            OwnLine(SpinLock::new(worker))
        });
        let workers = &workers[..self.workers];
        let run_task = |index: usize| {
            // The lock is held only if an executor runs one worker on two threads.
            let worker = workers.get(index).and_then(|worker| worker.0.try_lock());
            let Some(mut worker) = worker.filter(|worker| !worker.is_in_a_task) else {
                return false;
            };
            let Some(index) = queues.draw(index, &mut worker.emptied_queues) else { return false };
            let previous = worker.previous.replace(index);
            worker.is_in_a_task = true;
            (self.task)(worker.scratch, Drawn { index, previous });
            worker.is_in_a_task = false;
            true
        };
        with_current(|executor| executor.run(self.workers, &run_task));
        assert!(!workers.iter().any(|worker| worker.0.lock().is_in_a_task), "a task panicked");
        while run_task(0) {}
    }
}
