//! Running tasks on the OpenMP threads that PyTorch has loaded.
//!
//! They spin for some milliseconds after each of its operators, and would take the cores from any
//! threads of ours. Nothing is linked: the runtime is looked up in the process.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process, ptr};

use tilewise_flash_core::Executor;

/// `GOMP_parallel(body, data, threads, flags)`, which GNU's, LLVM's and Intel's runtimes all have.
type Parallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The process in which the runtime is safe to use. In a fork it waits for threads that are gone.
static UNFORKED: OnceLock<u32> = OnceLock::new();

/// Called on import, which may itself come after a fork.
pub(crate) fn note_process() {
    /// Linux's `PF_FORKNOEXEC`, in the seventh field after the command's name.
    const FORKED: u64 = 0x40;
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let fields = status.rsplit_once(") ").map_or("", |(_, fields)| fields);
    let flags = fields.split(' ').nth(6).and_then(|flags| flags.parse::<u64>().ok());
    if flags.is_some_and(|flags| flags & FORKED == 0) {
        UNFORKED.get_or_init(process::id);
    }
}

pub(crate) struct OpenMp {
    parallel: Parallel,
    threads: usize,
}

impl OpenMp {
    pub(crate) fn find(threads: usize) -> Option<Self> {
        static PARALLEL: OnceLock<Option<Parallel>> = OnceLock::new();
        UNFORKED.get().filter(|&&unforked| unforked == process::id())?;
        Some(Self { parallel: (*PARALLEL.get_or_init(look_up))?, threads })
    }
}

#[cfg(target_os = "linux")]
fn look_up() -> Option<Parallel> {
    // SAFETY: the name ends in a zero, and the symbol is null or has the type that GCC's ABI fixes.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr())) }
}

#[cfg(not(target_os = "linux"))]
fn look_up() -> Option<Parallel> {
    None
}

struct Region<'a> {
    arrivals: AtomicUsize,
    workers: usize,
    step: &'a (dyn Fn(usize) -> bool + Sync),
}

impl Executor for OpenMp {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        let region = Region { arrivals: AtomicUsize::new(0), workers, step };
        // Asking for only the workers would have the runtime end its other threads.
        let threads = self.threads as c_uint;
        // SAFETY: `work` takes a `Region`, and the call returns only once every thread has left it.
        unsafe { (self.parallel)(work, ptr::from_ref(&region).cast_mut().cast(), threads, 0) };
    }
}

/// # Safety
///
/// `region` points to a live [`Region`].
unsafe extern "C" fn work(region: *mut c_void) {
    // SAFETY: the pointer is valid, by this function's safety condition.
    let Region { arrivals, workers, step } = unsafe { &*region.cast::<Region<'_>>() };
    let worker = arrivals.fetch_add(1, Ordering::Relaxed);
    // A panic must not unwind into C. The kernel notices a failed task, and raises it on its caller.
    drop(catch_unwind(AssertUnwindSafe(|| while worker < *workers && step(worker) {})));
}
