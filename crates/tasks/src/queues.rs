//! Dealing out the indices of tasks.

use std::iter::repeat_with;
use std::sync::atomic::{AtomicUsize, Ordering};

/// More workers than this share queues, so that the queues fit on the stack.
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

    /// Indices that no other worker gets, until none is left.
    pub(crate) fn draw(&self, worker: usize) -> impl Iterator<Item = usize> {
        let (before, own_and_after) = self.queues[..self.len].split_at(worker % self.len);
        own_and_after.iter().chain(before).flat_map(|queue| {
            repeat_with(|| queue.next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&index| index < queue.end)
        })
    }
}
