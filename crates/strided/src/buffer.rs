//! Allocation that fails with an error.

use std::num::NonZero;
use std::ptr::NonNull;
use std::{alloc, fmt, slice};

use tilewise_dtypes::internal::{cast, cast_mut, out_of_memory};
use tilewise_dtypes::{Element, Result};
use tilewise_simd::LINE;

use crate::RawMut;
use crate::huge_pages::Allocation;

/// From this size, the C library too gives an allocation a mapping of its own.
const WORTH_MAPPING: usize = 128 << 10;

/// Zeroed bytes that start on a cache line. The system maps large ones as they are first touched.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    _owner: Owner,
}

/// What frees a buffer's memory.
#[expect(dead_code, reason = "the fields are only dropped")]
enum Owner {
    Heap(Vec<u32>),
    HugePages(Allocation),
}

// SAFETY: it owns plain bytes, and lends them only by the usual rules.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        // Asking the allocator for the alignment would make it write the zeros itself.
        let words = len / 4 + LINE / 4 + 1;
        let layout = alloc::Layout::array::<u32>(words).map_err(|_| out_of_memory(len))?;
        // SAFETY: the layout is not empty.
        let first = unsafe { alloc::alloc_zeroed(layout) };
        let first = NonNull::new(first).ok_or_else(|| out_of_memory(len))?;
        // SAFETY: the global allocator made `words` initialised `u32` with this layout.
        let storage = unsafe { Vec::from_raw_parts(first.as_ptr().cast(), words, words) };
        // SAFETY: `words` has room for a line more than `len`.
        let start = unsafe { first.add(first.addr().get().wrapping_neg() % LINE) };
        Ok(Self { start, len, _owner: Owner::Heap(storage) })
    }

    /// Like [`zeroed`](Self::zeroed), for what will be filled and then read many times. On Linux, a
    /// large one comes from the system in huge pages, and not from the global allocator.
    pub fn on_huge_pages(len: usize) -> Result<Self> {
        if len >= WORTH_MAPPING
            && let Some(pages) = Allocation::new(len)
        {
            return Ok(Self { start: pages.start(), len, _owner: Owner::HugePages(pages) });
        }
        Self::zeroed(len)
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The first `count` elements, growing first if need be. Their values are left over from earlier use.
    pub fn at_least<T: Element>(&mut self, count: usize) -> Result<&mut [T]> {
        let len = count.saturating_mul(size_of::<T>());
        if self.len < len {
            *self = Self::zeroed(len)?;
        }
        Ok(&mut self.as_mut_slice()[..count])
    }

    /// The contents.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> &[T] {
        // SAFETY: the owner keeps `len` initialised bytes from `start`.
        cast::<u8, T>(unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    /// The contents.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        // SAFETY: the owner keeps `len` initialised bytes from `start`.
        cast_mut::<u8, T>(unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }

    /// The contents, for tasks that write disjoint parts of several buffers.
    ///
    /// # Safety
    ///
    /// While the result lives, the contents are reached only through results of this method.
    #[inline]
    pub unsafe fn shared<T: Element>(&self) -> RawMut<'_> {
        // SAFETY: the owner keeps `len` bytes from `start`, on a cache line, and no reference to them
        // exists by this method's safety condition.
        unsafe { RawMut::from_raw::<T>(self.start.as_ptr(), self.len) }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        let start = NonNull::without_provenance(const { NonZero::new(LINE).unwrap() });
        Self { start, len: 0, _owner: Owner::Heap(Vec::new()) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use tilewise_dtypes::ErrorKind;

    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "Miri has no huge pages")]
    fn buffers_on_huge_pages_start_as_zeros_and_outlive_their_neighbours() -> Result<()> {
        let lens = [1, WORTH_MAPPING, WORTH_MAPPING + 1, 3 << 20, 40 << 20, 70 << 20, 300_001];
        let mut kept = Vec::new();
        for (mark, len) in (1_u8..).zip(lens.repeat(2)) {
            let mut buffer = Buffer::on_huge_pages(len)?;
            let bytes = buffer.as_mut_slice::<u8>();
            assert!(bytes.as_ptr().addr().is_multiple_of(LINE) && *bytes == vec![0; len]);
            bytes.fill(mark);
            if mark % 2 == 0 {
                kept.push((mark, buffer));
            }
        }
        for (mark, buffer) in kept {
            assert!(buffer.as_slice::<u8>() == vec![mark; buffer.size()]);
        }
        Ok(())
    }

    #[test]
    #[cfg_attr(miri, ignore = "Miri aborts when its memory runs out")]
    fn more_memory_than_there_is_gives_an_error() {
        for len in [usize::MAX / 2 + 1, usize::MAX - (1 << 20), usize::MAX] {
            assert_eq!(Buffer::on_huge_pages(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
    }
}
