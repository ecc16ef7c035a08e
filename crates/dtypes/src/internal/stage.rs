//! Turning a block into an operand of the register tile.

use tilewise_simd::tile::{COLUMN_GROUP, PANEL, Panel, TILE_ROWS};
use tilewise_simd::{Format, LINE};

use super::{Block, BlockMut, bytes, copy};

/// The `f32` elements that [`stage`] needs.
pub const STAGING: usize = PANEL * PANEL;

/// `block`, which is at most 64 x 64, as a panel whose width is padded with zeros.
///
/// A block that is packed already is used where it lies, unless so many `rows` are multiplied by
/// it that widening or aligning it once is cheaper than doing so in each tile.
#[inline]
pub fn stage<'a>(block: Block<'a>, rows: usize, staging: &'a mut [f32]) -> Panel<'a> {
    let Block { start, format, shape: [depth, width], strides, .. } = block;
    let reused = rows > 2 * TILE_ROWS;
    let packed = strides == [width, 1] && width.is_multiple_of(COLUMN_GROUP);
    if packed && (!reused || (format == Format::F32 && start.addr().is_multiple_of(LINE))) {
        // SAFETY: the block checked its elements, and a packed one has no gaps.
        let bytes = unsafe { std::slice::from_raw_parts(start, depth * width * format.size()) };
        return Panel { bytes, format, stride: width };
    }
    stage_copy(block, staging);
    Panel { bytes: bytes(staging), format: Format::F32, stride: PANEL }
}

/// Widens `block` into rows of [`PANEL`], and pads its width with zeros.
pub fn stage_copy(block: Block<'_>, staging: &mut [f32]) {
    let [depth, width] = block.shape;
    if !width.is_multiple_of(COLUMN_GROUP) {
        let last_group = width - width % COLUMN_GROUP;
        for row in staging.chunks_exact_mut(PANEL).take(depth) {
            row[last_group..last_group + COLUMN_GROUP].fill(0.0);
        }
    }
    copy(block, BlockMut::rows(staging, block.shape, PANEL));
}

/// The `index`th stretch of [`PANEL`] in `0..len`.
#[inline]
pub fn panel_range(index: usize, len: usize) -> std::ops::Range<usize> {
    index * PANEL..len.min((index + 1) * PANEL)
}
