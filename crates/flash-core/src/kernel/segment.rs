//! Finding a segment in the caller's tensors.

use tilewise_dtypes::internal::Layout;

/// Where one segment lies in a ragged or a padded tensor.
#[derive(Clone, Copy)]
pub(super) struct SegmentLayout {
    start: usize,
    pub(super) token_stride: usize,
    pub(super) head_stride: usize,
    pub(super) dim_stride: usize,
}

impl SegmentLayout {
    /// `padded` says whether `layout` has an axis of sequences; otherwise the segment starts at `first_token`.
    pub(super) fn new(layout: &Layout, padded: bool, segment: usize, first_token: usize) -> Self {
        let strides = &layout.strides()[usize::from(padded)..];
        let start = layout.strides()[0].wrapping_mul(if padded { segment } else { first_token });
        Self {
            start,
            token_stride: strides[0],
            head_stride: strides[1],
            dim_stride: strides.get(2).copied().unwrap_or(1),
        }
    }

    /// The same for a tensor whose last axis is the head's dimension.
    pub(super) fn of_vectors(layout: &Layout, segment: usize, first_token: usize) -> Self {
        Self::new(layout, layout.shape().len() == 4, segment, first_token)
    }

    #[inline]
    pub(super) fn offset(&self, token: usize, head: usize) -> usize {
        self.start + token * self.token_stride + head * self.head_stride
    }
}
