//! A model of many cores, from timings on one.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tilewise_primitives::{Executor, with_executor};

/// Runs tasks one by one, and gives each to the worker that would have been free first.
///
/// It ignores bandwidth, the traffic between cores, and the cost of a fork and join.
#[derive(Debug)]
pub struct CriticalPath {
    workers: usize,
    /// The time that would have been saved by running the workers at once.
    overlap: Cell<Duration>,
}

impl CriticalPath {
    /// How long `job` would take on so many `workers`.
    pub fn time(workers: usize, job: impl FnOnce()) -> Duration {
        let model = Self { workers, overlap: Cell::default() };
        let started = Instant::now();
        with_executor(&model, job);
        started.elapsed() - model.overlap.get()
    }
}

impl Executor for CriticalPath {
    fn threads(&self) -> usize {
        self.workers
    }

    /// It stands for a `Team`.
    fn spins(&self) -> bool {
        true
    }

    fn run(&self, workers: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        let started = Instant::now();
        let mut clocks = vec![Duration::ZERO; workers];
        while let Some(worker) = (0..workers).min_by_key(|&worker| clocks[worker]) {
            let drawn = Instant::now();
            if !step(worker) {
                break;
            }
            clocks[worker] += drawn.elapsed();
        }
        let longest = clocks.into_iter().max().unwrap_or_default();
        self.overlap.update(|overlap| overlap + started.elapsed() - longest);
    }
}
