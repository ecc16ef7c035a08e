//! Huge pages for buffers of any size, which spare their readers most of their page walks.
//!
//! A layer's weights, or a page of a KV cache, are often smaller than a huge page. So buffers are
//! cut one after another from a long mapping, whose pages the system provides as they are first
//! touched. Each buffer unmaps its own part, so one that lives long keeps no other's memory.
//!
//! ```text
//! | huge page           | huge page           | huge page           |
//! | buffer | (unmapped) | buffer   | buffer | stock, not yet touched
//! ```

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, PoisonError};

const HUGE_PAGE: usize = 2 << 20;
/// The addresses that are taken at once. Where one stock ends, a huge page is split.
const STOCK_BYTES: usize = 32 * HUGE_PAGE;

const PROT_READ_WRITE: c_int = 0x1 | 0x2;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x02 | 0x20;
const MAP_FAILED: usize = usize::MAX;
const MADV_HUGEPAGE: c_int = 14;

unsafe extern "C" {
    safe fn getpagesize() -> c_int;
    fn mmap(
        start: *mut c_void,
        len: usize,
        protection: c_int,
        flags: c_int,
        file: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int;
    fn munmap(start: *mut c_void, len: usize) -> c_int;
}

/// Whole pages that nothing else owns. They start as zeros.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns the pages, and any thread may unmap them.
unsafe impl Send for Mapping {}

impl Mapping {
    /// At least `len` bytes, unless the system refuses.
    pub(crate) fn new(len: usize) -> Option<Self> {
        static STOCK: Mutex<Mapping> = Mutex::new(Mapping { start: NonNull::dangling(), len: 0 });
        // With an odd number of pages, the same parts of like buffers fall in different cache sets.
        let page = getpagesize() as usize;
        let len = (len.div_ceil(page) | 1).checked_mul(page)?;

        let mut stock = STOCK.lock().unwrap_or_else(PoisonError::into_inner);
        if stock.len >= len {
            return Some(stock.take(len));
        }
        let mut fresh = Self::from_system(len.max(STOCK_BYTES))?;
        let taken = fresh.take(len);
        if fresh.len > stock.len {
            *stock = fresh;
        }
        Some(taken)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// At least `len` bytes from the start of a huge page. `len` is in whole pages.
    fn from_system(len: usize) -> Option<Self> {
        let len = len.checked_add(HUGE_PAGE)?;
        // SAFETY: the system chooses the addresses, so it replaces no other mapping.
        let start = unsafe { mmap(null_mut(), len, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0) };
        if start.addr() == MAP_FAILED {
            return None;
        }
        // SAFETY: these are the pages that were just mapped. It is a hint, so a refusal is ignored.
        unsafe { madvise(start, len, MADV_HUGEPAGE) };
        let mut mapping = Self { start: NonNull::new(start.cast())?, len };
        drop(mapping.take(start.addr().wrapping_neg() % HUGE_PAGE));
        Some(mapping)
    }

    /// Splits off the first `len` bytes, which are whole pages.
    fn take(&mut self, len: usize) -> Self {
        assert!(len <= self.len);
        let taken = Self { start: self.start, len };
        // SAFETY: the assertion keeps it within the mapping.
        self.start = unsafe { self.start.add(len) };
        self.len -= len;
        taken
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: it owns these pages, and its owner has stopped lending them.
            unsafe { munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
