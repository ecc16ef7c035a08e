#![doc = include_str!("../README.md")]

mod executor;
mod job;
mod lock;
#[cfg(feature = "rayon")]
mod pool;
mod queues;
mod spares;
mod team;

pub use executor::{Executor, with_executor};
pub use job::for_each_chunk;
pub use team::Team;
// The other crates' interface. A program holds only one version of this crate, so nothing here may
// change or go.
#[doc(hidden)]
pub use {
    executor::threads,
    job::{Drawn, for_each_of, run, run_drawn, run_with_scratch, workers},
    lock::{SpinGuard, SpinLock},
    spares::{WorkerScratch, with_spare},
};
