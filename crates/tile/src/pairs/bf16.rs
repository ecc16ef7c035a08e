//! Pairs of bf16, with `f32` accumulators.

use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::Format;
use tilewise_simd::{Bf16Dots, Bf16Unit, Lanewise, MAX_LANES, Simd, outline, with_bf16_dots};
use tilewise_strided::MatRef;

use super::kernels::{F32Vector, I32Vector, PairUnit};
use super::{DEPTH, Pair, elements_of, interleave, multiply, pack};
use crate::floats::{WORTH_STAGING, with_widened};
use crate::prefetch::policy::Streamed;
use crate::{Blocking, Extent, Operands, PANEL, PacksInPlace, Product, RowSlot};

/// Floats times floats or `i8`, both rounded to bf16, on an instruction for them.
#[derive(Clone, Copy, Debug)]
pub struct Bf16Pairs(pub(crate) Bf16Unit);

impl Product for Bf16Pairs {
    type PackedA = [Pair<bf16>; PANEL];
    type Accumulator = f32;
    type B<'a> = MatRef<'a>;
    const BLOCKING: Blocking = Blocking::of_register_tile(DEPTH);

    fn pack_a(self, a: MatRef<'_>, _: &[f32], packed: &mut [Self::PackedA], stride: usize) {
        pack(a, packed, stride, 2);
    }

    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>) {
        with_bf16_dots!(self.0, |d| multiply(Bf16PairUnit(d), parts, operands));
    }
}

impl PacksInPlace for Bf16Pairs {
    #[inline]
    fn depth_multiple(self) -> usize {
        2
    }

    fn pack_in_place(self, rows: &mut [RowSlot]) {
        with_bf16_dots!(self.0, |d| outline!(d, pair_in_place(d, RowSlot::floats(rows))));
    }

    fn zero(self, row: &mut RowSlot, index: usize) {
        elements_of(std::slice::from_mut(bytemuck::cast_mut(row)))[index] = bf16::ZERO;
    }
}

/// Each row's pairs replace the first half of its floats.
#[inline(always)]
fn pair_in_place<S: Simd, D: Bf16Dots<Tier = S>>(d: D, rows: &mut [[f32; PANEL]]) {
    let s = d.tier();
    for row in rows {
        for lane in (0..PANEL / 2).step_by(S::LANES) {
            let first = s.load_whole(&row[2 * lane..]);
            let second = s.load_whole(&row[2 * lane + S::LANES..]);
            s.store_int(&mut bytemuck::cast_slice_mut(row)[lane..], d.pair_along(first, second));
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bf16PairUnit<D>(pub(super) D);

impl<D: Bf16Dots> PairUnit for Bf16PairUnit<D> {
    type Token = D;
    type Tier = D::Tier;
    type Accumulator = f32;
    type Narrow = i16;
    type InPlace = Streamed;
    type Interleaved = Streamed;
    const NARROW_FORMAT: Format = Format::Bf16;
    const MOST_ROWS_IN_PLACE: usize = WORTH_STAGING;
    const HAS_TALL_TILE: bool = true;
    const NEEDS_TEMPORARY: bool = false;

    #[inline(always)]
    fn token(self) -> D {
        self.0
    }

    #[inline(always)]
    fn tier(self) -> D::Tier {
        self.0.tier()
    }

    #[inline(always)]
    fn mul_add(
        self,
        a: I32Vector<Self>,
        b: I32Vector<Self>,
        acc: F32Vector<Self>,
    ) -> F32Vector<Self> {
        self.tier().barrier(self.0.add_products(acc, a, b))
    }

    #[inline(always)]
    fn pair_narrow(self, even: &[i16; MAX_LANES], odd: &[i16; MAX_LANES]) -> I32Vector<Self> {
        let s = self.tier();
        (s.widen_i16(even) & s.splat_int(0xFFFF)) | s.shl(s.widen_i16(odd), 16)
    }

    #[inline(always)]
    fn pair(self, even: F32Vector<Self>, odd: F32Vector<Self>) -> I32Vector<Self> {
        self.0.pair_across(even, odd)
    }

    fn interleave(self, b: MatRef<'_>, pairs: &mut [[i32; PANEL]]) {
        assert!(b.strides()[1] == 1);
        // SAFETY: the assertion covers the stride, and `T` is the format's type.
        unsafe { with_widened!(b.format(), |T| interleave::<_, T>(self, b, pairs)) }
    }
}
