//! Products so small that packing A and copying out C would show.
//!
//! The sums are cut and added as in the driver, so the bits are the same.

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Block, BlockMut, STAGING, cast, copy, panel_range, stage_copy};
use tilewise_simd::Format;
use tilewise_simd::tile::{COLUMN_GROUP, Extent, PANEL, multiply_strided};

use super::blocking::GRAIN;
use super::driver::STREAMING_ROWS;
use super::product::{Product, place};
use crate::work::{pieces, with_scratch};

/// The most rows for which the sums of a ragged last panel go through scratch.
const MAX_RAGGED_ROWS: usize = 2 * PANEL;

/// Whether the tile can read A and write C where they lie, and one thread is enough.
pub(super) fn suits(&Product { ref a, c, batches, m, n, k, .. }: &Product<'_>) -> bool {
    let has_rows = |strides: &[usize]| strides.last() == Some(&1);
    (a.format, c.format()) == (Format::F32, Format::F32)
        && has_rows(a.layout.strides())
        && has_rows(c.layout().strides())
        // A few rows are bound by reading B, which the driver fetches ahead.
        && m > STREAMING_ROWS
 && (m <= MAX_RAGGED_ROWS || n.is_multiple_of(COLUMN_GROUP))
        && (1..GRAIN).contains(&(batches * m * n).saturating_mul(k))
}

/// The plain product, if it [`suits`].
pub(super) fn run(product: &Product<'_>) -> Result<()> {
    let &Product { ref a, b, c, batches, m, n, k } = product;
    with_scratch(1, batches, STAGING + MAX_RAGGED_ROWS * PANEL, &|scratch, batch| {
        let (staging, spare) = scratch.split_at_mut(STAGING);
        let (a_start, _, [a_stride, _]) = place(&a.layout, batch);
        let (c_start, _, [c_stride, _]) = place(c.layout(), batch);
        // SAFETY: one worker runs the batches in turn, so nothing else touches C.
        let c: &mut [f32] = unsafe { c.run(c_start, (m - 1) * c_stride + n) };
        for panel in 0..n.div_ceil(PANEL) {
            let (c, width) = (&mut c[panel * PANEL..], panel_range(panel, n).len());
            // The tile writes whole groups of columns.
            let ragged = !width.is_multiple_of(COLUMN_GROUP);
            for depth in pieces(0..k, PANEL) {
                let extent = Extent {
                    rows: 0..m,
                    depth: 0..depth.len(),
                    columns: 0..width.next_multiple_of(COLUMN_GROUP),
                    accumulate: depth.start > 0,
                };
                let a = (&cast(a.bytes)[a_start + depth.start..], a_stride);
                let b = &mut stage_copy(b.block(batch, depth, panel), staging);
                multiply_strided(
                    &extent,
                    a,
                    b,
                    if ragged { (spare, PANEL) } else { (c, c_stride) },
                );
            }
            if ragged {
                copy(
                    Block::rows(spare, [m, width], PANEL),
                    BlockMut::rows(c, [m, width], c_stride),
                );
            }
        }
    })
}
