//! Memory that is kept from call to call.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{LocalKey, available_parallelism};

use crate::SpinLock;

/// Lends `job` this thread's spare value, such as a scratch buffer, and keeps it for the next call.
///
/// The value is moved out, not borrowed: while `job` waits in an executor this thread may run another
/// call, which then starts from the default.
pub fn with_spare<T: Default, R>(
    spare: &'static LocalKey<Cell<T>>,
    job: impl FnOnce(&mut T) -> R,
) -> R {
    let mut value = spare.try_with(Cell::take).unwrap_or_default();
    let result = job(&mut value);
    // A thread that is shutting down has nowhere to keep it.
    let _ = spare.try_with(|cell| cell.set(value));
    result
}

/// The most calls that have several workers at once.
const PLACES: usize = 64;

/// Scratch for calls that have a part of it for each worker.
///
/// If each of `n` threads kept scratch for `n` workers, memory would grow as `n²`. So threads keep
/// only one worker's. Larger scratch is shared: a call takes the first free place, and the `i`th
/// place allows `1 / i` of the cores, since `i` calls are then running.
#[derive(Debug)]
pub struct WorkerScratch<T: 'static> {
    own: &'static LocalKey<Cell<T>>,
    shared: [SpinLock<Option<T>>; PLACES],
}

impl<T: Default> WorkerScratch<T> {
    /// `own` serves the calls that have one worker.
    pub const fn new(own: &'static LocalKey<Cell<T>>) -> Self {
        Self { own, shared: [const { SpinLock::new(None) }; PLACES] }
    }

    /// Lends `job` scratch, and says how many of the `wanted` workers it may use.
    #[inline]
    pub fn lend<R>(&self, wanted: usize, job: impl FnOnce(&mut T, usize) -> R) -> R {
        let cores = if wanted > 1 { cores().max(crate::threads()) } else { 1 };
        for (place, calls) in self.shared.iter().zip(1..=cores / 2) {
            // No call waits for a place, so holding one inside an executor cannot deadlock.
            if let Some(mut scratch) = place.try_lock() {
                return job(scratch.get_or_insert_default(), wanted.min(cores / calls));
            }
        }
        with_spare(self.own, |scratch| job(scratch, 1))
    }
}

/// Not a `LazyLock`, which a child that is forked during the first call would wait for forever.
fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;

    thread_local!(static SPARE: Cell<u32> = const { Cell::new(0) });

    #[test]
    fn a_spare_survives_nested_use() {
        with_spare(&SPARE, |outer| {
            *outer = 7;
            with_spare(&SPARE, |inner| assert_eq!(*inner, 0));
        });
        assert_eq!(SPARE.get(), 7);
    }

    #[test]
    #[cfg(feature = "rayon")]
    fn calls_that_run_at_once_share_the_threads() {
        static SCRATCH: WorkerScratch<u32> = WorkerScratch::new(&SPARE);
        fn nested(calls: usize, threads: usize) -> Vec<usize> {
            SCRATCH.lend(threads, |_, workers| {
                let inner = if calls > 1 { nested(calls - 1, threads) } else { Vec::new() };
                [vec![workers], inner].concat()
            })
        }
        let n = available_parallelism().unwrap().get().max(6);
        let workers = tilewise_testkit::on_threads(n, || [nested(4, n), nested(1, n)].concat());
        assert_eq!(workers, [n, n / 2, n / 3, n / 4, n]);
    }
}
