//! Products so small that packing A and copying out C would show.
//!
//! The sums are cut and added as in the driver, so the bits are the same.

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Format, cast};
use tilewise_strided::{MatMut, MatRef, Placement, copy};
use tilewise_tile::floats::{Block, multiply_strided};
use tilewise_tile::{COLUMN_GROUP, Extent, PANEL, STAGING, panel_range};

use super::blocking::{GRAIN, STREAMING_ROWS};
use super::product::Product;
use crate::work::{pieces, with_scratch};

/// The most rows for which the sums of a ragged last panel go through scratch.
const MAX_RAGGED_ROWS: usize = 2 * PANEL;

/// Whether the tile can read A and write C where they lie, and one thread is enough.
pub(super) fn suits(&Product { ref a, ref c, batches, m, n, k, .. }: &Product<'_>) -> bool {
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
pub(super) fn run(product: Product<'_>) -> Result<()> {
    let Product { ref a, ref b, ref c, batches, m, n, k } = product;
    with_scratch(1, batches, STAGING + MAX_RAGGED_ROWS * PANEL, &|scratch, batch| {
        let (staging, spare) = scratch.split_at_mut(STAGING);
        let Placement { offset: a_start, strides: [a_stride, _], .. } =
            Placement::matrix_of(&a.layout, batch);
        let Placement { offset: c_start, strides: [c_stride, _], .. } =
            Placement::matrix_of(c.layout(), batch);
        // SAFETY: this function owns C, and one worker takes the batches in order.
        let c: &mut [f32] = unsafe { c.line(c_start, (m - 1) * c_stride + n) };
        for panel in 0..n.div_ceil(PANEL) {
            let b = b.panel(batch, panel);
            let c = &mut c[panel * PANEL..];
            let width = panel_range(panel, n).len();
            // The tile writes whole groups of columns.
            let ragged = !width.is_multiple_of(COLUMN_GROUP);
            for depth in pieces(0..k, PANEL) {
                let a = &cast(a.bytes)[a_start + depth.start..];
                let block = Block::copied(b.part(depth.clone(), 0..b.shape()[1]), staging);
                let extent = Extent::whole(m, [depth.len(), width], depth.start > 0);
                if ragged {
                    multiply_strided(&extent, a, &block, spare, [a_stride, PANEL]);
                } else {
                    multiply_strided(&extent, a, &block, c, [a_stride, c_stride]);
                }
            }
            if ragged {
                copy(MatRef::rows(spare, [m, width], PANEL), MatMut::rows(c, [m, width], c_stride));
            }
        }
    })
}
