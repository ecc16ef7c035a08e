//! Scaling dot products when a whole chunk of activations has one scale, for blocks of 256.
//!
//! A sub-block's scale is then an integer multiplier, so floats are needed only once in a chunk:
//!
//! ```text
//! for each sub-block:  total += dot * the column's multiplier
//! minima = Σ the sub-block's sum of values * the multiplier of the column's minimum
//! acc += (total * d + minima * dmin) * the row's scale
//! ```
//!
//! The largest total is Q6_K's, at 256 x 32 x 127 x 128 < 2^27.

use std::hint::black_box;

use tilewise_simd::{Dots, Ints, Lanewise, Simd, outline};

use super::coding::{Coding, eight_times};
use super::integers::Scaling;
use super::pass::Pass;
use super::scales::{DecodedChunk, Multipliers};
use super::{BlockPanel, CHUNK, GROUP, GROUPS, PanelRow, QUADS, RoundedChunk, WordRow};
use crate::prefetch::Stream;

pub(super) enum ByChunk {}

impl Scaling for ByChunk {
    type Scales = Multipliers;
    const KEEPS_TOTALS: bool = true;

    #[inline(always)]
    fn decode<'a>(
        b: &BlockPanel<'a>,
        for_partials: bool,
        spare: &'a mut [PanelRow],
    ) -> DecodedChunk<'a, Multipliers> {
        b.decode_multipliers(for_partials, spare)
    }

    #[inline(always)]
    fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
        d: D,
        a: &[RoundedChunk; ROWS],
        b: &DecodedChunk<'_, Multipliers>,
        acc: &mut [PanelRow; ROWS],
        ahead: &mut Stream,
    ) {
        outline!(d, add_products::<D, C, ROWS, VECTORS>(d, a, *b, acc, ahead));
    }
}

#[inline(always)]
fn add_products<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
    d: D,
    a: &[RoundedChunk; ROWS],
    b: DecodedChunk<'_, Multipliers>,
    acc: &mut [PanelRow; ROWS],
    ahead: &mut Stream,
) {
    let mut stream = *ahead;
    for index in 0..Pass::<D, C, ROWS, VECTORS>::COUNT {
        let mut totals = Totals::<D, ROWS, VECTORS>([[d.tier().splat_int(0); VECTORS]; ROWS]);
        for group in 0..GROUPS {
            let words = &b.codes[..GROUPS * C::CODES.bits][group * C::CODES.bits..];
            let mut pass = Pass::<D, C, ROWS, VECTORS>::new(d, a, group, index);
            eight_times!(|QUAD| {
                pass.prefetch(&stream, QUAD);
                pass.add(words, QUAD);
                if const { Pass::<D, C, ROWS, VECTORS>::is_full_after(QUAD) } {
                    totals.add(&pass, &b.scales.of_scales[pass.sub_block(QUAD)]);
                    pass.start((QUAD + 1) % QUADS);
                }
            });
            stream.advance(Pass::<D, C, ROWS, VECTORS>::COUNT);
        }
        totals.finish(&Pass::<D, C, ROWS, VECTORS>::new(d, a, 0, index), b.scales, acc);
    }
    *ahead = stream;
}

/// The integer sums of a pass's columns over a chunk.
struct Totals<D: Dots, const ROWS: usize, const VECTORS: usize>([[Ints<D>; VECTORS]; ROWS]);

impl<D: Dots, const ROWS: usize, const VECTORS: usize> Totals<D, ROWS, VECTORS> {
    #[inline(always)]
    fn add<C: Coding>(&mut self, pass: &Pass<'_, D, C, ROWS, VECTORS>, multipliers: &WordRow) {
        let s = pass.d.tier();
        if const { D::Tier::REGISTERS < 32 && ROWS * VECTORS > 4 } {
            // The registers cannot hold the totals too, so this keeps them in memory. Otherwise the
            // compiler spills the busier sums, or stores each total twice.
            black_box(&mut *self);
        }
        for vector in 0..VECTORS {
            let column = pass.column_of(vector);
            let multipliers = s.load_int_from(multipliers, column);
            for row in 0..ROWS {
                // The instruction that widens partials multiplies them at no cost.
                let scaled = match const { Pass::<D, C, ROWS, VECTORS>::HAS_PARTIALS } {
                    true => s.dot_pairs(pass.sum(row, vector), multipliers),
                    false => s.mul_int(pass.sum(row, vector), multipliers),
                };
                self.0[row][vector] = s.barrier_int(self.0[row][vector] + scaled);
            }
        }
    }

    /// Adds the chunk to `acc`.
    #[inline(always)]
    fn finish<C: Coding>(
        &self,
        pass: &Pass<'_, D, C, ROWS, VECTORS>,
        b: &Multipliers,
        acc: &mut [PanelRow; ROWS],
    ) {
        let (d, s, a) = (pass.d, pass.d.tier(), pass.a);
        let has_corrections = const { C::CODES.has_minimum || Pass::<D, C, 1, 1>::HAS_PARTIALS };
        let pairs = if has_corrections { const { CHUNK / C::CODES.sub_block / 2 } } else { 0 };
        for vector in 0..VECTORS {
            let column = pass.column_of(vector);
            let mut corrections = [s.splat_int(0); ROWS];
            for pair in 0..pairs {
                let multipliers = s.load_int_from(&b.of_sums[pair], column);
                for row in 0..ROWS {
                    let sums = if const { C::CODES.sub_block < GROUP } {
                        &a[row].half_sums[..]
                    } else {
                        &a[row].sums
                    };
                    let sums = s.splat_int(bytemuck::cast(sums.as_chunks::<2>().0[pair]));
                    corrections[row] = d.add_pairs(corrections[row], sums, multipliers);
                }
            }
            let [scale, minimum] =
                [s.load_from(&b.factors[0], column), s.load_from(&b.factors[1], column)];
            for row in 0..ROWS {
                let total = self.0[row][vector];
                let sum = match const { C::CODES.has_minimum } {
                    true => {
                        s.mul_add(s.to_float(corrections[row]), minimum, s.to_float(total) * scale)
                    }
                    false => s.to_float(total + corrections[row]) * scale,
                };
                let sum = s.mul_add(sum, s.splat(a[row].scales[0]), s.load_from(&acc[row], column));
                s.store_whole(&mut acc[row][column..], sum);
            }
        }
    }
}
