//! Running kernels on the caller's threads.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tilewise_primitives::{Executor, with_executor};

use crate::status::{Result, require};

/// Does one worker's share of `job`. It returns when no task is left.
pub type Worker = Option<unsafe extern "C" fn(job: *mut c_void, index: usize)>;

/// The caller's threads. Tilewise starts none of its own, and no result depends on their number.
/// Wherever a pointer to this is null, the call runs on the calling thread alone.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Threads {
    /// How many threads there are, the calling one included.
    pub count: usize,
    /// Calls `worker(job, i)` for each `i` below `workers`, in parallel, and returns when all have
    /// returned. `workers` is at most `count`. One call into Tilewise may call this several times.
    pub run: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            workers: usize,
            worker: Worker,
            job: *mut c_void,
        ),
    >,
    /// Passed to `run`.
    pub context: *mut c_void,
}

type RunTask<'a> = &'a (dyn Fn(usize) -> bool + Sync);

/// Not `Threads` itself, since anyone can make one of those with any pointers.
struct CallersThreads(Threads);

impl Executor for CallersThreads {
    fn threads(&self) -> usize {
        self.0.count
    }

    fn run(&self, workers: usize, run_task: RunTask<'_>) {
        let Some(run) = self.0.run else {
            return (0..workers).for_each(|worker| while run_task(worker) {});
        };
        let job = (&raw const run_task).cast_mut().cast();
        // SAFETY: `run` behaves as its field's documentation says, by the condition of `on_threads`. So it
        // passes `job` to `worker` only while this frame is live.
        unsafe { run(self.0.context, workers, Some(worker), job) }
    }
}

/// # Safety
///
/// `job` points to a live `RunTask`.
unsafe extern "C" fn worker(job: *mut c_void, index: usize) {
    // SAFETY: `job` is a `RunTask`, by this function's condition.
    let run_task = unsafe { *job.cast::<RunTask<'_>>() };
    // The job notices that a task did not finish, and panics on the calling thread, where it is reported.
    let _ = catch_unwind(AssertUnwindSafe(|| while run_task(index) {}));
}

/// Runs `call`, and its kernels on `threads`.
///
/// # Safety
///
/// The `run` of `threads` behaves as its documentation says.
pub(crate) unsafe fn on_threads(
    threads: Option<&Threads>,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if let Some(&Threads { count, run, .. }) = threads {
        require!(count > 0, "threads.count is 0, but at least 1 is expected");
        require!(run.is_some(), "threads.run is null");
    }
    let alone = Threads { count: 1, run: None, context: std::ptr::null_mut() };
    with_executor(&CallersThreads(threads.copied().unwrap_or(alone)), call)
}
