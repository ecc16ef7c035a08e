//! Strided matrices of any element type. Construction checks the bounds, and panics.

use std::marker::PhantomData;
use std::ops::Range;

use tilewise_simd::Format;
use tilewise_simd::tile::Region;

use super::{bytes, bytes_mut};
use crate::Element;

/// A matrix to read. Every element is in bounds and aligned.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    pub(super) start: *const u8,
    pub(super) format: Format,
    pub(super) shape: [usize; 2],
    pub(super) strides: [usize; 2],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: this is a shared borrow of plain bytes.
unsafe impl Send for Block<'_> {}
// SAFETY: as above.
unsafe impl Sync for Block<'_> {}

/// A matrix to write. It has its elements to itself, but not the gaps between them.
#[derive(Debug)]
pub struct BlockMut<'a>(pub(super) Block<'a>);

impl<'a> Block<'a> {
    /// The matrix whose first element is element `offset` of `bytes`.
    #[inline]
    pub fn new(
        bytes: &'a [u8],
        format: Format,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        Self::checked(bytes.as_ptr(), bytes.len(), format, offset, shape, strides)
    }

    /// Rows of a slice that are `stride` apart.
    #[inline]
    pub fn rows<T: Element>(values: &'a [T], shape: [usize; 2], stride: usize) -> Self {
        Self::new(bytes(values), T::FORMAT, 0, shape, [stride, 1])
    }

    /// A slice as one row.
    #[inline]
    pub fn row<T: Element>(values: &'a [T]) -> Self {
        Self::rows(values, [1, values.len()], 0)
    }

    #[inline(always)]
    fn checked(
        start: *const u8,
        len: usize,
        format: Format,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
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

    /// The memory to fetch for this matrix, if its rows or its columns are contiguous.
    #[inline]
    pub fn region(&self) -> Region {
        let Self { start, format, shape, strides, .. } =
            if self.strides[1] == 1 { *self } else { self.transposed() };
        if strides[1] != 1 {
            return Region::EMPTY;
        }
        let stride = strides[0].wrapping_mul(format.size());
        Region::new(start, shape[0], shape[1] * format.size(), stride)
    }
}

impl<'a> BlockMut<'a> {
    /// The matrix whose first element is element `offset` of `bytes`.
    #[inline]
    pub fn new(
        bytes: &'a mut [u8],
        format: Format,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        Self(Block::checked(bytes.as_mut_ptr(), bytes.len(), format, offset, shape, strides))
    }

    /// # Safety
    ///
    /// The `len` bytes from `start` are valid for `'a`, and nothing else touches the matrix's elements.
    #[inline]
    pub(super) unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        format: Format,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        Self(Block::checked(start, len, format, offset, shape, strides))
    }

    /// Rows of a slice that are `stride` apart.
    #[inline]
    pub fn rows<T: Element>(values: &'a mut [T], shape: [usize; 2], stride: usize) -> Self {
        Self::new(bytes_mut(values), T::FORMAT, 0, shape, [stride, 1])
    }

    /// A slice as one row.
    #[inline]
    pub fn row<T: Element>(values: &'a mut [T]) -> Self {
        Self::rows(values, [1, values.len()], 0)
    }

    /// Lends the matrix for reading.
    #[inline]
    pub fn as_block(&self) -> Block<'_> {
        self.0
    }

    /// Lends a rectangle of this matrix.
    #[inline]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> BlockMut<'_> {
        BlockMut(self.0.part(rows, columns))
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
        Some(BlockMut(self.0).into_row(row))
    }

    /// One row, which must be contiguous and have elements of `T`'s size.
    #[inline]
    pub(super) fn into_row<T: Element>(self, row: usize) -> &'a mut [T] {
        let Block { start, format, shape, strides, .. } = self.0;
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
