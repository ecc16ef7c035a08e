//! The accumulators of one pass: the exact integer dot products of some columns over one group, and
//! their scaling to floats.

use std::marker::PhantomData;

use tilewise_simd::{Dots, Ints, Lanewise, Simd};

use super::coding::{Codes, Coding, quad};
use super::rounding::{RoundedChunk, RoundedGroup};
use super::{GROUP, GROUPS, PanelRow, WordRow};

type F32Vector<D> = <<D as Dots>::Tier as Lanewise>::F32;

pub(super) struct Pass<'a, D: Dots, C, const ROWS: usize, const VECTORS: usize> {
    d: D,
    a: [&'a RoundedGroup; ROWS],
    column: usize,
    /// The sums of `(code - offset) * value` over the sub-block so far.
    dots: [[Ints<D>; VECTORS]; ROWS],
    /// `vpmaddubsw` gives `i16` lanes. Its results are added here for as long as they cannot
    /// overflow, and are then widened into `dots`.
    partials: [[Ints<D>; VECTORS]; ROWS],
    /// If a group has two sub-blocks, the first one's dots times its scales.
    first_half: [[F32Vector<D>; VECTORS]; ROWS],
    coding: PhantomData<C>,
}

/// How many quads a partial sum takes before it must be widened.
const fn quads_per_partial<D: Dots>(codes: &Codes) -> usize {
    let safe = i16::MAX as usize / (2 * 127 * codes.largest as usize);
    if D::NARROW && safe > 0 && safe < codes.sub_block / 4 {
        1 << safe.ilog2()
    } else {
        codes.sub_block / 4
    }
}

impl<'a, D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>
    Pass<'a, D, C, ROWS, VECTORS>
{
    const HAS_HALVES: bool = C::CODES.sub_block < GROUP;
    const HAS_PARTIALS: bool = D::NARROW && !C::CODES.is_wide();
    /// The offset that is still to be subtracted from each code, after any bias of the instruction.
    const OFFSET: i32 = C::CODES.offset - if C::CODES.is_wide() { D::BIAS } else { 0 };

    #[inline(always)]
    pub(super) fn new(d: D, a: &'a [RoundedChunk; ROWS], group: usize, column: usize) -> Self {
        let s = d.tier();
        let zeros = [[s.splat_int(0); VECTORS]; ROWS];
        let first_half = [[s.splat(0.0); VECTORS]; ROWS];
        let mut pass = Self {
            d,
            a: a.each_ref().map(|chunk| &chunk.0[group % GROUPS]),
            column,
            dots: zeros,
            partials: zeros,
            first_half,
            coding: PhantomData,
        };
        pass.start_sub_block(0);
        pass
    }

    /// Adds the products of one quad of the group whose codes are `words`.
    #[inline(always)]
    pub(super) fn add<const QUAD: usize>(&mut self, words: &[WordRow]) {
        let d = self.d;
        let s = d.tier();
        let mut codes = [s.splat_int(0); VECTORS];
        for vector in 0..VECTORS {
            codes[vector] =
                quad::<_, C>(s, words, const { C::CODES.parts(QUAD) }, self.column_of(vector));
        }
        for row in 0..ROWS {
            let values = s.splat_int(self.a[row].quads[QUAD]);
            for vector in 0..VECTORS {
                let dot = &mut self.dots[row][vector];
                let partial = &mut self.partials[row][vector];
                if const { C::CODES.is_wide() } {
                    *dot = s.barrier_int(d.add_quads(*dot, codes[vector], values));
                } else if const { !Self::HAS_PARTIALS } {
                    *dot = s.barrier_int(d.add_small_quads(*dot, codes[vector], values));
                } else {
                    *partial = s.barrier_int(d.add_small_quads(*partial, codes[vector], values));
                }
            }
        }
        if const { Self::HAS_PARTIALS && (QUAD + 1).is_multiple_of(quads_per_partial::<D>(&C::CODES)) }
        {
            self.widen();
        }
    }

    /// Adds `partials` to `dots`. Inside the loop of `add`, this would make that loop too large for
    /// the compiler to unroll.
    #[inline(always)]
    fn widen(&mut self) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let partial = &mut self.partials[row][vector];
                self.dots[row][vector] = self.dots[row][vector] + self.d.widen(*partial);
                *partial = self.d.tier().splat_int(0);
            }
        }
    }

    #[inline(always)]
    pub(super) fn finish_first_half(&mut self, scales: &PanelRow) {
        let s = self.d.tier();
        for vector in 0..VECTORS {
            let scales = s.load_from(scales, self.column_of(vector));
            for row in 0..ROWS {
                self.first_half[row][vector] = s.to_float(self.dots[row][vector]) * scales;
            }
        }
        self.start_sub_block(1);
    }

    /// Adds the group to `acc`. `coefficients` has each sub-block's scales, and its minima if any.
    #[inline(always)]
    pub(super) fn finish(&self, coefficients: &[PanelRow], acc: &mut [PanelRow; ROWS]) {
        let s = self.d.tier();
        let coefficient_count = const { C::CODES.coefficient_count() };
        for row in 0..ROWS {
            let &RoundedGroup { scale, total, half_sums, .. } = self.a[row];
            for vector in 0..VECTORS {
                let column = self.column_of(vector);
                let dots = s.to_float(self.dots[row][vector]);
                let mut sum = s.load_from(&acc[row], column);
                if const { Self::HAS_HALVES } {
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

    /// Since Σ (code - offset) * value = Σ code * value - offset * Σ value, each accumulator starts
    /// at the second term, and the inner loop can ignore the offset.
    #[inline(always)]
    fn start_sub_block(&mut self, half: usize) {
        for row in 0..ROWS {
            let sums = self.a[row].half_sums;
            let sum = if Self::HAS_HALVES { sums[half] } else { sums[0] + sums[1] };
            self.dots[row] = [self.d.tier().splat_int(-Self::OFFSET * i32::from(sum)); VECTORS];
        }
    }

    #[inline(always)]
    fn column_of(&self, vector: usize) -> usize {
        self.column + vector * <D::Tier>::LANES
    }
}
