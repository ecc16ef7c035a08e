//! What the benchmarks share.

mod critical_path;

use std::fmt::Debug;
use std::hint::black_box;
use std::time::Instant;

use criterion::Bencher;
pub use critical_path::CriticalPath;

/// Times `call` from inside the rayon pool, as an engine would run it.
pub fn time<T, E: Debug>(bencher: &mut Bencher<'_>, mut call: impl FnMut() -> Result<T, E> + Send) {
    bencher.iter_custom(|count| {
        rayon::scope(|_| {
            let started = Instant::now();
            for _ in 0..count {
                black_box(call().expect("a benchmark's arguments are valid"));
            }
            started.elapsed()
        })
    });
}
