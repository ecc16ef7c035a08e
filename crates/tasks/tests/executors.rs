//! Every executor runs each task once, and a team survives what its callers do to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tilewise_tasks::{Executor, Team, for_each_chunk, run, run_drawn, threads, with_executor};

fn check_each_task_runs_once() {
    for (workers, count) in [(1, 5), (2, 0), (3, 2), (7, 1000), (40, 999), (300, 400)] {
        let runs = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
        let mut scratch = vec![None; workers * 2];
        run_drawn(workers, count, &mut scratch, &|own, drawn| {
            assert_eq!(own.len(), 2);
            assert_eq!(own[0].replace(drawn.index), drawn.previous);
            runs[drawn.index].fetch_add(1, Relaxed);
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
    }
    for (len, chunk_len) in [(0, 0), (5, 0), (1000, 7), (3, usize::MAX)] {
        let mut items = vec![0; len];
        for_each_chunk(&mut items, chunk_len, |first, chunk| {
            assert!(chunk.len() <= chunk_len.max(1));
            chunk.iter_mut().zip(first + 1..).for_each(|(item, number)| *item += number);
        });
        assert!(items.into_iter().eq(1..=len));
    }
}

struct Scripted(fn(usize, &(dyn Fn(usize) -> bool + Sync)));

impl Executor for Scripted {
    fn threads(&self) -> usize {
        usize::MAX
    }

    fn run(&self, workers: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        self.0(workers, step);
    }
}

#[test]
fn each_task_runs_once_on_rayon_and_on_teams() {
    tilewise_testkit::on_threads(7, check_each_task_runs_once);
    for threads in [0, 1, 2, 7, 50] {
        with_executor(&Team::new(threads).unwrap(), check_each_task_runs_once);
    }
}

#[test]
fn each_task_runs_once_on_an_executor_that_breaks_the_rules() {
    let idle = Scripted(|_, _| {});
    let wild = Scripted(|workers, step| (0..workers + 9).rev().for_each(|worker| _ = step(worker)));
    let all_as_one = Scripted(|_, step| {
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| while step(1) {})));
    });
    for executor in [idle, wild, all_as_one] {
        with_executor(&executor, check_each_task_runs_once);
    }
}

#[test]
fn a_panic_that_an_executor_swallows_still_reaches_the_caller() {
    let deaf = Scripted(|_, step| drop(catch_unwind(AssertUnwindSafe(|| step(1)))));
    let job = || with_executor(&deaf, || run(2, 2, &|index| assert_eq!(index, 0)));
    assert!(catch_unwind(job).is_err());
}

#[test]
fn a_choice_ends_with_its_job_even_on_a_panic() {
    let [outer, inner] = [3, 5].map(|threads| Team::new(threads).unwrap());
    with_executor(&outer, || {
        assert_eq!(with_executor(&inner, threads), 5);
        assert!(catch_unwind(AssertUnwindSafe(|| with_executor(&inner, || panic!()))).is_err());
        assert_eq!(threads(), 3);
    });
}

/// The barrier is passed only if every thread takes a task.
fn on_every_thread(task: impl Fn(usize) + Sync) {
    let barrier = Barrier::new(threads());
    run(threads(), threads(), &|index| {
        barrier.wait();
        task(index);
    });
}

#[test]
fn a_team_passes_on_a_panic_from_any_thread_and_goes_on() {
    with_executor(&Team::new(4).unwrap(), || {
        for failing in [0..1, 3..4, 0..4] {
            let job = || on_every_thread(|index| assert!(!failing.contains(&index), "planted"));
            assert_eq!(catch_unwind(job).unwrap_err().downcast_ref(), Some(&"planted"));
            check_each_task_runs_once();
        }
    });
}

#[test]
fn a_team_takes_nested_calls_and_calls_from_many_threads() {
    let team = Team::new(3).unwrap();
    let job = || with_executor(&team, check_each_task_runs_once);
    with_executor(&team, || on_every_thread(|_| job()));
    thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..20).for_each(|_| job()))));
}

#[test]
#[cfg(all(target_os = "linux", not(miri)))]
fn an_idle_team_sleeps_and_wakes() {
    use std::fs::{canonicalize, read_to_string};

    use tilewise_tasks::SpinLock;

    let caller = thread::current().id();
    with_executor(&Team::new(3).unwrap(), || {
        for _ in 0..20 {
            let helpers = SpinLock::new(Vec::new());
            on_every_thread(|_| {
                if thread::current().id() != caller {
                    helpers.lock().push(canonicalize("/proc/thread-self/stat").unwrap());
                }
            });
            let helpers = helpers.into_inner();
            let are_asleep =
                || helpers.iter().all(|stat| read_to_string(stat).unwrap().contains(") S "));
            let nap = || thread::sleep(std::time::Duration::from_millis(1));
            assert!((0..60_000).map(|_| nap()).any(|()| are_asleep()));
        }
    });
}
