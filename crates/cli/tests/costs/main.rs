//! What the libraries' calls cost in memory, stack and steps. They lie here because this package
//! uses every library. No test is timed: a loop that should not be there would not end.
#![expect(clippy::disallowed_types, reason = "tests may sleep on a lock")]

mod calls;
mod empty;
mod scratch;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tilewise_primitives::View;
use tilewise_testkit::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The allocator counts every thread, so the tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn ones(shape: &[usize]) -> View<'static, f32> {
    View::new(&[1.0], &[]).unwrap().broadcast(shape).unwrap()
}
