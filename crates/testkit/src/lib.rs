//! Helpers for the tests and benchmarks of the Tilewise crates.

mod allocator;
#[cfg(unix)]
mod fork;
mod gguf;
mod guarded;
mod hadamard;
mod tally;
mod tensor;
#[cfg(unix)]
mod terminal;
mod wild;

pub use allocator::CountingAllocator;
pub use fastrand::Rng;
#[cfg(unix)]
pub use fork::assert_passes_in_a_fork;
pub use gguf::GgufWriter;
pub use guarded::Guarded;
pub use hadamard::{rotate_key, unrotate_key};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
pub use tally::{assert_successes, tally};
pub use tensor::{Number, Tensor, indices, random};
#[cfg(unix)]
pub use terminal::Terminal;
use tilewise_dtypes::View;
pub use wild::{WildLayout, wild_layout, wild_size};

/// A seeded property test of `cases` cases. `PROPTEST_RNG_SEED` tries other inputs, and
/// `TILEWISE_EMULATED` runs only the first fifth.
pub fn config(cases: u32) -> ProptestConfig {
    let cases = if is_emulated() { cases / 5 } else { cases };
    let mut config =
        ProptestConfig { cases, failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Whether the tests run under an emulator, which `cargo xtask cross` tells them.
pub fn is_emulated() -> bool {
    std::env::var_os("TILEWISE_EMULATED").is_some()
}

/// Lengths at and round the edges of vectors, tiles and panels.
pub fn edge_len() -> impl Strategy<Value = usize> {
    let near = |edge: usize| edge - 1..edge + 2;
    prop_oneof![3 => 0..20_usize, 1 => near(32), 1 => near(48), 2 => near(64), 1 => near(128), 1 => near(256), 1 => 20..300_usize]
}

/// Runs `job` inside a new pool of `threads` threads.
pub fn on_threads<R: Send>(threads: usize, job: impl FnOnce() -> R + Send) -> R {
    // This is the standard library's default for a new thread.
    on_threads_with_stack(threads, 2 << 20, job)
}

/// Like [`on_threads`], with stacks of `stack_bytes`.
///
/// A thread allocates as it starts and frees its scratch as it ends, and a test may be counting both.
/// So every thread has started before `job` does, and has ended when this returns.
pub fn on_threads_with_stack<R: Send>(
    threads: usize,
    stack_bytes: usize,
    job: impl FnOnce() -> R + Send,
) -> R {
    let mut handles = Vec::new();
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .spawn_handler(|worker| {
            handles
                .push(std::thread::Builder::new().stack_size(stack_bytes).spawn(|| worker.run())?);
            Ok(())
        })
        .build()
        .expect("a thread pool");
    pool.broadcast(|_| ());
    let result = pool.install(job);
    // Dropping a pool only tells its threads to end. Joining waits until they have, and until their
    // thread-local values are dropped.
    drop(pool);
    for handle in handles {
        handle.join().expect("a thread of the pool");
    }
    result
}

/// A view of any `shape` that is filled with ones, and takes no memory.
pub fn ones(shape: &[usize]) -> View<'static, f32> {
    View::new(&[1.0], &[]).and_then(|one| one.broadcast(shape)).expect("a shape that fits")
}

/// Asserts that `job` gives the same bits on 1, 2, 7 and 40 threads, and returns its result.
#[track_caller]
pub fn same_on_any_threads(job: impl Fn() -> Vec<f32> + Sync) -> Vec<f32> {
    let alone = on_threads(1, &job);
    for threads in [2, 7, 40] {
        assert_same_bits(&on_threads(threads, &job), &alone);
    }
    alone
}

/// Asserts that two slices have the same bits.
#[track_caller]
pub fn assert_same_bits(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    if let Some(i) = (0..got.len()).find(|&i| got[i].to_bits() != want[i].to_bits()) {
        panic!("element {i} is {:e}, not {:e}", got[i], want[i]);
    }
}

/// Asserts `|got - want| <= tolerance * (1 + |want|)`. NaN must meet NaN, and an infinity itself.
#[track_caller]
pub fn assert_close<T: Number>(got: &[T], want: &[f64], tolerance: f64) {
    assert_eq!(got.len(), want.len());
    for (i, (got, &want)) in got.iter().map(|x| x.to_f64()).zip(want).enumerate() {
        let near = want.is_finite() && (got - want).abs() <= tolerance * (1.0 + want.abs());
        assert!(
            near || got == want || (got.is_nan() && want.is_nan()),
            "element {i} is {got:e}, not {want:e}"
        );
    }
}

/// Runs the manual's examples. A published crate cannot, since the manual is outside its folder.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/recipes.md")]
struct Manual;
