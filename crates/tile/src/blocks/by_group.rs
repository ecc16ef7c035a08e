//! Scaling dot products when every group of activations has a scale of its own.
//!
//! ```text
//! for each group:  acc += dot * the row's scale * the column's scale
//!                       + the row's total * the column's minimum
//! ```

use tilewise_simd::{Dots, Ints, Lanewise, Simd, outline};

use super::coding::{Codes, Coding, eight_times};
use super::integers::Scaling;
use super::pass::Pass;
use super::scales::{Coefficients, DecodedChunk};
use super::{BlockPanel, GROUP, GROUPS, PanelRow, QUADS, RoundedChunk};
use crate::prefetch::Stream;

type F32Vector<D> = <<D as Dots>::Tier as Lanewise>::F32;

pub(super) enum ByGroup {}

impl Scaling for ByGroup {
    type Scales = Coefficients;
    const KEEPS_TOTALS: bool = false;

    #[inline(always)]
    fn decode<'a>(b: &BlockPanel<'a>, _: bool, spare: &'a mut [PanelRow]) -> DecodedChunk<'a> {
        b.decode(spare)
    }

    #[inline(always)]
    fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
        d: D,
        a: &[RoundedChunk; ROWS],
        b: &DecodedChunk<'_>,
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
    b: DecodedChunk<'_>,
    acc: &mut [PanelRow; ROWS],
    ahead: &mut Stream,
) {
    let s = d.tier();
    let mut stream = *ahead;
    for (group, words) in b.codes.chunks_exact(C::CODES.bits).take(GROUPS).enumerate() {
        for index in 0..Pass::<D, C, ROWS, VECTORS>::COUNT {
            let mut pass = Pass::<D, C, ROWS, VECTORS>::new(d, a, group, index);
            let coefficients = &b.scales[pass.sub_block(0) * C::CODES.coefficient_count()..];
            let mut sums = GroupSums::<D, ROWS, VECTORS> {
                dots: [[s.splat_int(0); VECTORS]; ROWS],
                first_half: [[s.splat(0.0); VECTORS]; ROWS],
            };
            if const { C::CODES.bits == 8 && !C::IS_STAGED } {
                pass.add_bytes(words, &stream);
                sums.take::<C, { QUADS - 1 }>(&mut pass);
            } else {
                eight_times!(|QUAD| {
                    pass.prefetch(&stream, QUAD);
                    pass.add(words, QUAD);
                    if const { Pass::<D, C, ROWS, VECTORS>::is_full_after(QUAD) } {
                        sums.take::<C, QUAD>(&mut pass);
                    }
                    if const { has_halves(&C::CODES) && QUAD + 1 == QUADS / 2 } {
                        sums.finish_first_half(&pass, &coefficients[0]);
                    }
                });
            }
            sums.finish(&pass, coefficients, acc);
            stream.advance(Pass::<D, C, ROWS, VECTORS>::COUNT);
        }
    }
    *ahead = stream;
}

const fn has_halves(codes: &Codes) -> bool {
    codes.sub_block < GROUP
}

struct GroupSums<D: Dots, const ROWS: usize, const VECTORS: usize> {
    /// The sums of `(code - offset) * value` over the sub-block so far.
    dots: [[Ints<D>; VECTORS]; ROWS],
    /// If a group has two sub-blocks, the first one's dots times its scales.
    first_half: [[F32Vector<D>; VECTORS]; ROWS],
}

impl<D: Dots, const ROWS: usize, const VECTORS: usize> GroupSums<D, ROWS, VECTORS> {
    /// Takes the sums of a pass that has just added this quad, and starts them again.
    #[inline(always)]
    fn take<C: Coding, const QUAD: usize>(&mut self, pass: &mut Pass<'_, D, C, ROWS, VECTORS>) {
        let d = pass.d;
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let (sum, dots) = (pass.sum(row, vector), &mut self.dots[row][vector]);
                *dots = if const { !Pass::<D, C, ROWS, VECTORS>::HAS_PARTIALS } {
                    sum
                } else if const {
                    QUAD % (C::CODES.sub_block / 4) < Pass::<D, C, ROWS, VECTORS>::QUADS_PER_SUM
                } {
                    d.tier().splat_int(pass.offset_term(row, QUAD)) + d.widen(sum)
                } else {
                    *dots + d.widen(sum)
                };
            }
        }
        pass.start((QUAD + 1) % QUADS);
    }

    #[inline(always)]
    fn finish_first_half<C: Coding>(
        &mut self,
        pass: &Pass<'_, D, C, ROWS, VECTORS>,
        scales: &PanelRow,
    ) {
        let s = pass.d.tier();
        for vector in 0..VECTORS {
            let scales = s.load_from(scales, pass.column_of(vector));
            for row in 0..ROWS {
                self.first_half[row][vector] = s.to_float(self.dots[row][vector]) * scales;
            }
        }
    }

    /// Adds the group to `acc`. `coefficients` has each sub-block's scales, and its minima if any.
    #[inline(always)]
    fn finish<C: Coding>(
        &self,
        pass: &Pass<'_, D, C, ROWS, VECTORS>,
        coefficients: &[PanelRow],
        acc: &mut [PanelRow; ROWS],
    ) {
        let s = pass.d.tier();
        let coefficient_count = const { C::CODES.coefficient_count() };
        for row in 0..ROWS {
            let (a, group) = (&pass.a[row], pass.group);
            let (scale, total) = (a.scales[group], a.totals[group]);
            let half_sums = a.half_sums.as_chunks::<2>().0[group];
            for vector in 0..VECTORS {
                let column = pass.column_of(vector);
                let dots = s.to_float(self.dots[row][vector]);
                let mut sum = s.load_from(&acc[row], column);
                if const { has_halves(&C::CODES) } {
                    let scales = s.load_from(&coefficients[coefficient_count], column);
                    let mut both = s.mul_add(dots, scales, self.first_half[row][vector]);
                    for half in 0..if C::CODES.has_minimum { 2 } else { 0 } {
                        let minima = s.load_from(&coefficients[2 * half + 1], column);
                        both = s.mul_add(s.splat(half_sums[half].into()), minima, both);
                    }
                    sum = s.mul_add(both, s.splat(scale), sum);
                } else {
                    // The activations' scale is applied first, because MXFP4's power of two alone
                    // could overflow.
                    let scales = s.load_from(&coefficients[0], column);
                    sum = s.mul_add(dots * s.splat(scale), scales, sum);
                    if const { C::CODES.has_minimum } {
                        sum = s.mul_add(s.splat(total), s.load_from(&coefficients[1], column), sum);
                    }
                }
                s.store_whole(&mut acc[row][column..], sum);
            }
        }
    }
}
