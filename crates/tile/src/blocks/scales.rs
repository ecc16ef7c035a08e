//! Working out the scales and minima of a chunk, once for all the rows that it meets.

use tilewise_dtypes::internal::cast;
use tilewise_simd::{Bits, F16, Simd, lanes_of};

use super::layout::Layout;
use super::{CHUNK, Plane};
use crate::PANEL;

/// Each span's scale for every column, followed by its minimum if the codes have one.
pub(super) type Coefficients = [[f32; PANEL]; 2 * CHUNK / 16];

/// Fills `out` from a chunk that is a whole panel wide, and returns the planes of its codes.
#[inline(always)]
pub(super) fn decode<'a, S: Simd>(
    s: S,
    layout: &Layout,
    chunk: &'a [u8],
    out: &mut Coefficients,
) -> &'a [Plane] {
    let (factors, words) = chunk.split_at(PANEL * layout.factors() * layout.factor_bytes());
    let (stream, codes) = cast(words).as_chunks().0.split_at(layout.multiplier_words());
    if layout.factor_bytes() == 1 {
        powers_of_two(s, lanes_of(factors).as_chunks().0, out);
    } else if layout.multiplier_bits == 0 {
        for (plane, out) in lanes_of::<F16>(factors).as_chunks::<PANEL>().0.iter().zip(out) {
            tilewise_simd::convert(s, plane, out);
        }
    } else {
        let factors = lanes_of(factors).as_chunks().0;
        match [layout.multiplier_bits, layout.sides()] {
            [4, _] => multiples::<S, 4, 2>(s, layout, factors, stream, out),
            [6, 1] => multiples::<S, 6, 1>(s, layout, factors, stream, out),
            [6, _] => multiples::<S, 6, 2>(s, layout, factors, stream, out),
            _ => multiples::<S, 8, 1>(s, layout, factors, stream, out),
        }
    }
    codes
}

/// Half of `2^(exponent - 127)`, as the table is doubled. The two least are subnormal.
#[inline(always)]
fn powers_of_two<S: Simd>(s: S, exponents: &[[Bits<u8>; PANEL]], out: &mut Coefficients) {
    let one = s.splat_int(1);
    for (plane, out) in exponents.iter().zip(out) {
        for column in (0..PANEL).step_by(S::LANES) {
            let exponent = s.as_ints(s.load(&plane[column..]));
            let normal = s.as_floats(s.shl(exponent - one, 23));
            let subnormal = s.as_floats(s.shl(exponent + one, 21));
            s.store_whole(&mut out[column..], s.select(s.lt_int(one, exponent), normal, subnormal));
        }
    }
}

/// Multiplies the block's factors by each of the `BITS`-bit numbers in `stream`.
#[inline(always)]
fn multiples<S: Simd, const BITS: usize, const SIDES: usize>(
    s: S,
    layout: &Layout,
    factors: &[[F16; PANEL]],
    stream: &[Plane],
    out: &mut Coefficients,
) {
    // So many multipliers end with a word, and so their shifts are constants.
    let count = if BITS == 6 { 16 } else { 8 };
    let mask = s.splat_int((1 << BITS) - 1);
    let offset = s.splat_int(layout.multiplier_offset);
    for (words, out) in stream.chunks_exact(count * BITS / 32).zip(out.chunks_exact_mut(count)) {
        for column in (0..PANEL).step_by(S::LANES) {
            let factors = [s.load(&factors[0][column..]), s.load(&factors[SIDES - 1][column..])];
            for index in 0..count {
                let word = index * BITS / 32;
                let shift = (index * BITS % 32) as i32;
                let mut bits = s.shr(s.load_int(&words[word][column..]), shift);
                if shift + BITS as i32 > 32 {
                    let rest = s.shl(s.load_int(&words[word + 1][column..]), 32 - shift);
                    bits = bits & s.splat_int((1 << (32 - shift)) - 1) | rest;
                }
                // Only scales without a minimum are signed.
                let multiplier = if SIDES == 1 { (bits & mask) - offset } else { bits & mask };
                s.store_whole(&mut out[index][column..], factors[index % 2] * s.to_float(multiplier));
            }
        }
    }
}
