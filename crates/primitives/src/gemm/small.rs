//! The path for small products, in which packing A and copying C would be a noticeable part of the
//! time.
//!
//! It accumulates in the same blocks as the driver, so the results are bit-identical.

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Format, cast};
use tilewise_strided::{MatMut, MatRef, Placement, Raw, Scratch, copy};
use tilewise_tile::floats::{Floats, multiply_unpacked};
use tilewise_tile::{Blocking, COLUMN_GROUP, Extent, PANEL, Panel, Product, Staging, panel_range};

use super::matrix::PanelOfB;
use super::problem::{Groups, Problem};
use crate::work::{pieces, with_workspace};

const BLOCKING: Blocking = Floats::BLOCKING;
/// If the last panel is not whole column groups, its accumulators go through scratch, which holds
/// this many rows.
const MAX_RAGGED_ROWS: usize = 2 * PANEL;

/// Whether the tile can read A and write C in place, and one thread is enough.
#[inline]
pub(super) fn suits(a: &Raw<'_>, &Problem { ref c, groups, n, k, .. }: &Problem<'_>) -> bool {
    let Groups::Matrices { count, rows: m } = groups else { return false };
    let has_rows = |strides: &[usize]| strides.last() == Some(&1);
    // A few rows are bound by reading B, which the driver prefetches.
    m > BLOCKING.streaming_rows()
        && (a.format, c.format(), a.shape()[a.shape().len() - 2]) == (Format::F32, Format::F32, m)
        && has_rows(a.layout.strides())
        && has_rows(c.layout().strides())
        && (m <= MAX_RAGGED_ROWS || n.is_multiple_of(COLUMN_GROUP))
        && (1..BLOCKING.grain).contains(&(count * m * n).saturating_mul(k))
}

/// The plain product, if it [`suits`].
pub(super) fn run(a: &Raw<'_>, Problem { b, c, groups, n, k, .. }: Problem<'_>) -> Result<()> {
    let Groups::Matrices { count, rows: m } = groups else { unreachable!("experts do not suit") };
    with_workspace(1, |memory, _| {
        let spare_len = MAX_RAGGED_ROWS * PANEL;
        let mut memory =
            Scratch(memory.at_least(size_of::<Staging>() + Scratch::bytes_for::<f32>(spare_len))?);
        let (staging, spare) = (&mut memory.take(1)[0], memory.take(spare_len));
        for matrix in 0..count {
            let Placement { offset: a_start, strides: [a_stride, _], .. } =
                Placement::matrix_of(&a.layout, matrix);
            let Placement { offset: c_start, strides: [c_stride, _], .. } =
                Placement::matrix_of(c.layout(), matrix);
            // SAFETY: this function owns C, and takes its matrices one at a time.
            let c: &mut [f32] = unsafe { c.line(c_start, (m - 1) * c_stride + n) };
            for panel in 0..n.div_ceil(PANEL) {
                let (b, c) = (MatRef::of(&b, matrix, panel), &mut c[panel * PANEL..]);
                let width = panel_range(panel, n).len();
                // The tile writes whole groups of columns.
                let is_ragged = !width.is_multiple_of(COLUMN_GROUP);
                for depth in pieces(0..k, PANEL) {
                    let a = &cast(a.bytes)[a_start + depth.start..];
                    let extent = Extent::whole(m, [depth.len(), width], depth.start > 0);
                    let (c, c_stride) =
                        if is_ragged { (&mut *spare, PANEL) } else { (&mut *c, c_stride) };
                    multiply_unpacked(&extent, a, b.block(depth), c, [a_stride, c_stride], staging);
                }
                if is_ragged {
                    copy(
                        MatRef::rows(spare, [m, width], PANEL),
                        MatMut::rows(c, [m, width], c_stride),
                    );
                }
            }
        }
        Ok(())
    })
}
