//! A block of B as the float kernels take it.

use std::marker::PhantomData;

use tilewise_dtypes::internal::Format;
use tilewise_simd::LINE;
use tilewise_strided::{MatMut, MatRef, copy};

use super::kernels::{Staged, Widening};
use crate::{COLUMN_GROUP, PANEL, STAGING};

/// At most 64 x 64 floats or `i8`, with contiguous rows.
#[derive(Debug)]
pub struct Block<'a> {
    start: *const u8,
    format: Format,
    /// The elements between rows.
    stride: usize,
    shape: [usize; 2],
    /// Room for a copy that is faster to read, until one is made.
    spare: Option<*mut f32>,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Block<'a> {
    /// Rows that are [`PANEL`] apart. Panics if `values` is too short or `shape` too large.
    #[inline]
    pub fn staged(values: &'a [f32], shape: [usize; 2]) -> Self {
        assert!(shape[0] <= PANEL && shape[1] <= PANEL && values.len() >= shape[0] * PANEL);
        Self {
            start: values.as_ptr().cast(),
            format: Format::F32,
            stride: PANEL,
            shape,
            spare: None,
            borrow: PhantomData,
        }
    }

    /// Reads `b` where it lies, if its rows are contiguous and need no padding. The first tile of
    /// a tall product then copies them to `staging`.
    #[inline(always)]
    pub fn new(b: MatRef<'a>, staging: &'a mut [f32]) -> Self {
        let shape = b.shape();
        let [stride, column_stride] = b.strides();
        if column_stride != 1 || !shape[1].is_multiple_of(COLUMN_GROUP) {
            return Self::copied(b, staging);
        }
        let start = b.as_ptr();
        let format = b.format();
        assert!(shape[0] <= PANEL && shape[1] <= PANEL && staging.len() >= STAGING);
        assert!(format.is_float() || format == Format::I8);
        let ideal = format == Format::F32 && stride == PANEL && start.addr().is_multiple_of(LINE);
        let spare = (!ideal).then_some(staging.as_mut_ptr());
        Self { start, format, stride, shape, spare, borrow: PhantomData }
    }

    /// Widens `b` into `staging`, and pads its width with zeros.
    // If a call returned the block, its callers would keep every block in memory, and stall on copying it.
    #[inline(always)]
    pub fn copied(b: MatRef<'_>, staging: &'a mut [f32]) -> Self {
        let [depth, width] = b.shape();
        copy_padded(b, staging);
        Self::staged(staging, [depth, width.next_multiple_of(COLUMN_GROUP)])
    }

    /// The depth and the width.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline]
    pub(super) fn format(&self) -> Format {
        self.format
    }

    /// The first element, if the rows are `f32` and [`PANEL`] apart.
    #[inline]
    pub(super) fn as_staged(&self) -> Option<Staged> {
        (self.format == Format::F32 && self.stride == PANEL).then_some(Staged(self.start.cast()))
    }

    /// The first element. It can be read only if `T` is the lane type of the format.
    #[inline]
    pub(super) fn as_widening<T>(&self) -> Widening<T> {
        Widening { start: self.start.cast(), stride: self.stride }
    }

    /// The room for a staged copy, if one would be faster to read.
    #[inline]
    pub(super) fn spare(&self) -> Option<*mut f32> {
        self.spare
    }

    /// Reads the staged copy from now on.
    #[inline]
    pub(super) fn move_to_spare(&mut self) {
        if let Some(copy) = self.spare.take() {
            self.start = copy.cast();
            self.format = Format::F32;
            self.stride = PANEL;
        }
    }
}

fn copy_padded(b: MatRef<'_>, staging: &mut [f32]) {
    let [depth, width] = b.shape();
    if !width.is_multiple_of(COLUMN_GROUP) {
        let last_group = width - width % COLUMN_GROUP;
        for row in staging.chunks_exact_mut(PANEL).take(depth) {
            row[last_group..last_group + COLUMN_GROUP].fill(0.0);
        }
    }
    copy(b, MatMut::rows(staging, b.shape(), PANEL));
}
