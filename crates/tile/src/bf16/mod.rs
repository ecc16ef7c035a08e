//! Products whose operands are rounded to bf16, with `f32` sums.
//!
//! With an instruction for them, each lane holds a pair along the depth. Without one, the operands
//! stay `f32` once they are rounded, and go to the float kernels.

mod kernels;
mod rounding;

use kernels::{Interleaved, Pairing};
use rounding::interleave;
pub use rounding::{round_floats, round_rows, zero_in_row};
use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::{Format, cast, cast_mut};
use tilewise_simd::{Bf16Dots, Bf16Unit, with_bf16_dots};
use tilewise_strided::{MatMut, MatRef, copy};

use crate::fetch::policy::{Streamed, Tall};
use crate::floats::{self, NEAR_ROWS, WORTH_KEEPING};
use crate::kernel::{Kernel, Position};
use crate::loops::Tiles;
use crate::shape::Stack;
use crate::{Arithmetic, COLUMN_GROUP, Extent, Lookahead, PANEL, STAGING, TILE_ROWS};

/// A block of B, rounded.
#[derive(Debug)]
pub struct Block<'a> {
    form: Form<'a>,
    shape: [usize; 2],
}

#[derive(Debug)]
enum Form<'a> {
    Floats(floats::Block<'a>),
    /// A whole staging of pairs.
    Interleaved(Bf16Unit, &'a [i32]),
    /// Whole pairs of contiguous rows of bf16, that need no padding.
    InPlace(Bf16Unit, MatRef<'a>),
}

impl<'a> Block<'a> {
    /// Takes up to 64 x 64 floats or `i8`, for so many `rows` of A. `staging` is twice [`STAGING`],
    /// or once if `b` has contiguous rows.
    #[inline]
    pub fn new(b: MatRef<'a>, rows: usize, staging: &'a mut [f32]) -> Self {
        if let Some(unit) = Bf16Unit::current() {
            return Self::in_pairs(unit, b, rows, staging);
        }
        let block = if matches!(b.format(), Format::Bf16 | Format::I8) {
            floats::Block::new(b, staging)
        } else {
            let shape = floats::Block::copied(b, staging).shape();
            round_floats(&mut staging[..shape[0] * PANEL]);
            floats::Block::staged(staging, shape)
        };
        Self { shape: block.shape(), form: Form::Floats(block) }
    }

    #[inline]
    fn in_pairs(unit: Bf16Unit, b: MatRef<'a>, rows: usize, staging: &'a mut [f32]) -> Self {
        let [depth, width] = b.shape();
        assert!(depth <= 2 * PANEL && width <= PANEL);
        let shape = [depth, width.next_multiple_of(COLUMN_GROUP)];
        let is_whole = depth % 2 == 0 && width == shape[1] && b.strides()[1] == 1;
        if rows <= WORTH_KEEPING && b.format() == Format::Bf16 && is_whole {
            return Self { form: Form::InPlace(unit, b), shape };
        }
        let (pairs, spare) = staging.split_at_mut(STAGING);
        let pairs: &mut [i32] = cast_mut(pairs);
        for first in (0..depth).step_by(PANEL) {
            let half = b.part(first..depth.min(first + PANEL), 0..width);
            interleave(unit, half, &mut pairs[first / 2 * PANEL..], spare);
        }
        Self { form: Form::Interleaved(unit, pairs), shape }
    }

    /// The depth and the width.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// As [`floats::multiply`], for rows of `a` that [`round_rows`] has made ready. The extent's
    /// depth may grow to whole pairs.
    pub fn multiply(&mut self, extent: &Extent, a: &[f32], c: &mut [f32], ahead: &mut Lookahead) {
        let depth = extent.depth.start / 2..extent.depth.end.div_ceil(2);
        let corner = [depth.start, extent.columns.start];
        let in_pairs = &Extent { depth, ..extent.clone() };
        let shape = [self.shape[0].div_ceil(2), self.shape[1]];
        let rows = extent.rows.len();
        match self.form {
            Form::Floats(ref mut b) => floats::multiply(extent, a, b, c, ahead),
            Form::Interleaved(unit, pairs) => with_bf16_dots!(unit, |dots| {
                let tiles = &mut Tiles::new(in_pairs, cast(a), shape, c, [PANEL; 2], ahead);
                let b = Interleaved { start: pairs.as_ptr(), dots }.moved(corner[0], corner[1]);
                // SAFETY: `pairs` is a whole block, and `in_pairs` kept the shape within one.
                unsafe { run_interleaved(dots, tiles, b, rows) }
            }),
            Form::InPlace(unit, b) => with_bf16_dots!(unit, |dots| {
                let tiles = &mut Tiles::new(in_pairs, cast(a), shape, c, [PANEL; 2], ahead);
                let b = Pairing { start: b.as_ptr().cast(), stride: b.strides()[0], dots };
                for stack in Stack::covering(rows) {
                    // SAFETY: `b` has two contiguous rows of bf16 for each row of the shape.
                    unsafe { run(dots, tiles, b.moved(corner[0], corner[1]), stack) }
                }
            }),
        }
    }
}

/// # Safety
///
/// `tiles` has `rows` rows at strides of [`PANEL`], and `b` is at the corner of their block.
#[inline(always)]
unsafe fn run_interleaved<D: Bf16Dots>(
    dots: D,
    tiles: &mut Tiles<'_, i32, f32>,
    b: Interleaved<D>,
    rows: usize,
) {
    let is_tall = rows > NEAR_ROWS && tiles.ahead.fits::<Tall>();
    for stack in Stack::covering(rows) {
        // SAFETY: the stacks add up to the rows, and the caller vouches for the rest.
        unsafe {
            if is_tall && stack.height == TILE_ROWS {
                dots.run(
                    #[inline(always)]
                    || tiles.stack_of::<_, _, Tall, TILE_ROWS>(dots.tier(), b, stack.tiles),
                );
            } else {
                run(dots, tiles, b, stack);
            }
        }
    }
}

/// # Safety
///
/// As [`run_interleaved`], for the rows of one stack.
#[inline(always)]
unsafe fn run<D: Bf16Dots, K: Kernel<D::Tier>>(
    dots: D,
    tiles: &mut Tiles<'_, K::A, K::Sum>,
    b: K,
    stack: Stack,
) {
    if stack.tiles > 0 {
        dots.run(
            #[inline(always)]
            // SAFETY: the caller vouches for all of it.
            || unsafe { tiles.stack::<_, K, Streamed>(dots.tier(), b, stack) },
        );
    }
}

/// Floats, rounded as they are packed, times bf16. Only for a CPU that [has it](Self::is_available).
#[derive(Debug)]
pub struct Bf16Pairs;

impl Bf16Pairs {
    /// Whether there is an instruction for this arithmetic.
    pub fn is_available() -> bool {
        Bf16Unit::current().is_some()
    }
}

impl Arithmetic for Bf16Pairs {
    type A = bf16;
    type Sum = f32;
    const DEPTH: usize = 2 * PANEL;

    fn pack(a: MatRef<'_>, packed: &mut [bf16]) {
        let depth = a.shape()[1];
        copy(a, MatMut::rows(packed, a.shape(), Self::DEPTH));
        if depth % 2 == 1 {
            packed.chunks_exact_mut(Self::DEPTH).for_each(|row| row[depth] = bf16::ZERO);
        }
    }

    fn multiply(
        a: &[bf16],
        b: MatRef<'_>,
        sums: &mut [f32],
        accumulate: bool,
        staging: &mut [f32],
        ahead: &mut Lookahead,
    ) {
        let unit = Bf16Unit::current().expect("the caller found the arithmetic available");
        let rows = sums.len() / PANEL;
        let b = &mut Block::in_pairs(unit, b, rows, staging);
        b.multiply(&Extent::whole(rows, b.shape(), accumulate), cast(a), sums, ahead);
    }
}
