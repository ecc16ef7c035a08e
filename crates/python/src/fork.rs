//! Making `os.fork` wait for the calls that other threads have in progress.
//!
//! A child has none of those threads. It would find their caches locked for ever, and half written.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

const PAUSE: Duration = Duration::from_micros(50);

// Each side raises its own count and then reads the other's, so at least one of them sees the other.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);
// Python code, such as a finaliser that frees a sequence, may run between the hooks.
thread_local!(static IS_FORKING: Cell<bool> = const { Cell::new(false) });

/// Runs `job` without the GIL, and with no fork while it runs.
pub(crate) fn detach<R: Send>(py: Python<'_>, job: impl FnOnce() -> R + Send) -> R {
    struct Call;
    impl Drop for Call {
        fn drop(&mut self) {
            CALLS.fetch_sub(1, SeqCst);
        }
    }
    py.detach(|| {
        loop {
            CALLS.fetch_add(1, SeqCst);
            let call = Call;
            if FORKS.load(SeqCst) == 0 || IS_FORKING.get() {
                return job();
            }
            drop(call);
            sleep(PAUSE);
        }
    })
}

pub(crate) fn register_hooks(py: Python<'_>) -> PyResult<()> {
    if cfg!(unix) {
        let hooks = PyDict::new(py);
        hooks.set_item("before", wrap_pyfunction!(before, py)?)?;
        hooks.set_item("after_in_parent", wrap_pyfunction!(after_in_parent, py)?)?;
        hooks.set_item("after_in_child", wrap_pyfunction!(after_in_child, py)?)?;
        py.import("os")?.call_method("register_at_fork", (), Some(&hooks))?;
    }
    Ok(())
}

/// A call never needs the GIL in order to end, so this may wait while it holds that.
#[pyfunction]
fn before() {
    IS_FORKING.set(true);
    FORKS.fetch_add(1, SeqCst);
    while CALLS.load(SeqCst) > 0 {
        sleep(PAUSE);
    }
}

#[pyfunction]
fn after_in_parent() {
    // The module may have been imported while the fork was under way.
    if IS_FORKING.replace(false) {
        FORKS.fetch_sub(1, SeqCst);
    }
}

/// The fork may have caught a waiting thread between raising its count and lowering it again.
#[pyfunction]
fn after_in_child() {
    IS_FORKING.set(false);
    FORKS.store(0, SeqCst);
    CALLS.store(0, SeqCst);
}
