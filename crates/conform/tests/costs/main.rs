//! What the libraries' calls cost in memory, stack and time. No test is timed: where a call must
//! return at once, its input is so large that a needless loop would never end.
#![expect(clippy::disallowed_types, reason = "tests may sleep on a lock")]

mod calls;
mod empty;
mod scratch;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tilewise_testkit::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The allocator counts every thread, so the tests run one at a time.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}
