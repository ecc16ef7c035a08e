//! Products with `f32` sums. B may be narrower, and is widened on the way.

mod block;
mod kernels;
mod stretches;

pub use block::Block;
use kernels::{Keeping, Widening};
pub use stretches::{Along, Stretches};
use tilewise_simd::{Lane, dispatch};
use tilewise_strided::{MatMut, MatRef, copy, with_float};

use crate::fetch::policy::{Cached, Small, Streamed, Tall};
use crate::kernel::Position;
use crate::loops::{Tiles, row};
use crate::shape::Stack;
use crate::{Arithmetic, COLUMN_GROUP, Extent, Lookahead, PANEL, TILE_ROWS};

/// Above this many rows, keeping a widened copy of B is cheaper than widening it in each tile.
pub(crate) const WORTH_KEEPING: usize = 2 * TILE_ROWS;
/// Up to this many rows of A and C stay in the first-level cache beside B.
pub(crate) const NEAR_ROWS: usize = 4 * TILE_ROWS;

/// Evaluates `body` with `T` naming the lane type of a format that tiles widen.
macro_rules! with_widened {
    ($format:expr, |$T:ident| $body:expr) => {
        if $format == tilewise_dtypes::internal::Format::I8 {
            type $T = i8;
            $body
        } else {
            tilewise_strided::with_float!($format, |$T| $body)
        }
    };
}
pub(crate) use with_widened;

/// `c = a * b`, or `c += a * b`, fetching `ahead` on the way. Rows of A and C are [`PANEL`] apart.
///
/// # Panics
///
/// If an operand is too small for `extent`, or its columns start within a group.
#[inline(always)]
pub fn multiply(
    extent: &Extent,
    a: &[f32],
    b: &mut Block<'_>,
    c: &mut [f32],
    ahead: &mut Lookahead,
) {
    let mut tiles = Tiles::new(extent, a, b.shape(), c, [PANEL; 2], ahead);
    let mut rows = extent.rows.len();
    if rows > WORTH_KEEPING
        && [extent.depth.len(), extent.columns.len().next_multiple_of(COLUMN_GROUP)] == b.shape()
        && let Some(copy) = b.spare()
    {
        // SAFETY: there is more than a tile of rows, and the extent is all of `b`.
        unsafe { run_and_keep(&mut tiles, b, copy) };
        b.move_to_spare();
        rows -= TILE_ROWS;
    }
    for stack in Stack::covering(rows) {
        if stack.tiles > 0 {
            // SAFETY: the stacks add up to the rows that are left.
            unsafe { run(&mut tiles, extent, b, stack) };
        }
    }
}

/// Like [`multiply`], with the row strides of A and C given. Panics unless `b` is staged.
pub fn multiply_strided(
    extent: &Extent,
    a: &[f32],
    b: &Block<'_>,
    c: &mut [f32],
    strides: [usize; 2],
) {
    let ahead = &mut Lookahead::none();
    let mut tiles = Tiles::new(extent, a, b.shape(), c, strides, ahead);
    let b = b.as_staged().expect("b is staged").moved(extent.depth.start, extent.columns.start);
    for stack in Stack::covering(extent.rows.len()) {
        if stack.tiles > 0 {
            // SAFETY: the stacks add up to the rows, `b` is at the corner, and `Small` takes strides.
            unsafe { dispatch!(|s| tiles.stack::<_, _, Small>(s, b, stack)) };
        }
    }
}

/// Picks the kernel and the prefetch policy for a stack of tiles.
///
/// # Safety
///
/// `tiles` was made from `extent` and `b` with strides of [`PANEL`], and has the stack's rows left.
unsafe fn run(tiles: &mut Tiles<'_, f32, f32>, extent: &Extent, b: &Block<'_>, stack: Stack) {
    let row = extent.depth.start;
    let column = extent.columns.start;
    if let Some(b) = b.as_staged().map(|b| b.moved(row, column)) {
        let is_tall = extent.rows.len() > NEAR_ROWS && tiles.ahead.fits::<Tall>();
        // SAFETY: the caller vouches for the rows, and `b` is at the corner.
        unsafe {
            if is_tall && stack.height == 6 {
                return dispatch!(|s| tiles.stack_of::<_, _, Tall, 6>(s, b, stack.tiles));
            } else if is_tall && stack.height == 5 {
                return dispatch!(|s| tiles.stack_of::<_, _, Tall, 5>(s, b, stack.tiles));
            } else if tiles.ahead.fits::<Cached>() {
                return dispatch!(|s| tiles.stack::<_, _, Cached>(s, b, stack));
            }
        }
    }
    with_widened!(b.format(), |T| {
        let b = b.as_widening::<T>().moved(row, column);
        // SAFETY: the caller vouches for the rows, and `b` is at the corner and of the format's type.
        unsafe { run_streamed(tiles, b, stack) }
    })
}

/// # Safety
///
/// As [`Tiles::stack`], with strides of [`PANEL`].
#[inline(always)]
unsafe fn run_streamed<T: Lane>(tiles: &mut Tiles<'_, f32, f32>, b: Widening<T>, stack: Stack) {
    // SAFETY: the caller vouches for all of it.
    unsafe { dispatch!(|s| tiles.stack::<_, _, Streamed>(s, b, stack)) }
}

/// Computes the next full tile, and stages `b` in `copy`.
///
/// # Safety
///
/// As [`run`], and the extent is all of `b`, whose spare room is `copy`.
unsafe fn run_and_keep(tiles: &mut Tiles<'_, f32, f32>, b: &Block<'_>, copy: *mut f32) {
    with_widened!(b.format(), |T| {
        let b = Keeping { source: b.as_widening::<T>(), copy };
        // SAFETY: the caller vouches for the rows and the room, and `T` is the format's type.
        unsafe { dispatch!(|s| tiles.stack_of::<_, _, Cached, TILE_ROWS>(s, b, 1)) }
    });
}

/// Floats times floats or `i8`.
#[derive(Debug)]
pub struct Floats;

impl Arithmetic for Floats {
    type A = f32;
    type Sum = f32;
    const DEPTH: usize = PANEL;

    #[inline]
    fn pack(a: MatRef<'_>, packed: &mut [f32]) {
        copy(a, MatMut::rows(packed, a.shape(), PANEL));
    }

    #[inline(always)]
    fn multiply(
        a: &[f32],
        b: MatRef<'_>,
        sums: &mut [f32],
        accumulate: bool,
        staging: &mut [f32],
        ahead: &mut Lookahead,
    ) {
        let b = &mut Block::new(b, staging);
        multiply(&Extent::whole(sums.len() / PANEL, b.shape(), accumulate), a, b, sums, ahead);
    }

    fn multiply_row(a: &[f32], b: MatRef<'_>, sums: &mut [f32], staging: &mut [f32]) -> bool {
        // Widening bytes takes as long as reading them.
        if !b.format().is_float() || !row::suits(&b) {
            return false;
        }
        let a = &a[..b.shape()[0]];
        let room = staging.as_chunks_mut().0;
        with_float!(b.format(), |T| {
            let start = b.as_ptr().cast::<T>();
            // SAFETY: `suits` found a whole panel, `a` is cut to its depth, and `T` is its type.
            unsafe {
                dispatch!(|s| row::multiply(s, a, Widening { start, stride: PANEL }, sums, room))
            }
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{STAGING, panel_range};

    /// Only some CPUs choose streams, so this calls them by name.
    #[test]
    fn a_row_in_streams_has_the_bits_of_the_tile() {
        let wave = |len: usize| Vec::from_iter((0..len).map(|i| (i as f32).sin()));
        for depth in [4, 64, 260, 576, 712] {
            let a = wave(depth);
            let b = wave(depth * PANEL);
            let mut want = [f32::NAN; PANEL];
            for block in 0..depth.div_ceil(PANEL) {
                let rows = panel_range(block, depth);
                let b = MatRef::rows(&b[rows.start * PANEL..], [rows.len(), PANEL], PANEL);
                let staging = &mut vec![f32::NAN; STAGING];
                Floats::multiply(
                    &a[rows],
                    b,
                    &mut want,
                    block > 0,
                    staging,
                    &mut Lookahead::none(),
                );
            }
            for chains in [1, 5, 12] {
                let mut got = [f32::NAN; PANEL];
                let room = &mut vec![[f32::NAN; PANEL]; chains];
                let b = Widening { start: b.as_ptr(), stride: PANEL };
                // SAFETY: `b` has a row of `PANEL` for each element of `a`.
                unsafe { dispatch!(|s| row::multiply(s, &a, b, &mut got, room)) };
                assert_eq!(got.map(f32::to_bits), want.map(f32::to_bits), "depth {depth}");
            }
        }
    }
}
