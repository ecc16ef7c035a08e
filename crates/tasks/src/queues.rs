//! Dealing out the indices of tasks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// More workers than this share queues, so that the last tasks are quick to find.
const MAX_QUEUES: usize = 16;

/// Each worker starts on its own run of indices, and then helps with the others. Neighbouring tasks
/// read neighbouring memory, so they gain from following each other on one core.
pub(crate) struct Queues {
    queues: [Queue; MAX_QUEUES],
    len: usize,
}

/// Has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
struct Queue {
    next: AtomicUsize,
    end: usize,
}

impl Queues {
    /// `workers` and `count` are at least 1.
    pub(crate) fn new(workers: usize, count: usize) -> Self {
        let mut queues = <[Queue; MAX_QUEUES]>::default();
        let len = workers.min(count).min(MAX_QUEUES);
        let each = count / len;
        let longer = count % len;
        let mut end = 0;
        for (index, queue) in queues[..len].iter_mut().enumerate() {
            let next = AtomicUsize::new(end);
            end += each + usize::from(index < longer);
            *queue = Queue { next, end };
        }
        Self { queues, len }
    }

    /// An index that no other worker gets, if any is left. `emptied` counts the queues that this
    /// worker has found empty.
    #[inline]
    pub(crate) fn draw(&self, worker: usize, emptied: &mut usize) -> Option<usize> {
        while *emptied < self.len {
            let queue = &self.queues[(worker + *emptied) % self.len];
            // Workers can share the line of an empty queue as long as they only read it.
            if queue.next.load(Relaxed) < queue.end
                && let index = queue.next.fetch_add(1, Relaxed)
                && index < queue.end
            {
                return Some(index);
            }
            *emptied += 1;
        }
        None
    }
}
