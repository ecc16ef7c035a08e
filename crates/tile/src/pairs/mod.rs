//! Integer products as pairs of `i16`, which one instruction multiplies and adds exactly.
//! With VNNI, it also adds them to the sum.

mod kernels;

use kernels::{Interleaved, Pairing, lane_of};
use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{Format, cast_mut};
use tilewise_simd::{Dots, dispatch, with_dots};
use tilewise_strided::{MatMut, MatRef, copy};

use crate::fetch::Policy;
use crate::fetch::policy::{Cached, Streamed};
use crate::kernel::Kernel;
use crate::loops::{Tiles, row};
use crate::shape::Stack;
use crate::{
    Arithmetic, COLUMN_GROUP, Extent, Fetching, Lookahead, PANEL, Region, STAGING, TILE_ROWS,
};

/// Bytes or `i16` times `i8` or `i16`.
#[derive(Debug)]
pub struct Pairs;

impl Arithmetic for Pairs {
    type A = i16;
    type Sum = i32;
    const DEPTH: usize = 2 * PANEL;

    fn pack(a: MatRef<'_>, packed: &mut [i16]) {
        let depth = a.shape()[1];
        copy(a, MatMut::rows(packed, a.shape(), Self::DEPTH));
        if depth % 2 == 1 {
            packed.chunks_exact_mut(Self::DEPTH).for_each(|row| row[depth] = 0);
        }
    }

    fn multiply(
        a: &[i16],
        b: MatRef<'_>,
        sums: &mut [i32],
        accumulate: bool,
        staging: &mut [f32],
        ahead: &mut Lookahead,
    ) {
        let [depth, width] = b.shape();
        let rows = sums.len() / PANEL;
        let shape = [depth.div_ceil(2), width.next_multiple_of(COLUMN_GROUP)];
        assert!(depth <= Self::DEPTH && width <= PANEL);
        let extent = Extent::whole(rows, shape, accumulate);
        let tiles = &mut Tiles::new(&extent, a.as_chunks().0, shape, sums, [PANEL; 2], ahead);

        let is_whole = [2 * shape[0], shape[1]] == b.shape() && b.strides()[1] == 1;
        // A single tile would read a copy only once.
        if rows <= TILE_ROWS && b.format() == Format::I8 && is_whole {
            // SAFETY: `b` has two contiguous rows of bytes for each row of the shape.
            return unsafe { run_in_place(tiles, b, rows) };
        }
        let (lanes, spare) = staging.split_at_mut(STAGING);
        let lanes = cast_mut(lanes);
        if b.format() == Format::I8 {
            interleave::<i8>(b, lanes, cast_mut(spare));
        } else {
            interleave::<i16>(b, lanes, cast_mut(spare));
        }
        with_dots!(|dots| {
            let b = Interleaved { start: lanes.as_ptr(), dots };
            // SAFETY: `lanes` is a whole block, and the assertion keeps the shape within one.
            unsafe { run::<_, _, Cached>(dots, tiles, b, rows) }
        });
    }

    /// Integer sums need no cuts, so one tile takes the whole depth. Streams gain nothing more.
    fn multiply_row(a: &[i16], b: MatRef<'_>, sums: &mut [i32], _: &mut [f32]) -> bool {
        if b.format() != Format::I8 || !row::suits(&b) {
            return false;
        }
        let shape = [b.shape()[0] / 2, PANEL];
        let extent = Extent::whole(1, shape, false);
        let ahead = &mut Lookahead::new(Region::of(b).shifted(Fetching::best().lead()), 1);
        let tiles = &mut Tiles::new(&extent, a.as_chunks().0, shape, sums, [PANEL; 2], ahead);
        // SAFETY: `suits` found contiguous rows of the shape's width, and they are bytes.
        unsafe { run_in_place(tiles, b, 1) };
        true
    }
}

/// # Safety
///
/// `tiles` has `rows` rows at strides of [`PANEL`], and `b` has two contiguous rows of bytes for
/// each row of their block.
unsafe fn run_in_place(tiles: &mut Tiles<'_, [i16; 2], i32>, b: MatRef<'_>, rows: usize) {
    with_dots!(|dots| {
        let b = Pairing { start: b.as_ptr().cast(), stride: b.strides()[0], dots };
        // SAFETY: the caller vouches for all of it.
        unsafe { run::<_, _, Streamed>(dots, tiles, b, rows) }
    })
}

/// # Safety
///
/// `tiles` has `rows` rows at strides of [`PANEL`], and `b` is at the corner of their block.
#[inline(always)]
unsafe fn run<D: Dots, K: Kernel<D::Tier>, P: Policy>(
    dots: D,
    tiles: &mut Tiles<'_, K::A, K::Sum>,
    b: K,
    rows: usize,
) {
    for stack in Stack::covering(rows) {
        if stack.tiles > 0 {
            // SAFETY: the stacks add up to the rows, and the caller vouches for the rest.
            unsafe {
                dots.run(
                    #[inline(always)]
                    || tiles.stack::<_, K, P>(dots.tier(), b, stack),
                )
            };
        }
    }
}

/// Makes one row of `lanes` from each two of `b`.
fn interleave<T: Element + Into<i16>>(b: MatRef<'_>, lanes: &mut [i32], spare: &mut [T]) {
    let [depth, width] = b.shape();
    let b = if width == PANEL && b.as_row::<T>(0).is_some() {
        b
    } else {
        copy(b, MatMut::rows(spare, [depth, width], PANEL));
        MatRef::rows(spare, [depth, PANEL], PANEL)
    };
    let row = |index: usize| -> [T; PANEL] {
        *b.as_row(index).and_then(|row| row.first_chunk()).expect("rows are whole and contiguous")
    };
    let lanes = &mut lanes.as_chunks_mut::<PANEL>().0[..depth.div_ceil(2)];
    dispatch!(|_s| {
        for (index, lanes) in lanes.iter_mut().enumerate() {
            let even = row(2 * index);
            // An odd last row is paired with itself: A has a zero there.
            let odd = row((2 * index + 1).min(depth - 1));
            for column in 0..PANEL {
                lanes[column] = lane_of(even[column].into(), odd[column].into());
            }
        }
    });
}
