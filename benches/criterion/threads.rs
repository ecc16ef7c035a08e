//! What it costs to hand work to other threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use criterion::{Criterion, criterion_group, criterion_main};
use tilewise_primitives::{Executor, Team};

fn fork_and_join(criterion: &mut Criterion) {
    let team = Team::new(0).unwrap();
    let workers = team.threads();
    criterion.bench_function("team/fork and join", |bencher| {
        bencher.iter(|| {
            // Each waits for the others, or the caller would end the job before they had joined it.
            let arrived = AtomicUsize::new(0);
            team.run(workers, &|_| {
                arrived.fetch_add(1, Relaxed);
                while arrived.load(Relaxed) < workers {
                    std::hint::spin_loop();
                }
                false
            });
        });
    });
}

criterion_group!(benches, fork_and_join);
criterion_main!(benches);
