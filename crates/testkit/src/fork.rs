//! Running part of a test in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A child that hangs is killed after this long, so that the test fails and does not hang with it.
const PATIENCE_SECONDS: u32 = 30;

/// Forks, and asserts that `job` returns in the child without a panic.
#[track_caller]
pub fn assert_passes_in_a_fork(job: impl FnOnce()) {
    // SAFETY: the child runs only `job` and leaves by `_exit`, so it never returns to the test
    // harness. The parent waits for that one child, with a status that outlives the call.
    let status = unsafe {
        let child = libc::fork();
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            libc::alarm(PATIENCE_SECONDS);
            libc::_exit(catch_unwind(AssertUnwindSafe(job)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    };
    assert!(!libc::WIFSIGNALED(status), "the child hung or crashed");
    assert_eq!(libc::WEXITSTATUS(status), 0, "the child panicked");
}
