//! Allocation that fails with an error.

use std::{alloc, fmt};

use tilewise_dtypes::internal::{cast, cast_mut, out_of_memory};
use tilewise_dtypes::{Element, Result};
use tilewise_simd::LINE;

/// Zeroed bytes that start on a cache line. The system maps large ones as they are first touched.
#[derive(Default)]
pub struct Buffer {
    storage: Vec<u32>,
    len: usize,
}

impl Buffer {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        // Asking the allocator for the alignment would make it write the zeros itself.
        let words = len / 4 + LINE / 4 + 1;
        let layout = alloc::Layout::array::<u32>(words).map_err(|_| out_of_memory(len))?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        if start.is_null() {
            return Err(out_of_memory(len));
        }
        // SAFETY: the global allocator made `words` initialised `u32` with this layout.
        Ok(Self { storage: unsafe { Vec::from_raw_parts(start.cast(), words, words) }, len })
    }

    /// Asks the system for huge pages, which spare a reader of the whole buffer most of its page
    /// walks. They are mapped whole, so this suits only a buffer that is about to be filled.
    pub fn prefer_huge_pages(&mut self) {
        #[cfg(all(target_os = "linux", not(miri)))]
        {
            use std::ffi::{c_int, c_void};
            unsafe extern "C" {
                fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int;
            }
            const MADV_HUGEPAGE: c_int = 14;
            const HUGE_PAGE: usize = 2 << 20;

            let bytes = self.as_mut_slice::<u8>();
            let head = (bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE).min(bytes.len());
            let pages = bytes[head..].as_chunks_mut::<HUGE_PAGE>().0;
            if !pages.is_empty() {
                // SAFETY: the pages lie within this buffer, and the advice changes none of their
                // bytes. It is a hint, so a refusal is ignored.
                unsafe { madvise(pages.as_mut_ptr().cast(), size_of_val(pages), MADV_HUGEPAGE) };
            }
        }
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
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the words are initialised, and `zeroed` made room for the padding and `len` bytes.
        cast::<u8, T>(unsafe {
            std::slice::from_raw_parts(
                self.storage.as_ptr().cast::<u8>().add(self.padding()),
                self.len,
            )
        })
    }

    /// The contents.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        let padding = self.padding();
        // SAFETY: the words are initialised, and `zeroed` made room for the padding and `len` bytes.
        cast_mut::<u8, T>(unsafe {
            std::slice::from_raw_parts_mut(
                self.storage.as_mut_ptr().cast::<u8>().add(padding),
                self.len,
            )
        })
    }

    #[inline]
    fn padding(&self) -> usize {
        self.storage.as_ptr().addr().wrapping_neg() % LINE
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
