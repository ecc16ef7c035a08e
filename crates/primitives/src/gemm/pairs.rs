//! Integer operands as pairs of `i16`, which one instruction multiplies and adds exactly.
//!
//! Multiplying bytes directly would be faster, but on x86 without VNNI that saturates.

use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{
    AsPrimitive, Block, BlockMut, STAGING, byte_pairs, cast_mut, copy,
};
use tilewise_simd::tile::{COLUMN_GROUP, PANEL, Panel, TILE_ROWS};
use tilewise_simd::{Format, dispatch};

/// Packs up to 128 columns of A into rows of 64 pairs.
pub(super) fn pack_a(block: Block<'_>, packed: &mut [f32]) {
    let (packed, depth): (&mut [i16], _) = (cast_mut(packed), block.shape()[1]);
    copy(block, BlockMut::rows(packed, block.shape(), 2 * PANEL));
    if depth % 2 == 1 {
        packed.chunks_exact_mut(2 * PANEL).for_each(|row| row[depth] = 0);
    }
}

/// Up to 128 rows of B, two by two, for `height` rows of A. `staging` is twice [`STAGING`].
pub(super) fn stage_b<'a>(block: Block<'a>, height: usize, staging: &'a mut [f32]) -> Panel<'a> {
    // A single tile would read a copy only once.
    if height <= TILE_ROWS
        && let Some(panel) = byte_pairs(block)
    {
        return panel;
    }
    let (pairs, spare) = staging.split_at_mut(STAGING);
    if block.format() == Format::I8 {
        interleave::<i8>(block, cast_mut(pairs), cast_mut(spare));
    } else {
        interleave::<i16>(block, cast_mut(pairs), cast_mut(spare));
    }
    let [depth, width] = block.shape();
    Panel::of_pairs(pairs, [depth.div_ceil(2), width.next_multiple_of(COLUMN_GROUP)])
}

fn interleave<T: Element + AsPrimitive<i32>>(block: Block<'_>, pairs: &mut [i32], spare: &mut [T]) {
    let [depth, width] = block.shape();
    let block = if width == PANEL && block.as_row::<T>(0).is_some() {
        block
    } else {
        copy(block, BlockMut::rows(spare, [depth, width], PANEL));
        Block::rows(spare, [depth, PANEL], PANEL)
    };
    let row = |index: usize| -> &[T; PANEL] {
        block
            .as_row(index)
            .and_then(|row| row.first_chunk())
            .expect("rows are whole and contiguous")
    };
    dispatch!(|_s| {
        for (index, pairs) in
            pairs.as_chunks_mut::<PANEL>().0[..depth.div_ceil(2)].iter_mut().enumerate()
        {
            // An odd last row is paired with itself: A has a zero there.
            let (even, odd) = (*row(2 * index), *row((2 * index + 1).min(depth - 1)));
            for column in 0..PANEL {
                pairs[column] = (even[column].as_() & 0xFFFF) | (odd[column].as_() << 16);
            }
        }
    });
}
