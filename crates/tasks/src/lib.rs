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
pub use team::Team;
#[doc(hidden)]
pub use {
    executor::threads,
    job::{
        Drawn, for_each, for_each_of, for_each_piece, run, run_drawn, run_with_scratch, workers,
    },
    lock::{SpinGuard, SpinLock},
    spares::{WorkerScratch, with_spare},
};
