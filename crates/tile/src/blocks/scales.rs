//! Working out the scales and minima of a chunk, once for all the rows that it meets.

use tilewise_dtypes::internal::cast;
use tilewise_simd::{Bits, F16, LINE, Simd, lanes_of};

use super::coding::eight_times;
use super::layout::Layout;
use super::{CHUNK, Plane};
use crate::PANEL;
use crate::fetch::Stream;

/// Each span's scale for every column, followed by its minimum if the codes have one.
pub(super) type Coefficients = [[f32; PANEL]; 2 * CHUNK / 16];

/// One chunk of a panel, ready to multiply.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub(super) codes: &'a [Plane],
    pub(super) coefficients: &'a Coefficients,
}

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
    // The kernels fetch as much as the codes take, and this is the rest.
    let header = &chunk[..chunk.len() - size_of_val(codes)];
    Stream::beyond(chunk, header, 1).fetch(0..header.len() / LINE);
    if layout.factor_bytes() == 1 {
        powers_of_two(s, lanes_of(factors).as_chunks().0, out);
    } else if layout.multiplier_bits == 0 {
        for (plane, out) in lanes_of::<F16>(factors).as_chunks::<PANEL>().0.iter().zip(out) {
            tilewise_simd::convert(s, plane, out);
        }
    } else {
        let factors = lanes_of(factors).as_chunks().0;
        match [layout.multiplier_bits, layout.codes.sides()] {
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
    let mut wide = [[0.0; PANEL]; SIDES];
    for side in 0..SIDES {
        tilewise_simd::convert(s, &factors[side], &mut wide[side]);
    }
    let mask = s.splat_int((1 << BITS) - 1);
    // Only scales without a minimum are signed.
    let offset = s.splat_int(if SIDES == 1 { layout.multiplier_offset } else { 0 });
    // Eight multipliers are whole bytes, but those of six bits end within a word.
    for (eighth, out) in
        out.as_chunks_mut::<8>().0[..layout.multipliers() / 8].iter_mut().enumerate()
    {
        let words = &stream[eighth * BITS / 4..][..BITS.div_ceil(4)];
        let skip = if BITS == 6 { eighth as i32 * 16 } else { 0 };
        for column in (0..PANEL).step_by(S::LANES) {
            let halves = halves::<S, BITS>(s, words, skip, column);
            eight_times!(|INDEX| {
                let bits = s.shr(halves[INDEX / 4], (INDEX % 4 * BITS) as i32) & mask;
                let factor = s.load_whole(&wide[INDEX % SIDES][column..]);
                s.store_whole(&mut out[INDEX][column..], factor * s.to_float(bits - offset));
            });
        }
    }
}

/// Eight multipliers from the bit `skip` of `words`, as four at the bottom of each half.
#[inline(always)]
fn halves<S: Simd, const BITS: usize>(
    s: S,
    words: &[Plane],
    skip: i32,
    column: usize,
) -> [S::I32; 2] {
    let first = s.load_int(&words[0][column..]);
    let last = s.load_int(&words[words.len() - 1][column..]);
    match (BITS, skip) {
        (4, _) => [first, s.shr(first, 16)],
        (6, 0) => [first, s.shr(first, 24) & s.splat_int(0xFF) | s.shl(last, 8)],
        (6, _) => [s.shr(first, 16) & s.splat_int(0xFFFF) | s.shl(last, 16), s.shr(last, 8)],
        _ => [first, last],
    }
}
