//! The right operand of a product.

use std::marker::PhantomData;

use super::PANEL;
use crate::{Format, LINE};

/// A block of B, at most 64 x 64, with contiguous rows.
#[derive(Debug)]
pub struct Panel<'a> {
    rows: Rows,
    shape: [usize; 2],
    /// Room for a copy that is faster to read, until one is made.
    spare: Option<*mut f32>,
    borrow: PhantomData<&'a mut [f32]>,
}

/// Where the rows of B lie.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub(super) start: *const u8,
    /// A float format or `I8`.
    pub(super) format: Format,
    /// The elements between rows.
    pub(super) stride: usize,
    /// Whether they are multiplied as [pairs](Panel::of_pairs). Each row of `I8` is then two, half
    /// the stride apart.
    pub(super) paired: bool,
}

impl Rows {
    /// Whether they are `f32`, and [`PANEL`] apart.
    #[inline]
    pub(super) fn is_resident(&self) -> bool {
        self.format == Format::F32 && self.stride == PANEL && !self.paired
    }
}

impl<'a> Panel<'a> {
    /// Rows that are [`PANEL`] apart. Panics if `values` is too short or `shape` too large.
    #[inline]
    pub fn of_floats(values: &'a [f32], shape: [usize; 2]) -> Self {
        assert!(shape[0] <= PANEL && shape[1] <= PANEL && values.len() >= shape[0] * PANEL);
        let rows = Rows {
            start: values.as_ptr().cast(),
            format: Format::F32,
            stride: PANEL,
            paired: false,
        };
        Self { rows, shape, spare: None, borrow: PhantomData }
    }

    /// Like [`of_floats`](Self::of_floats), but each element here and in A holds the bits of two
    /// `i16`, and each in C those of an `i32`.
    #[inline]
    pub fn of_pairs(values: &'a [f32], shape: [usize; 2]) -> Self {
        let floats = Self::of_floats(values, shape);
        Self { rows: Rows { paired: true, ..floats.rows }, ..floats }
    }

    /// Like [`of_pairs`](Self::of_pairs), but the pairs are made as bytes are read, from two rows each.
    ///
    /// # Safety
    ///
    /// Twice `shape[0]` rows of `shape[1]` bytes, `stride` apart, can be read from `start`
    /// throughout `'a`.
    #[inline]
    pub unsafe fn of_byte_pairs(start: *const u8, shape: [usize; 2], stride: usize) -> Self {
        assert!(shape[0] <= PANEL && shape[1] <= PANEL);
        let rows = Rows { start, format: Format::I8, stride: stride.wrapping_mul(2), paired: true };
        Self { rows, shape, spare: None, borrow: PhantomData }
    }

    /// Rows that are read where they lie. The first tile of a tall product copies them to `spare`.
    ///
    /// # Safety
    ///
    /// `shape[0]` rows of `shape[1]` aligned elements, `stride` elements apart, can be read from
    /// `start` throughout `'a`.
    #[inline]
    pub unsafe fn in_place(
        start: *const u8,
        format: Format,
        shape: [usize; 2],
        stride: usize,
        spare: &'a mut [f32],
    ) -> Self {
        assert!(shape[0] <= PANEL && shape[1] <= PANEL && spare.len() >= PANEL * PANEL);
        assert!(format.is_float() || format == Format::I8);
        let ideal = format == Format::F32 && stride == PANEL && start.addr().is_multiple_of(LINE);
        let spare = (!ideal).then_some(spare.as_mut_ptr());
        Self {
            rows: Rows { start, format, stride, paired: false },
            shape,
            spare,
            borrow: PhantomData,
        }
    }

    /// The depth and the width.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Whether the rows are `f32` and [`PANEL`] apart, and will stay where they are.
    #[inline]
    pub(super) fn is_staged(&self) -> bool {
        self.rows.is_resident() && self.spare.is_none()
    }

    /// The rows from one element on.
    #[inline]
    pub(super) fn from(&self, row: usize, column: usize) -> Rows {
        let Rows { start, format, stride, .. } = self.rows;
        let offset = row.wrapping_mul(stride).wrapping_add(column).wrapping_mul(format.size());
        Rows { start: start.wrapping_add(offset), ..self.rows }
    }

    /// Points the panel at its spare room, which the caller then fills.
    #[inline]
    pub(super) fn move_to_spare(&mut self) -> Option<*mut f32> {
        let spare = self.spare.take()?;
        self.rows = Rows { start: spare.cast(), format: Format::F32, stride: PANEL, paired: false };
        Some(spare)
    }
}
