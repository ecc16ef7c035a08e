//! Strided matrices of any element type. Construction checks the bounds, and panics.

use std::marker::PhantomData;
use std::ops::Range;

use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{Format, Layout, bytes, bytes_mut};

/// Where a matrix lies in a slice, counted in elements.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The first element.
    pub offset: usize,
    /// Rows and columns.
    pub shape: [usize; 2],
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl Placement {
    /// `len` adjacent elements, as one row.
    #[inline]
    pub fn line(offset: usize, len: usize) -> Self {
        Self { offset, shape: [1, len], strides: [0, 1] }
    }

    /// One row along the last axis of a tensor.
    #[inline]
    pub fn row_of(layout: &Layout, row: usize) -> Self {
        let last = layout.shape().len() - 1;
        Self {
            offset: layout.offset_of(last, row),
            shape: [1, layout.shape()[last]],
            strides: [0, layout.strides()[last]],
        }
    }

    /// One matrix along the last two axes of a tensor.
    #[inline]
    pub fn matrix_of(layout: &Layout, matrix: usize) -> Self {
        let leading = layout.shape().len() - 2;
        Self {
            offset: layout.offset_of(leading, matrix),
            shape: [layout.shape()[leading], layout.shape()[leading + 1]],
            strides: [layout.strides()[leading], layout.strides()[leading + 1]],
        }
    }

    /// A rectangle of this matrix.
    #[inline]
    #[must_use]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let offset = self.offset + rows.start * self.strides[0] + columns.start * self.strides[1];
        Self { offset, shape: [rows.len(), columns.len()], ..self }
    }
}

/// A matrix to read. Every element is in bounds and aligned.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a> {
    start: *const u8,
    format: Format,
    shape: [usize; 2],
    strides: [usize; 2],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: this is a shared borrow of plain bytes.
unsafe impl Send for MatRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for MatRef<'_> {}

/// A matrix to write. It has its elements to itself, but not the gaps between them.
#[derive(Debug)]
pub struct MatMut<'a>(MatRef<'a>);

impl<'a> MatRef<'a> {
    /// A matrix within `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8], format: Format, placement: Placement) -> Self {
        Self::checked(bytes.as_ptr(), bytes.len(), format, placement)
    }

    /// Rows of a slice that are `stride` apart.
    #[inline]
    pub fn rows<T: Element>(values: &'a [T], shape: [usize; 2], stride: usize) -> Self {
        Self::new(bytes(values), T::FORMAT, Placement { offset: 0, shape, strides: [stride, 1] })
    }

    /// A slice as one row.
    #[inline]
    pub fn row<T: Element>(values: &'a [T]) -> Self {
        Self::rows(values, [1, values.len()], 0)
    }

    /// An `f32` zero, repeated to any shape.
    #[inline]
    pub fn zeros(shape: [usize; 2]) -> Self {
        Self::new(bytes(&[0.0_f32]), Format::F32, Placement { offset: 0, shape, strides: [0; 2] })
    }

    #[inline(always)]
    fn checked(start: *const u8, len: usize, format: Format, placement: Placement) -> Self {
        let Placement { offset, shape, strides } = placement;
        if shape[0] > 0 && shape[1] > 0 {
            let reach = |axis: usize| (shape[axis] - 1).saturating_mul(strides[axis]);
            let last = offset.saturating_add(reach(0)).saturating_add(reach(1));
            assert!(last.saturating_add(1).saturating_mul(format.size()) <= len);
            assert!(start.addr() & (format.size() - 1) == 0);
        }
        let start = start.wrapping_add(offset.wrapping_mul(format.size()));
        Self { start, format, shape, strides, borrow: PhantomData }
    }

    /// The element type.
    #[inline]
    pub fn format(&self) -> Format {
        self.format
    }

    /// Rows and columns.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// A rectangle of this matrix.
    #[inline]
    #[must_use]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let offset = rows
            .start
            .wrapping_mul(self.strides[0])
            .wrapping_add(columns.start.wrapping_mul(self.strides[1]));
        let start = self.start.wrapping_add(offset.wrapping_mul(self.format.size()));
        Self { start, shape: [rows.len(), columns.len()], ..self }
    }

    /// Cuts the first row into as many whole rows of `width` as it holds.
    #[inline]
    #[must_use]
    pub fn wrapped(self, width: usize) -> Self {
        assert!(self.shape[0] > 0);
        let strides = [self.strides[1].wrapping_mul(width), self.strides[1]];
        Self { shape: [self.shape[1] / width, width], strides, ..self }
    }

    /// Swaps rows and columns.
    #[inline]
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// One row as a slice, if it is contiguous and of type `T`.
    #[inline]
    pub fn as_row<T: Element>(&self, row: usize) -> Option<&'a [T]> {
        assert!(row < self.shape[0]);
        if self.shape[1] == 0 {
            return Some(&[]);
        }
        (self.format == T::FORMAT && (self.strides[1] == 1 || self.shape[1] == 1)).then(|| {
            // SAFETY: `checked` covered every row, and this one has no gaps.
            unsafe {
                std::slice::from_raw_parts(
                    self.start.cast::<T>().add(row * self.strides[0]),
                    self.shape[1],
                )
            }
        })
    }

    /// All the elements as one slice of bytes, if the rows are contiguous and lie end to end.
    #[inline]
    pub fn as_contiguous(&self) -> Option<&'a [u8]> {
        (self.strides == [self.shape[1], 1] && !self.shape.contains(&0)).then(|| {
            let len = self.shape[0] * self.shape[1] * self.format.size();
            // SAFETY: `checked` covered every element, and with these strides there are no gaps.
            unsafe { std::slice::from_raw_parts(self.start, len) }
        })
    }

    /// From one row to the next, and from one column to the next, in elements.
    #[inline]
    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// The first element.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }
}

impl<'a> MatMut<'a> {
    /// A matrix within `bytes`.
    #[inline]
    pub fn new(bytes: &'a mut [u8], format: Format, placement: Placement) -> Self {
        Self(MatRef::checked(bytes.as_mut_ptr(), bytes.len(), format, placement))
    }

    /// # Safety
    ///
    /// The `len` bytes from `start` are valid for `'a`, and nothing else touches the matrix's elements.
    #[inline]
    pub(crate) unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        format: Format,
        placement: Placement,
    ) -> Self {
        Self(MatRef::checked(start, len, format, placement))
    }

    /// Rows of a slice that are `stride` apart.
    #[inline]
    pub fn rows<T: Element>(values: &'a mut [T], shape: [usize; 2], stride: usize) -> Self {
        Self::new(
            bytes_mut(values),
            T::FORMAT,
            Placement { offset: 0, shape, strides: [stride, 1] },
        )
    }

    /// A slice as one row.
    #[inline]
    pub fn row<T: Element>(values: &'a mut [T]) -> Self {
        Self::rows(values, [1, values.len()], 0)
    }

    /// Lends the matrix for reading.
    #[inline]
    pub fn as_ref(&self) -> MatRef<'_> {
        self.0
    }

    /// The same matrix, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> MatMut<'_> {
        MatMut(self.0)
    }

    /// The first element.
    #[inline]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// Lends a rectangle of this matrix.
    #[inline]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatMut<'_> {
        MatMut(self.0.part(rows, columns))
    }

    /// Swaps rows and columns.
    #[inline]
    #[must_use]
    pub fn transposed(self) -> Self {
        Self(self.0.transposed())
    }

    /// One row as a slice, if it is contiguous and of type `T`.
    #[inline]
    pub fn as_row<T: Element>(&mut self, row: usize) -> Option<&mut [T]> {
        self.0.as_row::<T>(row)?;
        Some(MatMut(self.0).into_row(row))
    }

    /// One row, which must be contiguous and have elements of `T`'s size.
    #[inline]
    pub(crate) fn into_row<T: Element>(self, row: usize) -> &'a mut [T] {
        let MatRef { start, format, shape, strides, .. } = self.0;
        assert!(
            row < shape[0] && format.size() == size_of::<T>() && (strides[1] == 1 || shape[1] <= 1)
        );
        if shape[1] == 0 {
            return &mut [];
        }
        // SAFETY: `checked` covered every row, this one has no gaps, and the borrow is exclusive.
        unsafe {
            std::slice::from_raw_parts_mut(
                start.cast_mut().cast::<T>().add(row * strides[0]),
                shape[1],
            )
        }
    }
}
