//! Counting allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

/// A global allocator that counts the bytes requested on all threads.
#[derive(Debug)]
pub struct CountingAllocator;

static BYTES: AtomicUsize = AtomicUsize::new(0);

impl CountingAllocator {
    /// The bytes that any thread requested while `job` ran.
    pub fn bytes_during(job: impl FnOnce()) -> usize {
        let before = BYTES.load(Ordering::SeqCst);
        job();
        BYTES.load(Ordering::SeqCst) - before
    }
}

// SAFETY: every call is passed to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size(), Ordering::SeqCst);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size(), Ordering::SeqCst);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
