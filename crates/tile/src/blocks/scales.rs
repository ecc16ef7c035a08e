//! Decoding the scales and minima of a chunk to `f32`, once for all the rows of A.

use std::ops::Range;

use tilewise_dtypes::internal::cast;
use tilewise_simd::{Bits, F16, LINE, Simd, lanes_of};

use super::coding::eight_times;
use super::formats::Scales;
use super::layout::ChunkLayout;
use super::{CHUNK, PanelRow, WordRow};
use crate::PANEL;
use crate::prefetch::Stream;

/// Each sub-block's scale for every column, followed by its minimum if the codes have one.
pub(super) type Coefficients = [[f32; PANEL]; 2 * CHUNK / 16];

/// One chunk of a panel, ready to multiply.
#[derive(Clone, Copy)]
pub(super) struct DecodedChunk<'a> {
    pub(super) codes: &'a [WordRow],
    pub(super) coefficients: &'a Coefficients,
}

/// Fills in the coefficients of some `rows` of a chunk of full width, and returns all its codes.
#[inline(always)]
pub(super) fn decode<'a, S: Simd>(
    s: S,
    layout: &ChunkLayout,
    chunk: &'a [u8],
    rows: Range<usize>,
    out: &mut Coefficients,
) -> &'a [WordRow] {
    let (factors, words) = chunk.split_at(PANEL * layout.factors() * layout.factor_bytes());
    let (stream, codes) = cast(words).as_chunks().0.split_at(layout.multiplier_words());
    if rows.len() == layout.depth {
        // The kernels prefetch the codes of later chunks. This prefetches their scales.
        let header = &chunk[..chunk.len() - size_of_val(codes)];
        Stream::beyond(chunk, header, 1).prefetch(0..header.len() / LINE);
    }
    let wanted = layout.coefficients(rows.start)..layout.coefficients(rows.end);
    match layout.spec.scales {
        Scales::Exponents => {
            powers_of_two(s, &lanes_of(factors).as_chunks().0[wanted.clone()], &mut out[wanted]);
        }
        Scales::F16 => {
            let planes = &lanes_of::<F16>(factors).as_chunks::<PANEL>().0[wanted.clone()];
            for (plane, out) in planes.iter().zip(&mut out[wanted]) {
                tilewise_simd::convert(s, plane, out);
            }
        }
        Scales::Multiples { bits, offset } => {
            let (factors, eighths) =
                (lanes_of(factors).as_chunks().0, wanted.start / 8..wanted.end.div_ceil(8));
            match [bits, layout.spec.codes.coefficient_count()] {
                [4, _] => multiples::<S, 4, 2>(s, factors, stream, offset, eighths, out),
                [6, 1] => multiples::<S, 6, 1>(s, factors, stream, offset, eighths, out),
                [6, _] => multiples::<S, 6, 2>(s, factors, stream, offset, eighths, out),
                _ => multiples::<S, 8, 1>(s, factors, stream, offset, eighths, out),
            }
        }
    }
    codes
}

/// Half of `2^(exponent - 127)`, because the table holds doubled values. Exponents 0 and 1 give
/// subnormals.
#[inline(always)]
fn powers_of_two<S: Simd>(s: S, exponents: &[[Bits<u8>; PANEL]], out: &mut [PanelRow]) {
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

/// Multiplies the block's factors by the `BITS`-bit numbers in `stream`, eight at a time.
#[inline(always)]
fn multiples<S: Simd, const BITS: usize, const SIDES: usize>(
    s: S,
    factors: &[[F16; PANEL]],
    stream: &[WordRow],
    offset: i32,
    eighths: Range<usize>,
    out: &mut Coefficients,
) {
    let mut wide = [[0.0; PANEL]; SIDES];
    for side in 0..SIDES {
        tilewise_simd::convert(s, &factors[side], &mut wide[side]);
    }
    let mask = s.splat_int((1 << BITS) - 1);
    // Only scales without a minimum are signed.
    let offset = s.splat_int(if SIDES == 1 { offset } else { 0 });
    // Eight multipliers are whole bytes, but those of six bits end within a word.
    for eighth in eighths {
        let out = &mut out.as_chunks_mut::<8>().0[eighth];
        let words = &stream[eighth * BITS / 4..][..BITS.div_ceil(4)];
        let skip = if BITS == 6 { eighth as i32 * 16 } else { 0 };
        for column in (0..PANEL).step_by(S::LANES) {
            let halves = halves::<S, BITS>(s, words, skip, column);
            eight_times!(|INDEX| {
                let bits = s.shr(halves[INDEX / 4], (INDEX % 4 * BITS) as i32) & mask;
                let factor = s.load_from(&wide[INDEX % SIDES], column);
                s.store_whole(&mut out[INDEX][column..], factor * s.to_float(bits - offset));
            });
        }
    }
}

/// Extracts eight multipliers, starting at bit `skip` of `words`. Each of the two results has four
/// of them in its lowest bits.
#[inline(always)]
fn halves<S: Simd, const BITS: usize>(
    s: S,
    words: &[WordRow],
    skip: i32,
    column: usize,
) -> [S::I32; 2] {
    let first = s.load_int_from(&words[0], column);
    let last = s.load_int_from(&words[words.len() - 1], column);
    match (BITS, skip) {
        (4, _) => [first, s.shr(first, 16)],
        (6, 0) => [first, s.shr(first, 24) & s.splat_int(0xFF) | s.shl(last, 8)],
        (6, _) => [s.shr(first, 16) & s.splat_int(0xFFFF) | s.shl(last, 16), s.shr(last, 8)],
        _ => [first, last],
    }
}
