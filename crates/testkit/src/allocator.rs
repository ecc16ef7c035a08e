//! Counting allocations, and making them fail.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A global allocator that counts the bytes requested on all threads.
#[derive(Debug)]
pub struct CountingAllocator;

static BYTES: AtomicUsize = AtomicUsize::new(0);
static HELD: AtomicUsize = AtomicUsize::new(0);
thread_local!(static ALLOWED: Cell<usize> = const { Cell::new(usize::MAX) });

impl CountingAllocator {
    /// The bytes that any thread requested while `job` ran.
    pub fn bytes_during(job: impl FnOnce()) -> usize {
        let before = BYTES.load(Ordering::SeqCst);
        job();
        BYTES.load(Ordering::SeqCst) - before
    }

    /// How many more bytes are held after `job` than before.
    pub fn bytes_kept(job: impl FnOnce()) -> usize {
        let before = HELD.load(Ordering::SeqCst);
        job();
        HELD.load(Ordering::SeqCst).saturating_sub(before)
    }

    /// Runs `job` with memory that runs out for this thread after so many `allocations`.
    pub fn running_out<R>(allocations: usize, job: impl FnOnce() -> R) -> R {
        ALLOWED.set(allocations);
        let result = job();
        ALLOWED.set(usize::MAX);
        result
    }

    fn counted(layout: Layout, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let Some(left) = ALLOWED.get().checked_sub(1) else { return null_mut() };
        ALLOWED.set(left);
        let start = allocate();
        BYTES.fetch_add(layout.size(), Ordering::SeqCst);
        HELD.fetch_add(if start.is_null() { 0 } else { layout.size() }, Ordering::SeqCst);
        start
    }
}

// SAFETY: every call fails, or is passed to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        Self::counted(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        Self::counted(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Ordering::SeqCst);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
