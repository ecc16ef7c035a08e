//! Decoding the scales and minima of a chunk once for all the rows of A.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use tilewise_dtypes::internal::cast;
use tilewise_simd::{Bits, F16, Simd, lanes_of};

use super::coding::eight_times;
use super::formats::Scales;
use super::layout::ChunkLayout;
use super::{CHUNK, PanelRow, WordRow};
use crate::PANEL;

/// Each sub-block's scale for every column, followed by its minimum if the codes have one.
pub(super) type Coefficients = [[f32; PANEL]; 2 * CHUNK / 16];

/// The same for a block of 256, with the integers kept apart from the floats.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Multipliers {
    /// The multiplier of each sub-block's scale. For partials it is in both halves of the word.
    pub(super) of_scales: [WordRow; CHUNK / 16],
    /// What multiplies the sums of the activations, as a pair of `i16` for every two sub-blocks:
    /// the multipliers of the minima, or for partials `-offset` times those of the scales.
    pub(super) of_sums: [WordRow; CHUNK / 32],
    /// ggml's `d`, and `-dmin`.
    pub(super) factors: [PanelRow; 2],
}

// SAFETY: it is arrays of integers and floats, for which all zeros is valid.
unsafe impl Zeroable for Multipliers {}
// SAFETY: every element has four bytes, so there is no padding, and any bits are valid.
unsafe impl Pod for Multipliers {}

/// One chunk of a panel, ready to multiply.
pub(super) struct DecodedChunk<'a, T = Coefficients> {
    pub(super) codes: &'a [WordRow],
    pub(super) scales: &'a T,
}

impl<T> Clone for DecodedChunk<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DecodedChunk<'_, T> {}

/// The factors, the multipliers and the codes of a chunk of full width.
#[inline(always)]
fn split<'a>(layout: &ChunkLayout, chunk: &'a [u8]) -> (&'a [u8], &'a [WordRow], &'a [WordRow]) {
    let (factors, words) = chunk.split_at(PANEL * layout.factors() * layout.factor_bytes());
    let (stream, codes) = cast(words).as_chunks().0.split_at(layout.multiplier_words());
    (factors, stream, codes)
}

/// Evaluates `body` with the constants set to the bits of a multiplier, and to the number of
/// multipliers that a sub-block has.
macro_rules! with_multiplier_shape {
    ($layout:expr, |$BITS:ident, $SIDES:ident| $body:expr) => {
        with_multiplier_shape!($layout, $BITS, $SIDES, $body; 4 2, 6 1, 6 2, 8 1)
    };
    ($layout:expr, $BITS:ident, $SIDES:ident, $body:expr; $($bits:literal $sides:literal),+) => {
        match [$layout.multiplier_bits(), $layout.spec.codes.coefficient_count()] {
            $([$bits, $sides] => {
                const $BITS: usize = $bits;
                const $SIDES: usize = $sides;
                $body
            })+
            other => unreachable!("no format has multipliers of {other:?}"),
        }
    };
}

/// Fills in the multipliers of a chunk of full width, and returns its codes.
#[inline(always)]
pub(super) fn decode_multipliers<'a, S: Simd>(
    s: S,
    layout: &ChunkLayout,
    chunk: &'a [u8],
    for_partials: bool,
    out: &mut Multipliers,
) -> &'a [WordRow] {
    let Scales::Multiples { offset, .. } = layout.spec.scales else {
        unreachable!("blocks of 32 have no multipliers")
    };
    let (factors, stream, codes) = split(layout, chunk);
    for (factors, out) in
        lanes_of::<F16>(factors).as_chunks::<PANEL>().0.iter().zip(&mut out.factors)
    {
        tilewise_simd::convert(s, factors, out);
    }
    let minus_offset = s.splat_int(-layout.spec.codes.offset);
    with_multiplier_shape!(layout, |BITS, SIDES| for eighth in 0..layout.coefficients(CHUNK) / 8 {
        let of_scales = &mut out.of_scales[eighth * 8 / SIDES..][..8 / SIDES];
        let of_sums = &mut out.of_sums[eighth * 4 / SIDES..][..4 / SIDES];
        for column in (0..PANEL).step_by(S::LANES) {
            let eight = eight_multipliers::<S, BITS, SIDES>(s, stream, offset, eighth, column);
            for (index, out) in of_scales.iter_mut().enumerate() {
                let scale = eight[index * SIDES];
                s.store_int(
                    &mut out[column..],
                    if for_partials { pair(s, scale, scale) } else { scale },
                );
            }
            for (index, out) in of_sums.iter_mut().enumerate() {
                if SIDES == 2 {
                    s.store_int(
                        &mut out[column..],
                        pair(s, eight[4 * index + 1], eight[4 * index + 3]),
                    );
                } else if for_partials {
                    let first = s.mul_int(eight[2 * index], minus_offset);
                    s.store_int(
                        &mut out[column..],
                        pair(s, first, s.mul_int(eight[2 * index + 1], minus_offset)),
                    );
                }
            }
        }
    });
    codes
}

/// Two `i16` in each lane.
#[inline(always)]
fn pair<S: Simd>(s: S, low: S::I32, high: S::I32) -> S::I32 {
    low & s.splat_int(0xFFFF) | s.shl(high, 16)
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
    let (factors, stream, codes) = split(layout, chunk);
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
        Scales::Multiples { offset, .. } => {
            let (factors, eighths) =
                (lanes_of(factors).as_chunks().0, wanted.start / 8..wanted.end.div_ceil(8));
            with_multiplier_shape!(layout, |BITS, SIDES| {
                multiples::<S, BITS, SIDES>(s, factors, stream, offset, eighths, out)
            });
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
    for eighth in eighths {
        let out = &mut out.as_chunks_mut::<8>().0[eighth];
        for column in (0..PANEL).step_by(S::LANES) {
            let eight = eight_multipliers::<S, BITS, SIDES>(s, stream, offset, eighth, column);
            eight_times!(|INDEX| {
                let factor = s.load_from(&wide[INDEX % SIDES], column);
                s.store_whole(&mut out[INDEX][column..], factor * s.to_float(eight[INDEX]));
            });
        }
    }
}

/// Extracts the multipliers from `8 * eighth` on, for a vector of columns.
#[inline(always)]
fn eight_multipliers<S: Simd, const BITS: usize, const SIDES: usize>(
    s: S,
    stream: &[WordRow],
    offset: i32,
    eighth: usize,
    column: usize,
) -> [S::I32; 8] {
    let words = &stream[eighth * BITS / 4..][..BITS.div_ceil(4)];
    let first = s.load_int_from(&words[0], column);
    let last = s.load_int_from(&words[words.len() - 1], column);
    // Each half has four multipliers in its lowest bits. Eight of six bits end within a word, so
    // the next eight start at its bit 16.
    let halves = match (BITS, eighth) {
        (4, _) => [first, s.shr(first, 16)],
        (6, 0) => [first, s.shr(first, 24) & s.splat_int(0xFF) | s.shl(last, 8)],
        (6, _) => [s.shr(first, 16) & s.splat_int(0xFFFF) | s.shl(last, 16), s.shr(last, 8)],
        _ => [first, last],
    };
    // Only scales without a minimum are signed.
    let offset = s.splat_int(if SIDES == 1 { offset } else { 0 });
    let mut eight = [first; 8];
    eight_times!(|INDEX| {
        let bits = s.shr(halves[INDEX / 4], (INDEX % 4 * BITS) as i32);
        eight[INDEX] = (bits & s.splat_int((1 << BITS) - 1)) - offset;
    });
    eight
}
