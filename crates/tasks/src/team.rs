//! Threads that wait for the next kernel without going to sleep.
//!
//! The caller posts a job, works on it, and withdraws it once no task is left. It then waits only
//! for the helpers that are inside, so one that is asleep, or has no core, holds nobody up.
//!
//! ```text
//! caller                          helper
//! job = &posted; posts += 1       sees posts change
//! runs tasks                      is_inside = true
//! job = null                      reads job, and runs tasks unless it is null
//! waits until !is_inside          is_inside = false
//! ```
//!
//! Each side writes before it reads, in one total order. So the helper finds no job, or the caller
//! finds the helper inside. Going to sleep and waking are ordered in the same way.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io, mem, ptr};

use crate::executor::{Inline, MAX_WORKERS, process_id};
use crate::lock::{SpinLock, spin_until};
use crate::{Executor, with_executor};

/// Longer than the gaps between a model's kernels.
const SPIN_TIME: Duration = Duration::from_micros(200);

/// An [`Executor`] for decoding, where kernels are short and follow each other closely.
///
/// Its threads spin for 0.2 ms after a kernel, and then sleep. It runs one kernel at a time: a call
/// that finds it busy runs on its own thread. A panic in a task goes on to the caller. A forked
/// child has none of the threads, so there the team runs each kernel on its caller.
///
/// ```
/// use tilewise_tasks::{Team, with_executor};
///
/// let team = Team::new(4)?;
/// with_executor(&team, || { /* Run the model. */ });
/// # std::io::Result::Ok(())
/// ```
pub struct Team {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    is_busy: AtomicBool,
    /// The process that has the threads.
    process: u32,
}

#[repr(align(128))]
struct Shared {
    posts: AtomicUsize,
    /// A `Posted`, or null.
    job: AtomicPtr<()>,
    is_dismissed: AtomicBool,
    helpers: Box<[Helper]>,
}

/// Has a pair of cache lines to itself, as some cores fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Helper {
    is_inside: AtomicBool,
    is_asleep: AtomicBool,
}

struct Posted<'a> {
    workers: usize,
    run_task: &'a (dyn Fn(usize) -> bool + Sync),
    panic: SpinLock<Option<Box<dyn Any + Send>>>,
}

impl Team {
    /// A team of up to 256 `threads`, of which the caller of a kernel is one. 0 is one for each core.
    ///
    /// # Errors
    ///
    /// If a thread cannot be started.
    pub fn new(threads: usize) -> io::Result<Self> {
        let threads = if threads == 0 { thread::available_parallelism()?.get() } else { threads };
        let shared = Arc::new(Shared {
            posts: AtomicUsize::new(0),
            job: AtomicPtr::default(),
            is_dismissed: AtomicBool::new(false),
            helpers: (1..threads.min(MAX_WORKERS)).map(|_| Helper::default()).collect(),
        });
        let is_busy = AtomicBool::new(false);
        let mut team = Self { shared, threads: Vec::new(), is_busy, process: process_id() };
        for worker in 1..=team.shared.helpers.len() {
            let shared = Arc::clone(&team.shared);
            let builder = thread::Builder::new().name(format!("tilewise-{worker}"));
            team.threads
                .push(builder.spawn(move || with_executor(&Inline, || shared.help(worker)))?);
        }
        Ok(team)
    }

    /// Tells the first helpers that there is news.
    fn alert(&self, helpers: usize) {
        self.shared.posts.fetch_add(1, SeqCst);
        for (helper, handle) in self.shared.helpers.iter().zip(&self.threads).take(helpers) {
            if helper.is_asleep.load(SeqCst) && helper.is_asleep.swap(false, SeqCst) {
                handle.thread().unpark();
            }
        }
    }
}

impl Executor for Team {
    fn spins(&self) -> bool {
        true
    }

    fn threads(&self) -> usize {
        self.threads.len() + 1
    }

    fn run(&self, workers: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
        if workers <= 1 || self.is_busy.swap(true, Acquire) {
            return Inline.run(workers, run_task);
        }
        let posted = Posted { workers, run_task, panic: SpinLock::new(None) };
        self.shared.job.store(ptr::from_ref(&posted).cast_mut().cast(), Release);
        self.alert(workers - 1);
        posted.work(0);
        self.shared.job.store(ptr::null_mut(), SeqCst);
        for helper in &self.shared.helpers {
            // A fork may have caught a helper inside, where it then stays.
            while !spin_until(|| !helper.is_inside.load(SeqCst)) && self.process == process_id() {}
        }
        self.is_busy.store(false, Release);
        if let Some(panic) = posted.panic.into_inner() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.process != process_id() {
            // The threads do not exist in a fork, and can be neither joined nor detached.
            return self.threads.drain(..).for_each(mem::forget);
        }
        self.shared.is_dismissed.store(true, SeqCst);
        self.alert(usize::MAX);
        // Helpers catch their panics, so there is no error to report.
        self.threads.drain(..).for_each(|handle| drop(handle.join()));
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

impl Shared {
    fn help(&self, worker: usize) {
        let helper = &self.helpers[worker - 1];
        let mut seen = 0;
        loop {
            helper.wait_until(|| self.posts.load(SeqCst) != seen);
            seen = self.posts.load(SeqCst);
            if self.is_dismissed.load(SeqCst) {
                return;
            }
            helper.is_inside.store(true, SeqCst);
            // SAFETY: `run` keeps a job alive until it has withdrawn it and seen no helper inside.
            if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Posted<'_>>().as_ref() } {
                job.work(worker);
            }
            helper.is_inside.store(false, Release);
        }
    }
}

impl Helper {
    fn wait_until(&self, has_news: impl Fn() -> bool) {
        let started = Instant::now();
        while !spin_until(&has_news) {
            if started.elapsed() > SPIN_TIME {
                self.is_asleep.store(true, SeqCst);
                if !has_news() {
                    thread::park();
                }
                self.is_asleep.store(false, SeqCst);
            }
        }
    }
}

impl Posted<'_> {
    /// Never unwinds, so that the caller cannot leave while a helper is inside.
    fn work(&self, worker: usize) {
        let work = AssertUnwindSafe(|| while worker < self.workers && (self.run_task)(worker) {});
        if let Err(panic) = catch_unwind(work) {
            let earlier = self.panic.lock().replace(panic);
            // Dropping it could panic in turn, and so could dropping the payload of that panic.
            mem::forget(catch_unwind(AssertUnwindSafe(|| drop(earlier))));
        }
    }
}
