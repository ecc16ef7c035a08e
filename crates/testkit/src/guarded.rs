//! Buffers that end at a page which faults.

use std::ops::{Deref, DerefMut};

use region::{Allocation, Protection};
use tilewise_dtypes::Element;

/// A slice whose next byte cannot be read or written.
pub struct Guarded<T> {
    start: *mut T,
    len: usize,
    _mapping: Allocation,
}

// SAFETY: the mapping is owned, and reached only through `Deref` and `DerefMut`.
unsafe impl<T: Send> Send for Guarded<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Guarded<T> {}

impl<T: Element> Guarded<T> {
    /// `len` zeros. Pages are mapped as they are touched, so `len` can be huge.
    pub fn zeroed(len: usize) -> Self {
        Self::mapped(len)
    }
}

impl<T: Copy> Guarded<T> {
    /// Zero bytes, which the caller replaces unless they are valid as `T`.
    fn mapped(len: usize) -> Self {
        let page = region::page::size();
        let bytes = len * size_of::<T>();
        let usable = bytes.next_multiple_of(page);
        let mut mapping =
            region::alloc(usable + page, Protection::READ_WRITE).expect("address space");
        let guard = mapping.as_mut_ptr::<u8>().wrapping_add(usable);
        // SAFETY: the page is the last of our own mapping.
        unsafe { region::protect(guard, page, Protection::NONE) }.expect("a guard page");
        Self { start: guard.wrapping_sub(bytes).cast(), len, _mapping: mapping }
    }

    /// A copy of `values`.
    pub fn new(values: &[T]) -> Self {
        let guarded = Self::mapped(values.len());
        // SAFETY: the new mapping has room for this many, at a multiple of their size.
        unsafe { guarded.start.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        guarded
    }

    /// `len` copies of `value`.
    pub fn filled(value: T, len: usize) -> Self {
        Self::new(&vec![value; len])
    }
}

impl<T> Deref for Guarded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` mapped `len` elements, for which zero bits are a value.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> std::fmt::Debug for Guarded<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Guarded({} elements)", self.len)
    }
}
