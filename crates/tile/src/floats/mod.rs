//! Products in `f32`. B may be narrower, and is widened as it is loaded.

mod block;
mod kernels;
#[cfg(feature = "attention")]
mod paged;
#[cfg(feature = "attention")]
pub mod plain_rows;

pub(crate) use block::FloatBlock;
use kernels::{Staged, WidenAndStage, Widening};
#[cfg(feature = "attention")]
pub use paged::{Along, PagedB};
use tilewise_dtypes::internal::Format;
use tilewise_simd::math::round_to_bf16;
use tilewise_simd::{Simd, dispatch, outline, with_tier};
use tilewise_strided::{MatRef, with_float};

use crate::loops::{Kernel, Position, Tiles, for_each_tile_height, row};
use crate::prefetch::policy::{Cached, Policy, Small, Streamed, Tall};
use crate::product::copy_blocks;
use crate::shape::TILE_ROWS;
use crate::{
    Activations, Blocking, Extent, Operands, PANEL, PacksInPlace, Prefetch, Product, RowSlot,
    Staging,
};

/// Above this many rows, or two tiles, it is cheaper to stage a widened copy of B than to widen it
/// again in each tile.
pub(crate) const WORTH_STAGING: usize = 2 * TILE_ROWS;
/// Up to this many rows of A and C, which take 12 KiB, stay beside a block of B in an L1 of 32 KiB.
pub(crate) const ROWS_IN_L1: usize = 24;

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

/// Floats times floats or `i8`. Operands that are rounded to bf16 are then still multiplied as `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Floats(pub(crate) Activations);

impl Floats {
    /// The product that rounds nothing.
    pub const EXACT: Self = Self(Activations::F32);
}

impl Product for Floats {
    type PackedA = [f32; PANEL];
    type Accumulator = f32;
    type B<'a> = MatRef<'a>;
    const BLOCKING: Blocking = Blocking::of_register_tile(PANEL);

    fn pack_a(self, a: MatRef<'_>, _: &[f32], packed: &mut [[f32; PANEL]], stride: usize) {
        copy_blocks(a, packed.as_flattened_mut(), PANEL, stride);
        if self != Self::EXACT {
            let [rows, depth] = a.shape();
            (0..depth.div_ceil(PANEL))
                .for_each(|block| round(&mut packed[block * stride..][..rows]));
        }
    }

    #[inline(always)]
    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>) {
        let Operands { a, b, c, staging, prefetch } = operands;
        let staging = staging.floats();
        let b = &mut if self.0 == Activations::BothBf16
            && matches!(b.format(), Format::F32 | Format::F16)
        {
            let shape = FloatBlock::copied(b, staging).shape();
            round(&mut staging[..shape[0]]);
            FloatBlock::staged(staging, shape)
        } else {
            // B is copied to `staging` first if several parts would each widen it again. So is a
            // narrow block under many rows, because the first tile can stage only a block of full
            // width as it goes.
            let is_narrow = b.shape()[1] < PANEL && c.len() > WORTH_STAGING;
            FloatBlock::new(b, staging, parts.len() > 2 || is_narrow)
        };
        for extent in parts {
            multiply(extent, a, b, c, prefetch);
        }
    }

    fn multiply_row(self, Operands { a, b, c, staging, .. }: Operands<'_, '_, Self>) -> bool {
        // For `i8`, widening takes as long as reading, so more streams gain nothing.
        if !b.format().is_float() || self.0 == Activations::BothBf16 || !row::suits(&b) {
            return false;
        }
        let (a, c, scratch) = (&a.as_flattened()[..b.shape()[0]], &mut c[0], staging.floats());
        with_float!(b.format(), |T| {
            let start = b.as_ptr().cast::<T>();
            // SAFETY: `suits` found a whole panel, `a` is cut to its depth, and `T` is its type.
            unsafe {
                dispatch!(|s| row::multiply(s, a, Widening { start, stride: PANEL }, c, scratch))
            }
        });
        true
    }
}

impl PacksInPlace for Floats {
    #[inline]
    fn depth_multiple(self) -> usize {
        1
    }

    #[inline(always)]
    fn pack_in_place(self, rows: &mut [RowSlot]) {
        if self != Self::EXACT {
            round(RowSlot::floats(rows));
        }
    }
}

/// Rounds to the nearest values that bf16 holds.
fn round(rows: &mut [[f32; PANEL]]) {
    #[inline(always)]
    fn round_vectors<S: Simd>(s: S, values: &mut [f32]) {
        for vector in values.chunks_exact_mut(S::LANES) {
            s.store_whole(vector, round_to_bf16(s, s.load_whole(vector)));
        }
    }
    dispatch!(|s| round_vectors(s, rows.as_flattened_mut()));
}

/// Panics if an operand is too small for `extent`, or its columns start within a group.
#[inline(always)]
pub(crate) fn multiply(
    extent: &Extent,
    a: &[[f32; PANEL]],
    b: &mut FloatBlock<'_>,
    c: &mut [[f32; PANEL]],
    prefetch: &mut Prefetch,
) {
    let (a, c) = (a.as_flattened(), c.as_flattened_mut());
    let tiles = &mut Tiles::new(extent, a, b.shape(), c, [PANEL; 2], prefetch);
    let mut rows = extent.rows.len();
    if rows > WORTH_STAGING
        && [extent.depth.len(), extent.columns.len()] == [b.shape()[0], PANEL]
        && let Some(copy) = b.spare()
    {
        // SAFETY: the extent is all of `b`.
        unsafe { multiply_and_stage(tiles, b, copy) };
        b.move_to_spare();
        rows -= TILE_ROWS;
    }
    // SAFETY: `tiles` was made from `extent` and the shape of `b`.
    unsafe { multiply_rows(tiles, extent, b, rows) };
}

/// `c = a * b`, or `c += a * b`, for one block of a product that is too small to pack. `strides` are
/// those of A's and C's rows. C's rows must have room for whole column groups.
pub fn multiply_unpacked(
    extent: &Extent,
    a: &[f32],
    b: MatRef<'_>,
    c: &mut [f32],
    strides: [usize; 2],
    staging: &mut Staging,
) {
    let (b, prefetch) = (FloatBlock::copied(b, staging.floats()), &mut Prefetch::none());
    let (tiles, rows) =
        (&mut Tiles::new(extent, a, b.shape(), c, strides, prefetch), extent.rows.len());
    let b = b.as_staged().expect("b is a copy").moved(extent.depth.start, extent.columns.start);
    // SAFETY: `b` is at the extent's corner.
    unsafe { with_tier!(|s| multiply_with_policy::<_, _, Small>(s, tiles, b, rows)) }
}

/// Picks the way to load B, and the prefetch policy, for the `rows` that are left.
///
/// # Safety
///
/// `tiles` was made from `extent` and the shape of `b`.
unsafe fn multiply_rows(
    tiles: &mut Tiles<'_, f32, f32>,
    extent: &Extent,
    b: &FloatBlock<'_>,
    rows: usize,
) {
    let (row, column) = (extent.depth.start, extent.columns.start);
    // SAFETY: each `b` is at the extent's corner, and `T` is its type.
    unsafe {
        match b.as_staged().map(|b| b.moved(row, column)) {
            Some(b) if tiles.prefetch.fits::<Cached>() => {
                let is_tall = extent.rows.len() > ROWS_IN_L1 && tiles.prefetch.fits::<Tall>();
                with_tier!(|s| multiply_staged(s, tiles, b, rows, is_tall))
            }
            _ => with_widened!(b.format(), |T| {
                let b = b.as_widening::<T>().moved(row, column);
                with_tier!(|s| multiply_with_policy::<_, _, Streamed>(s, tiles, b, rows))
            }),
        }
    }
}

/// # Safety
///
/// `b` is at the corner of the extent that `tiles` was made from.
#[inline(always)]
unsafe fn multiply_staged<S: Simd>(
    s: S,
    tiles: &mut Tiles<'_, f32, f32>,
    b: Staged,
    rows: usize,
    is_tall: bool,
) {
    // SAFETY: `b` is at the extent's corner, by this function's safety condition.
    unsafe {
        // More than `ROWS_IN_L1` rows are always cut into tiles of five and six, so no shorter tile
        // is compiled with this policy.
        for_each_tile_height!(S, rows, |ROWS, count| if const { ROWS >= 5 } && is_tall {
            outline!(s, tiles.run::<_, _, Tall, ROWS>(s, b, count))
        } else {
            outline!(s, tiles.run::<_, _, Cached, ROWS>(s, b, count))
        });
    }
}

/// # Safety
///
/// `b` is at the corner of the extent that `tiles` was made from.
#[inline(always)]
unsafe fn multiply_with_policy<S: Simd, K: Kernel<S, A = f32, Accumulator = f32>, P: Policy>(
    s: S,
    tiles: &mut Tiles<'_, f32, f32>,
    b: K,
    rows: usize,
) {
    // SAFETY: `b` is at the extent's corner, as this function requires.
    unsafe {
        for_each_tile_height!(S, rows, |ROWS, n| outline!(s, tiles.run::<_, _, P, ROWS>(s, b, n)))
    }
}

/// Computes the next full tile, and meanwhile stages `b` in `copy` as `f32` for the tiles that
/// follow.
///
/// # Safety
///
/// `tiles` was made from all of `b`, whose spare block is `copy`.
unsafe fn multiply_and_stage(tiles: &mut Tiles<'_, f32, f32>, b: &FloatBlock<'_>, copy: *mut f32) {
    with_widened!(b.format(), |T| {
        let b = WidenAndStage { source: b.as_widening::<T>(), copy };
        // SAFETY: `b` is at the corner, `T` is its type, and `copy` is a whole block.
        unsafe { dispatch!(|s| tiles.run::<_, _, Cached<true>, TILE_ROWS>(s, b, 1)) }
    });
}
