//! A block of B as the float kernels take it.

use std::marker::PhantomData;

use tilewise_dtypes::internal::Format;
use tilewise_simd::LINE;
use tilewise_strided::{MatMut, MatRef, copy};

use super::kernels::{Staged, Widening};
use crate::{COLUMN_GROUP, PANEL};

type StagingBlock = [[f32; PANEL]; PANEL];

/// At most 64 x 64 floats or `i8`, with contiguous rows of whole column groups.
pub(crate) struct FloatBlock<'a> {
    start: *const u8,
    format: Format,
    /// The elements between rows.
    stride: usize,
    shape: [usize; 2],
    /// Where a staged copy would go, if one would be faster to read and has not been made yet.
    spare: Option<*mut f32>,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> FloatBlock<'a> {
    /// The top left corner of `values`.
    #[inline]
    pub(crate) fn staged(values: &'a StagingBlock, shape: [usize; 2]) -> Self {
        assert!(shape[0] <= PANEL && shape[1] <= PANEL);
        let start = values.as_ptr().cast();
        Self { start, format: Format::F32, stride: PANEL, shape, spare: None, borrow: PhantomData }
    }

    /// Reads `b` in place if its rows are contiguous and whole column groups, and otherwise copies
    /// it to `staging`. Aligned `f32` rows that are one panel apart never need a copy. Any other
    /// `b` is copied now if `copies_now` is set, and otherwise by the first tile of a tall product.
    #[inline(always)]
    pub(super) fn new(b: MatRef<'a>, staging: &'a mut StagingBlock, copies_now: bool) -> Self {
        let (start, format, shape, [stride, column_stride]) =
            (b.as_ptr(), b.format(), b.shape(), b.strides());
        let is_ideal =
            format == Format::F32 && stride == PANEL && start.addr().is_multiple_of(LINE);
        if column_stride != 1 || !shape[1].is_multiple_of(COLUMN_GROUP) || (copies_now && !is_ideal)
        {
            return Self::copied(b, staging);
        }
        assert!(
            shape[0] <= PANEL && shape[1] <= PANEL && (format.is_float() || format == Format::I8)
        );
        let spare = (!is_ideal).then_some(staging.as_mut_ptr().cast());
        Self { start, format, stride, shape, spare, borrow: PhantomData }
    }

    /// Widens `b` into `staging`, and pads its width with zeros.
    // Inlined, because a block that is returned through memory causes a store-forwarding stall.
    #[inline(always)]
    pub(super) fn copied(b: MatRef<'_>, staging: &'a mut StagingBlock) -> Self {
        let [depth, width] = b.shape();
        copy_padded(b, staging);
        Self::staged(staging, [depth, width.next_multiple_of(COLUMN_GROUP)])
    }

    /// The depth and the width.
    #[inline]
    pub(super) fn shape(&self) -> [usize; 2] {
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

    /// The memory for a staged copy, if one would be faster to read.
    #[inline]
    pub(super) fn spare(&self) -> Option<*mut f32> {
        self.spare
    }

    /// Reads the staged copy from now on.
    #[inline]
    pub(super) fn move_to_spare(&mut self) {
        if let Some(copy) = self.spare.take() {
            (self.start, self.format, self.stride) = (copy.cast(), Format::F32, PANEL);
        }
    }
}

fn copy_padded(b: MatRef<'_>, staging: &mut StagingBlock) {
    let [depth, width] = b.shape();
    if !width.is_multiple_of(COLUMN_GROUP) {
        for row in &mut staging[..depth] {
            row.as_chunks_mut().0[width / COLUMN_GROUP] = [0.0; COLUMN_GROUP];
        }
    }
    copy(b, MatMut::rows(staging.as_flattened_mut(), b.shape(), PANEL));
}
