//! A forked child has none of its parent's threads, and must not wait for them.
#![cfg(all(unix, not(miri)))]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tilewise_tasks::{Team, run, with_executor};
use tilewise_testkit::{assert_passes_in_a_fork, is_emulated};

fn run_a_job() {
    let total = AtomicUsize::new(0);
    run(4, 100, &|index| _ = total.fetch_add(index, Relaxed));
    assert_eq!(total.into_inner(), 4950);
}

#[test]
fn a_child_runs_jobs_on_the_executors_of_its_parent_and_drops_them() {
    if is_emulated() {
        return;
    }
    run_a_job();
    assert_passes_in_a_fork(run_a_job);

    for _ in 0..200 {
        let team = Team::new(4).unwrap();
        with_executor(&team, run_a_job);
        assert_passes_in_a_fork(move || with_executor(&team, run_a_job));
    }
}
