//! Pairs of `i16`, with exact `i32` accumulators. With VNNI, one instruction multiplies and adds.

use tilewise_dtypes::internal::Format;
use tilewise_simd::math::round_to_int;
use tilewise_simd::{
    Bits, Cpu, Dots, Extended, Lanewise, MAX_LANES, Simd, dispatch, each_vector, with_dots,
};
use tilewise_strided::{MatRef, widened};

use super::kernels::{F32Vector, I32Vector, PairUnit};
use super::{DEPTH, Pair, PairBlock, elements_of, interleave, multiply, pack};
use crate::prefetch::policy::{Cached, Streamed};
use crate::{Blocking, Extent, Operands, PANEL, Prefetch, Product, Region};

/// Bytes, `i16` or rounded floats, times `i8` or `i16`.
#[derive(Clone, Copy, Debug)]
pub struct Int16Pairs(pub(crate) Extended);

impl Product for Int16Pairs {
    type PackedA = [Pair<i16>; PANEL];
    type Accumulator = i32;
    type B<'a> = MatRef<'a>;
    const BLOCKING: Blocking = Blocking::of_register_tile(DEPTH);

    fn pack_a(self, a: MatRef<'_>, scales: &[f32], packed: &mut [Self::PackedA], stride: usize) {
        if a.format().is_float() {
            dispatch!(|s| round_rows(s, a, scales, elements_of(packed).as_chunks_mut().0, stride));
        } else {
            pack(a, packed, stride, 2);
        }
    }

    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>) {
        with_dots!(self.0, |d| multiply(Int16PairUnit(d), parts, operands));
    }

    /// Integer sums are exact in any order, so one tile takes the whole depth.
    fn multiply_row(self, Operands { a, b, c, .. }: Operands<'_, '_, Self>) -> bool {
        let suits = (b.format(), b.strides(), b.shape()[1]) == (Format::I8, [PANEL, 1], PANEL)
            && b.shape()[0].is_multiple_of(2);
        if suits {
            let ahead = Region::of(b).shifted(Cpu::current().core.prefetch_distance());
            let (whole, ahead) =
                (&Extent::whole(1, b.shape(), false), &mut Prefetch::new(ahead, 1));
            with_dots!(self.0, |d| PairBlock::InPlace(b).multiply(
                Int16PairUnit(d),
                whole,
                a,
                c,
                ahead
            ));
        }
        suits
    }
}

/// Divides each row of floats by its scale, rounds it and packs it. A row whose scale is NaN
/// becomes zeros.
#[inline(always)]
fn round_rows<S: Simd>(
    s: S,
    a: MatRef<'_>,
    scales: &[f32],
    packed: &mut [[i16; DEPTH]],
    stride: usize,
) {
    let [rows, depth] = a.shape();
    let wide = &mut [0.0; DEPTH];
    for (block, first) in (0..depth).step_by(DEPTH).enumerate() {
        for (row, (out, &scale)) in
            packed[block * stride..].iter_mut().zip(&scales[..rows]).enumerate()
        {
            let values = widened(a.part(row..row + 1, first..depth.min(first + DEPTH)), wide);
            let len = if scale.is_nan() { 0 } else { values.len() };
            let (out, padding) = out.split_at_mut(len);
            let inverse = s.splat(1.0 / scale);
            each_vector!(S, len, |lanes| {
                let rounded = round_to_int(s, s.load(&values[..len][lanes()]) * inverse);
                s.store(&mut out[lanes()], s.as_floats(rounded));
            });
            if len < DEPTH {
                padding.fill(0);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Int16PairUnit<D>(D);

impl<D: Dots> PairUnit for Int16PairUnit<D> {
    type Token = D;
    type Tier = D::Tier;
    type Accumulator = i32;
    type Narrow = i8;
    // Only a matrix's last panel can be narrow, and that is not worth kernels of its own.
    type InPlace = Streamed<true>;
    type Interleaved = Cached<true>;
    const NARROW_FORMAT: Format = Format::I8;
    const MOST_ROWS_IN_PLACE: usize = Int16Pairs::BLOCKING.tile_rows;
    const HAS_TALL_TILE: bool = false;
    const NEEDS_TEMPORARY: bool = D::NARROW;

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
        acc: I32Vector<Self>,
    ) -> I32Vector<Self> {
        self.tier().barrier_int(self.0.add_pairs(acc, a, b))
    }

    #[inline(always)]
    fn pair_narrow(self, even: &[i8; MAX_LANES], odd: &[i8; MAX_LANES]) -> I32Vector<Self> {
        self.tier().pair_i8(even, odd)
    }

    #[inline(always)]
    fn pair(self, even: F32Vector<Self>, odd: F32Vector<Self>) -> I32Vector<Self> {
        let s = self.tier();
        (s.as_ints(even) & s.splat_int(0xFFFF)) | s.shl(s.as_ints(odd), 16)
    }

    fn interleave(self, b: MatRef<'_>, pairs: &mut [[i32; PANEL]]) {
        // SAFETY: each pattern matches contiguous rows, and the format of the type that its arm
        // passes.
        unsafe {
            match (b.format(), b.strides()) {
                (Format::I8, [_, 1]) => interleave::<_, Bits<i8>>(self, b, pairs),
                (Format::I16, [_, 1]) => interleave::<_, i16>(self, b, pairs),
                other => unreachable!("{other:?} cannot be interleaved"),
            }
        }
    }
}
