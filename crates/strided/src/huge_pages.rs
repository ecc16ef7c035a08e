//! Transparent huge pages for buffers of any size, which spare their readers most TLB misses.
//!
//! A layer's weights, or a page of a KV cache, are often smaller than a huge page. So this is a bump
//! allocator: buffers are cut one after another from a region of 64 MiB, whose memory the system
//! provides as it is first touched. A buffer gives its memory back when it is dropped, but not its
//! addresses, since each hole would be one more mapping and a process may have only 65,530. The
//! region is unmapped whole, once all of it has been released.
//!
//! ```text
//!          | huge page           | huge page           | huge page           |
//! | Header | buffer | (released) | buffer   | buffer | not yet allocated     |
//! ```
//!
//! There is no lock, so a forked child can allocate whatever its parent's threads were doing.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

const HUGE_PAGE: usize = 2 << 20;
const REGION_BYTES: usize = 32 * HUGE_PAGE;

const PROT_READ_WRITE: c_int = 0x1 | 0x2;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x02 | 0x20;
const MAP_FAILED: usize = usize::MAX;
const MADV_DONTNEED: c_int = 4;
const MADV_FREE: c_int = 8;
const MADV_HUGEPAGE: c_int = 14;
const MADV_NOHUGEPAGE: c_int = 15;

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

/// The current region's address, plus the number of its pages that are allocated. The two fit in
/// one word because a region starts on a huge page. It always has a page left to allocate.
static CURSOR: AtomicPtr<Header> = AtomicPtr::new(null_mut());

/// Lies just before its region.
struct Header {
    unreleased_bytes: AtomicUsize,
    /// What `mmap` was asked for, and gave.
    mapping: (*mut c_void, usize),
}

/// Whole pages that nothing else owns. They start as zeros.
pub(crate) struct Allocation {
    region: *mut Header,
    offset: usize,
    len: usize,
}

impl Allocation {
    /// At least `len` bytes, unless the system refuses.
    pub(crate) fn new(len: usize) -> Option<Self> {
        // With an odd number of pages, the same parts of like buffers fall in different cache sets.
        let page = getpagesize() as usize;
        let pages = len.div_ceil(page) | 1;
        let len = pages.checked_mul(page)?;
        let split = |cursor: *mut Header| {
            let allocated = cursor.addr() % HUGE_PAGE;
            (cursor.wrapping_byte_sub(allocated), allocated * page)
        };

        let advanced = |cursor: *mut Header| {
            let fits = !cursor.is_null() && len < REGION_BYTES - split(cursor).1;
            fits.then(|| cursor.wrapping_byte_add(pages))
        };
        if let Ok((region, offset)) = CURSOR.fetch_update(AcqRel, Acquire, advanced).map(split) {
            return Some(Self { region, offset, len });
        }
        let region = map_region(len.max(REGION_BYTES))?;
        if len < REGION_BYTES
            && let (old, offset) = split(CURSOR.swap(region.wrapping_byte_add(pages), AcqRel))
            && !old.is_null()
        {
            // SAFETY: the swap made the rest of the old region ours, and the rest is never empty.
            unsafe { release(old, REGION_BYTES - offset) };
        }
        Some(Self { region, offset: 0, len })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        NonNull::new(self.region.wrapping_byte_add(self.offset).cast()).expect("it is mapped")
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let start = self.start().as_ptr().cast();
        // SAFETY: `new` gave these pages to this allocation alone, and they keep the region mapped.
        // `MADV_NOHUGEPAGE` also reaches earlier allocations, but changes no contents.
        unsafe {
            // Linux frees no part of a huge page until that is split, which `MADV_FREE` does at once.
            madvise(start, self.len, MADV_FREE);
            // Otherwise khugepaged would fill the hole again. A prefix splits the mapping only once.
            madvise(self.region.cast(), self.offset + self.len, MADV_NOHUGEPAGE);
            madvise(start, self.len, MADV_DONTNEED);
            release(self.region, self.len);
        }
    }
}

/// Maps a region of `len` bytes, none of them released, and returns its start.
fn map_region(len: usize) -> Option<*mut Header> {
    let padded = len.checked_add(HUGE_PAGE)?;
    // SAFETY: the system chooses the addresses, so it replaces no other mapping.
    let start = unsafe { mmap(null_mut(), padded, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0) };
    if start.addr() == MAP_FAILED {
        return None;
    }
    let region = start.wrapping_byte_add(HUGE_PAGE - start.addr() % HUGE_PAGE).cast::<Header>();
    // SAFETY: the padding leaves at least a page before the region, and `len` bytes from its start.
    // The advice is a hint, so a refusal is ignored.
    unsafe {
        region.sub(1).write(Header { unreleased_bytes: len.into(), mapping: (start, padded) });
        madvise(region.cast(), len, MADV_HUGEPAGE);
    }
    Some(region)
}

/// Gives up `len` bytes of a region, and unmaps it if they were the last.
///
/// # Safety
///
/// The caller owns that many bytes of the region, at least one, and does not use them again.
unsafe fn release(region: *mut Header, len: usize) {
    // SAFETY: the caller's bytes keep the header mapped until the subtraction. After that, only the
    // thread that brought the count to zero touches it.
    unsafe {
        let header = region.sub(1);
        if (*header).unreleased_bytes.fetch_sub(len, AcqRel) == len {
            munmap((*header).mapping.0, (*header).mapping.1);
        }
    }
}
