//! A model of many cores, from timings on one.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use tilewise_primitives::{Executor, with_executor};

/// Times the tasks of a job one by one, and works out when so many workers would finish them.
///
/// It keeps each task's shortest time over several runs. Otherwise the longest path would be that of
/// whichever task the system interrupted. It ignores bandwidth, the traffic between cores, and the
/// cost of a fork and join.
#[derive(Debug)]
pub struct CriticalPath {
    workers: usize,
    /// The time outside any fork.
    serial: Duration,
    forks: Vec<Fork>,
}

#[derive(Debug)]
struct Fork {
    workers: usize,
    tasks: Vec<Duration>,
}

impl CriticalPath {
    /// A model that has observed nothing yet.
    pub fn new(workers: usize) -> Self {
        Self { workers, serial: Duration::MAX, forks: Vec::new() }
    }

    /// Runs `job`, which must have the same tasks each time.
    pub fn observe<R>(&mut self, job: impl FnOnce() -> R) -> R {
        let recorder = Recorder { workers: self.workers, forks: RefCell::default() };
        let started = Instant::now();
        let result = with_executor(&recorder, job);
        let mut serial = started.elapsed();
        for (index, (fork, whole)) in recorder.forks.into_inner().into_iter().enumerate() {
            serial -= whole;
            let Some(best) = self.forks.get_mut(index) else {
                self.forks.push(fork);
                continue;
            };
            assert_eq!(best.tasks.len(), fork.tasks.len(), "the job's tasks have changed");
            best.tasks.iter_mut().zip(fork.tasks).for_each(|(best, task)| *best = task.min(*best));
        }
        self.serial = self.serial.min(serial);
        result
    }

    /// The time of all the work, done by one worker.
    pub fn work(&self) -> Duration {
        self.serial + self.forks.iter().flat_map(|fork| &fork.tasks).sum()
    }

    /// The time that the job takes if each task goes to the first worker that is free.
    pub fn time(&self) -> Duration {
        let longest = |fork: &Fork| {
            let mut clocks = vec![Duration::ZERO; fork.workers];
            for &task in &fork.tasks {
                *clocks.iter_mut().min().expect("a fork has workers") += task;
            }
            clocks.into_iter().max().unwrap_or_default()
        };
        self.serial + self.forks.iter().map(longest).sum()
    }
}

/// Lets the workers take one task each in turn, so that the tasks come in the same order every time.
struct Recorder {
    workers: usize,
    /// Each fork, and how long it took here.
    forks: RefCell<Vec<(Fork, Duration)>>,
}

impl Executor for Recorder {
    fn threads(&self) -> usize {
        self.workers
    }

    /// It stands for a `Team`.
    fn spins(&self) -> bool {
        true
    }

    fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
        let started = Instant::now();
        let time = |worker| {
            let drawn = Instant::now();
            run_task(worker).then(|| drawn.elapsed())
        };
        let tasks = (0..workers).cycle().map_while(time).collect();
        let mut forks = self.forks.borrow_mut();
        // Allocating first keeps that out of the serial time.
        forks.reserve(1);
        forks.push((Fork { workers, tasks }, started.elapsed()));
    }
}
