//! Turning a block into an operand of the register tile.

use tilewise_simd::Format;
use tilewise_simd::tile::{COLUMN_GROUP, PANEL, Panel};

use super::{Block, BlockMut, copy};

/// The `f32` elements that [`stage`] needs.
pub const STAGING: usize = PANEL * PANEL;

/// `block`, which is at most 64 x 64, as a panel. It is read where it lies if its rows are
/// contiguous and need no padding.
#[inline]
pub fn stage<'a>(block: Block<'a>, staging: &'a mut [f32]) -> Panel<'a> {
    let Block { start, format, shape, strides, .. } = block;
    if strides[1] != 1 || !shape[1].is_multiple_of(COLUMN_GROUP) {
        return stage_copy(block, staging);
    }
    // SAFETY: the block checked its elements, and its rows were just found contiguous.
    unsafe { Panel::in_place(start, format, shape, strides[0], staging) }
}

/// `block`, which is at most 128 x 64, as a panel of pairs, if it holds `i8` that can be read in place.
#[inline]
pub fn byte_pairs(block: Block<'_>) -> Option<Panel<'_>> {
    let Block { start, format, shape: [depth, width], strides, .. } = block;
    let whole = depth.is_multiple_of(2) && width.is_multiple_of(COLUMN_GROUP);
    // SAFETY: the block checked its elements, and its rows are contiguous and come in twos.
    (format == Format::I8 && strides[1] == 1 && whole)
        .then(|| unsafe { Panel::of_byte_pairs(start, [depth / 2, width], strides[0]) })
}

/// Widens `block` into rows of [`PANEL`], and pads its width with zeros.
pub fn stage_copy<'a>(block: Block<'_>, staging: &'a mut [f32]) -> Panel<'a> {
    let [depth, width] = block.shape;
    if !width.is_multiple_of(COLUMN_GROUP) {
        let last_group = width - width % COLUMN_GROUP;
        for row in staging.chunks_exact_mut(PANEL).take(depth) {
            row[last_group..last_group + COLUMN_GROUP].fill(0.0);
        }
    }
    copy(block, BlockMut::rows(staging, block.shape, PANEL));
    Panel::of_floats(staging, [depth, width.next_multiple_of(COLUMN_GROUP)])
}

/// The `index`th stretch of [`PANEL`] in `0..len`.
#[inline]
pub fn panel_range(index: usize, len: usize) -> std::ops::Range<usize> {
    index * PANEL..len.min((index + 1) * PANEL)
}
