//! The register tile under GEMM and both products of attention.
//!
//! Operands are cut into blocks that are [`PANEL`] wide. A 64 x 64 block of B is 16 KiB as `f32`,
//! so it stays in the first-level cache while rows of A and C stream past it. Six rows by four
//! vectors take ten loads for 24 multiply-adds, which keeps two FMA ports busy.
//!
//! Each element of C is one chain of multiply-adds in the order of depth, started from zero and
//! then added to C. The tile's height and width never enter into it, and neither does whether B
//! was widened beforehand. That is what makes a row's bits independent of the other rows.

mod kernel;
mod kinds;
mod lookahead;
mod panel;

use std::ops::Range;

use kernel::{Checked, Residence};
pub use lookahead::{Lookahead, Region};
pub use panel::Panel;

use crate::MAX_LANES;

/// The width of a block.
pub const PANEL: usize = 64;
/// The most rows in one tile.
pub const TILE_ROWS: usize = 6;
/// Widths are multiples of this on every tier.
pub const COLUMN_GROUP: usize = MAX_LANES;

/// The steps of depth in one turn of the inner loop. Unrolling matters when another hardware
/// thread competes for the core's issue slots.
const UNROLL: usize = 4;
/// Above this many rows, keeping a widened copy of B is cheaper than widening it in each tile.
const WORTH_KEEPING: usize = 2 * TILE_ROWS;

/// Up to this many rows of A and C stay in the first-level cache beside B.
const NEAR_ROWS: usize = 4 * TILE_ROWS;

/// The part of a product to compute.
#[derive(Clone, Debug)]
pub struct Extent {
    /// Rows of A and C.
    pub rows: Range<usize>,
    /// Columns of A and rows of B.
    pub depth: Range<usize>,
    /// Columns of B and C, between multiples of [`COLUMN_GROUP`].
    pub columns: Range<usize>,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
}

/// Cuts `rows` into the fewest tiles, of nearly equal height: a short tile runs below peak.
#[inline]
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let [(tall, taller), (height, shorter)] = heights(rows);
    let start = move |tile: usize| tile * height + (tall - height) * tile.min(taller);
    (0..taller + shorter).map(move |tile| start(tile)..start(tile + 1))
}

/// The two heights of [`row_tiles`], and how many tiles have each.
#[inline]
fn heights(rows: usize) -> [(usize, usize); 2] {
    let count = rows.div_ceil(TILE_ROWS);
    let height = if count <= 1 { rows } else { (rows as u32 / count as u32) as usize };
    let taller = rows - height * count;
    [(height + 1, taller), (height, count - taller)]
}

/// `c = a * b`, or `c += a * b`, fetching `ahead` on the way. Rows of A and C are [`PANEL`] apart.
///
/// # Panics
///
/// If an operand is too small for `extent`, or its columns are not whole groups.
#[inline(always)]
pub fn multiply(
    extent: &Extent,
    a: &[f32],
    b: &mut Panel<'_>,
    c: &mut [f32],
    ahead: &mut Lookahead,
) {
    let residence = if extent.rows.len() > NEAR_ROWS { Residence::Far } else { Residence::Near };
    check_and_run(extent, residence, (a, PANEL), b, (c, PANEL), ahead);
}

/// Like [`multiply`], with the row strides of A and C given, for a B [of floats](Panel::of_floats).
#[inline]
pub fn multiply_strided(
    extent: &Extent,
    a: (&[f32], usize),
    b: &mut Panel<'_>,
    c: (&mut [f32], usize),
) {
    assert!(b.is_staged());
    check_and_run(extent, Residence::Unpacked, a, b, c, &mut { Lookahead::NONE });
}

#[inline(always)]
fn check_and_run(
    extent: &Extent,
    residence: Residence,
    (a, a_stride): (&[f32], usize),
    b: &mut Panel<'_>,
    (c, c_stride): (&mut [f32], usize),
    ahead: &mut Lookahead,
) {
    let Extent { rows, depth, columns, accumulate } = extent;
    assert!(rows.start < rows.end && u32::try_from(rows.end).is_ok());
    assert!(depth.start <= depth.end && depth.end <= b.shape()[0]);
    assert!(columns.start <= columns.end && columns.end <= b.shape()[1]);
    assert!((columns.start | columns.end).is_multiple_of(COLUMN_GROUP));
    let last_row = |stride: usize| (rows.end - 1).saturating_mul(stride);
    assert!(
        a[last_row(a_stride)..].len() >= depth.end && c[last_row(c_stride)..].len() >= columns.end
    );

    let mut on = Checked {
        depth: depth.len(),
        width: columns.len(),
        accumulate: *accumulate,
        rows: residence,
        a: a.as_ptr().wrapping_add(rows.start * a_stride + depth.start),
        a_stride,
        b: b.from(depth.start, columns.start),
        c: c.as_mut_ptr().wrapping_add(rows.start * c_stride + columns.start),
        c_stride,
        ahead,
    };
    let mut rows = rows.len();
    if rows > WORTH_KEEPING
        && [on.depth, on.width] == b.shape()
        && let Some(copy) = b.move_to_spare()
    {
        // SAFETY: there is more than a tile of rows, and the assertions cover their extent.
        unsafe { on.run_and_keep(copy) };
        (on.b, rows) = (b.from(0, 0), rows - TILE_ROWS);
    }
    for (height, count) in heights(rows) {
        if count > 0 {
            // SAFETY: the heights add up to the rows that are left, and the assertions cover them.
            unsafe { on.run(height, count) };
        }
    }
}
