//! Views without their element type, so that a public generic function is a shim over one that
//! is compiled once.

use std::marker::PhantomData;

use tilewise_simd::{Format, Lane};

use super::{Block, BlockMut, Layout};
use crate::{Element, View, ViewMut};

/// A [`View`] of any element type.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    /// The elements, aligned for `format`.
    pub bytes: &'a [u8],
    /// The element type.
    pub format: Format,
    /// The shape and strides.
    pub layout: Layout,
}

impl<'a> Raw<'a> {
    /// Forgets the type.
    #[inline]
    pub fn new<T: Element>(view: View<'a, T>) -> Self {
        Self { bytes: bytes(view.data), format: T::FORMAT, layout: view.layout }
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// A matrix whose first element is at `offset`.
    #[inline]
    pub fn block(&self, offset: usize, shape: [usize; 2], strides: [usize; 2]) -> Block<'a> {
        Block::new(self.bytes, self.format, offset, shape, strides)
    }
}

/// A [`ViewMut`] of any element type, which tasks share in order to write disjoint parts.
#[derive(Debug)]
pub struct RawMut<'a> {
    start: *mut u8,
    len: usize,
    format: Format,
    layout: Layout,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: this is an exclusive borrow of plain bytes.
unsafe impl Send for RawMut<'_> {}
// SAFETY: all access through `&self` is `unsafe`, and its callers keep their parts disjoint.
unsafe impl Sync for RawMut<'_> {}

impl<'a> RawMut<'a> {
    /// Forgets the type.
    #[inline]
    pub fn new<T: Element>(view: ViewMut<'a, T>) -> Self {
        let bytes = bytes_mut(view.data);
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            format: T::FORMAT,
            layout: view.layout,
            borrow: PhantomData,
        }
    }

    /// Shares a slice.
    #[inline]
    pub fn slice<T: Element>(values: &'a mut [T]) -> Self {
        Self::new(values.into())
    }

    /// The element type.
    #[inline]
    pub fn format(&self) -> Format {
        self.format
    }

    /// The shape and strides.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// A matrix whose first element is at `offset`. Bounds are checked.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the matrix's elements while it lives.
    #[inline]
    pub unsafe fn block(
        &self,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> BlockMut<'_> {
        // SAFETY: `new` took the range from a slice, and the caller vouches for exclusivity.
        unsafe { BlockMut::from_raw(self.start, self.len, self.format, offset, shape, strides) }
    }

    /// Like [`block`](Self::block), when the view is not shared.
    #[inline]
    pub fn own_block(
        &mut self,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> BlockMut<'_> {
        // SAFETY: the matrix borrows `self` exclusively.
        unsafe { self.block(offset, shape, strides) }
    }

    /// `len` adjacent elements from `offset`. Bounds and the element size are checked.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the elements while the slice lives.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "tasks share the view and take disjoint parts")]
    pub unsafe fn run<T: Element>(&self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: the caller vouches for exclusivity.
        unsafe { self.block(offset, [1, len], [0, 1]) }.into_row(0)
    }
}

/// The slice and the layout of a view.
#[inline]
pub fn parts<'a, T>(view: &View<'a, T>) -> (&'a [T], Layout) {
    (view.data, view.layout)
}

/// The slice and the layout of a view.
#[inline]
pub fn parts_mut<T>(view: ViewMut<'_, T>) -> (&mut [T], Layout) {
    (view.data, view.layout)
}

/// The bytes of a slice.
#[inline]
pub fn bytes<T: Element>(values: &[T]) -> &[u8] {
    cast(values)
}

/// The bytes of a slice.
#[inline]
pub fn bytes_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    cast_mut(values)
}

/// The same memory as whole elements of another type. Panics if it is misaligned.
#[inline]
pub fn cast<T: Element, U: Element>(values: &[T]) -> &[U] {
    assert!(values.as_ptr().cast::<U>().is_aligned());
    // SAFETY: alignment is asserted, the length rounds down, and elements accept any bits.
    unsafe {
        std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values) / size_of::<U>())
    }
}

/// The same memory as whole elements of another type. Panics if it is misaligned.
#[inline]
pub fn cast_mut<T: Element, U: Element>(values: &mut [T]) -> &mut [U] {
    assert!(values.as_ptr().cast::<U>().is_aligned());
    // SAFETY: alignment is asserted, the length rounds down, and elements accept any bits.
    unsafe {
        std::slice::from_raw_parts_mut(
            values.as_mut_ptr().cast(),
            size_of_val(values) / size_of::<U>(),
        )
    }
}

/// The same elements as the lane type of their size. Panics if the sizes differ.
#[inline]
pub fn lanes_of<T: Element, L: Lane>(values: &[T]) -> &[L] {
    assert!(size_of::<T>() == size_of::<L>() && align_of::<T>() >= align_of::<L>());
    // SAFETY: size and alignment are asserted, and both kinds of type accept any bits.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
}

/// The same elements as the lane type of their size. Panics if the sizes differ.
#[inline]
pub fn lanes_of_mut<T: Element, L: Lane>(values: &mut [T]) -> &mut [L] {
    assert!(size_of::<T>() == size_of::<L>() && align_of::<T>() >= align_of::<L>());
    // SAFETY: size and alignment are asserted, and both kinds of type accept any bits.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), values.len()) }
}
