//! Views without their element type, so that a public generic function is a shim over one that
//! is compiled once.

use std::marker::PhantomData;

use tilewise_dtypes::internal::{Format, Layout, untyped, untyped_mut};
use tilewise_dtypes::{AnyElement, Element, View, ViewMut};

use crate::{MatMut, MatRef, Placement};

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
    pub fn new<T: AnyElement>(view: View<'a, T>) -> Self {
        let (bytes, format, layout) = untyped(view);
        Self { bytes, format, layout }
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// A matrix within the view.
    #[inline]
    pub fn matrix(&self, placement: Placement) -> MatRef<'a> {
        MatRef::new(self.bytes, self.format, placement)
    }
}

/// A [`ViewMut`] of any element type, which tasks share in order to write disjoint parts.
///
/// A safe function that writes takes it by value or by `&mut`, which proves that nobody else does.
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
    pub fn new<T: AnyElement>(view: ViewMut<'a, T>) -> Self {
        let (bytes, format, layout) = untyped_mut(view);
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), format, layout, borrow: PhantomData }
    }

    /// Shares a slice.
    #[inline]
    pub fn slice<T: Element>(values: &'a mut [T]) -> Self {
        Self::new(values.into())
    }

    /// `len` bytes of `T`, with no shape. Only [`matrix`](Self::matrix) and [`line`](Self::line) reach them.
    ///
    /// # Safety
    ///
    /// They are aligned, may be read and written for `'a`, and no reference to them exists meanwhile.
    #[inline]
    pub(crate) unsafe fn from_raw<T: Element>(start: *mut u8, len: usize) -> Self {
        Self { start, len, ..Self::slice::<T>(&mut []) }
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

    /// Replaces the shape and strides. Each access still checks its bounds.
    ///
    /// # Safety
    ///
    /// `layout` reaches no element twice, since tasks tell their parts apart by their indices.
    #[inline]
    pub unsafe fn set_layout(&mut self, layout: Layout) {
        self.layout = layout;
    }

    /// A matrix within the view. Bounds are checked.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the matrix's elements while it lives.
    #[inline]
    pub unsafe fn matrix(&self, placement: Placement) -> MatMut<'_> {
        // SAFETY: `new` took the range from a slice, and nothing else touches these elements, by
        // this method's safety condition.
        unsafe { MatMut::from_raw(self.start, self.len, self.format, placement) }
    }

    /// Like [`matrix`](Self::matrix), when the view is not shared.
    #[inline]
    pub fn own_matrix(&mut self, placement: Placement) -> MatMut<'_> {
        // SAFETY: the matrix borrows `self` exclusively.
        unsafe { self.matrix(placement) }
    }

    /// `len` adjacent elements from `offset`. Bounds and the element size are checked.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the elements while the slice lives.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "tasks share the view and take disjoint parts")]
    pub unsafe fn line<T: Element>(&self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: nothing else touches these elements, by this method's safety condition.
        unsafe { self.matrix(Placement::line(offset, len)) }.into_row(0)
    }
}
