//! The register tile for rounded activations.
//!
//! ```text
//! for each group of the chunk
//!     for each pass, of as many vectors as the registers hold
//!         for each span:  dots[row][vector]  = the exact sum of (code - offset) * value
//!                         sums[row][vector] += dots * the row's scale * the column's scale
//!                                              + the row's total * the column's minimum
//! ```
//!
//! The float sums stay in the first-level cache, which leaves the registers to the integers. Each
//! takes its spans one by one in order, so its bits depend on neither the height nor the staging.

use tilewise_simd::{Dots, Ints, Lanewise, Simd};

use super::coding::{Codes, Coding, Staged, each_quad, quad};
use super::rounding::{RoundedChunk, RoundedGroup};
use super::scales::Coefficients;
use super::{GROUP, GROUPS, Plane, QUADS};
use crate::fetch::Stream;
use crate::{PANEL, TILE_ROWS};

/// From this many rows, unpacking the codes once is cheaper than in each tile.
const WORTH_STAGING: usize = 2 * TILE_ROWS;
/// The tallest tile that unpacks its own codes.
const UNPACKING_ROWS: usize = 4;

type Row = [f32; PANEL];

/// One chunk of a panel, ready to multiply.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub(super) codes: &'a [Plane],
    pub(super) coefficients: &'a Coefficients,
}

/// The tiles that [`multiply`] makes of so many rows, or a few less.
pub(super) fn tiles(rows: usize) -> usize {
    if rows < WORTH_STAGING { rows.div_ceil(UNPACKING_ROWS) } else { rows / TILE_ROWS }
}

/// Adds the products of one chunk of each row to `sums`.
pub(super) fn multiply<D: Dots, C: Coding>(
    d: D,
    mut a: &[RoundedChunk],
    b: Weights<'_>,
    mut sums: &mut [Row],
    staging: &mut [Plane],
    ahead: &mut Stream,
) {
    if a.len() >= WORTH_STAGING {
        let staged = Weights { codes: stage::<D::Tier, C>(d.tier(), b.codes, staging), ..b };
        take_tiles::<D, Staged<C>, TILE_ROWS>(d, &mut a, staged, &mut sums, ahead);
    }
    take_tiles::<D, C, UNPACKING_ROWS>(d, &mut a, b, &mut sums, ahead);
    take_tiles::<D, C, 2>(d, &mut a, b, &mut sums, ahead);
    take_tiles::<D, C, 1>(d, &mut a, b, &mut sums, ahead);
}

/// The codes as a byte each.
fn stage<'a, S: Simd, C: Coding>(
    s: S,
    codes: &'a [Plane],
    staging: &'a mut [Plane],
) -> &'a [Plane] {
    if const { C::CODES.bits == 8 } {
        return codes;
    }
    let groups = codes.chunks_exact(C::CODES.bits);
    let staging = &mut staging[..groups.len() * QUADS];
    tilewise_simd::outline!(s, {
        for (group, staged) in groups.zip(staging.as_chunks_mut::<QUADS>().0) {
            for column in (0..PANEL).step_by(S::LANES) {
                each_quad!(|QUAD| {
                    s.store_int(&mut staged[QUAD][column..], quad::<S, C>(s, group, QUAD, column));
                });
            }
        }
    });
    staging
}

/// Computes as many tiles of `ROWS` as there are rows for, and leaves the other rows.
#[inline(always)]
fn take_tiles<D: Dots, C: Coding, const ROWS: usize>(
    d: D,
    a: &mut &[RoundedChunk],
    b: Weights<'_>,
    sums: &mut &mut [Row],
    ahead: &mut Stream,
) {
    let (a_tiles, a_left) = a.as_chunks::<ROWS>();
    let (sum_tiles, sums_left) = std::mem::take(sums).as_chunks_mut::<ROWS>();
    for (a, sums) in a_tiles.iter().zip(sum_tiles) {
        d.run(
            #[inline(always)]
            || {
                if const { vectors::<D>(ROWS, &C::CODES) == 8 } {
                    tile::<D, C, ROWS, 8>(d, a, b, sums, ahead);
                } else if const { vectors::<D>(ROWS, &C::CODES) == 4 } {
                    tile::<D, C, ROWS, 4>(d, a, b, sums, ahead);
                } else if const { vectors::<D>(ROWS, &C::CODES) == 2 } {
                    tile::<D, C, ROWS, 2>(d, a, b, sums, ahead);
                } else {
                    tile::<D, C, ROWS, 1>(d, a, b, sums, ahead);
                }
            },
        );
    }
    *a = a_left;
    *sums = sums_left;
}

/// The vectors in a pass: the most whose sums and operands fit in the registers.
const fn vectors<D: Dots>(rows: usize, codes: &Codes) -> usize {
    let is_wide = codes.largest >= 128;
    let has_two_sums = D::NARROW && !is_wide && quads_per_partial::<D>(codes) < 4;
    let per_vector = rows * (1 + has_two_sums as usize) + 1 + (D::NARROW && is_wide) as usize;
    let spare = 2 + (codes.bits < 8) as usize + (D::NARROW && is_wide) as usize;
    let fitting = (<D::Tier>::REGISTERS - spare) / per_vector;
    let widest = if PANEL / <D::Tier>::LANES < 8 { PANEL / <D::Tier>::LANES } else { 8 };
    if fitting >= widest { widest } else { 1 << (fitting | 1).ilog2() }
}

/// How many quads a partial sum takes before it must be widened.
const fn quads_per_partial<D: Dots>(codes: &Codes) -> usize {
    let safe = i16::MAX as usize / (2 * 127 * codes.largest as usize);
    if D::NARROW && safe > 0 && safe < codes.span / 4 { 1 << safe.ilog2() } else { codes.span / 4 }
}

#[inline(always)]
fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
    d: D,
    a: &[RoundedChunk; ROWS],
    b: Weights<'_>,
    sums: &mut [Row; ROWS],
    ahead: &mut Stream,
) {
    let columns = VECTORS * <D::Tier>::LANES;
    let per_group = const { GROUP / C::CODES.span * (1 + C::CODES.has_minimum as usize) };
    // A group is four lines for each bit of a code, and up to four of scales.
    let lines = (4 * C::STORED_BITS + 4).div_ceil(if ROWS == TILE_ROWS { 2 } else { 1 });
    let fetches = lines.div_ceil(QUADS * PANEL / columns);
    let mut fetcher = ahead.take(GROUPS * QUADS * PANEL / columns * fetches);

    for (group, words) in b.codes.chunks_exact(C::CODES.bits).take(GROUPS).enumerate() {
        let coefficients = &b.coefficients[group * per_group..][..per_group];
        for pass in 0..PANEL / columns {
            let s = d.tier();
            let zeros = [[s.splat_int(0); VECTORS]; ROWS];
            let mut pass = Pass::<D, C, ROWS, VECTORS> {
                d,
                a,
                group,
                column: pass * columns,
                dots: zeros,
                partials: zeros,
                coding: std::marker::PhantomData,
            };
            each_quad!(|DONE| {
                if const { (4 * DONE).is_multiple_of(C::CODES.span) } {
                    pass.start_span(DONE / 4);
                }
                fetcher.fetch(fetches);
                // Within one span, the quads that share a word come together.
                pass.add(
                    words,
                    if C::CODES.span == GROUP { [0, 4, 2, 6, 1, 5, 3, 7][DONE] } else { DONE },
                );
                if const { D::NARROW && (DONE + 1).is_multiple_of(quads_per_partial::<D>(&C::CODES)) }
                {
                    pass.widen();
                }
                if const { (4 * DONE + 4).is_multiple_of(C::CODES.span) } {
                    pass.finish_span(4 * DONE / C::CODES.span, coefficients, sums);
                }
            });
        }
    }
}

/// The integer sums of some columns over one group.
struct Pass<'a, D: Dots, C, const ROWS: usize, const VECTORS: usize> {
    d: D,
    a: &'a [RoundedChunk; ROWS],
    group: usize,
    column: usize,
    dots: [[Ints<D>; VECTORS]; ROWS],
    /// Where products go first, if the instruction adds them as `i16`.
    partials: [[Ints<D>; VECTORS]; ROWS],
    coding: std::marker::PhantomData<C>,
}

impl<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize> Pass<'_, D, C, ROWS, VECTORS> {
    const IS_WIDE: bool = C::CODES.largest >= 128;
    /// What the products leave to be taken off each code.
    const OFFSET: i32 = C::CODES.offset - if Self::IS_WIDE { D::BIAS } else { 0 };

    #[inline(always)]
    fn activations(&self, row: usize) -> &RoundedGroup {
        &self.a[row].0[self.group]
    }

    /// Starts each row at its offsets, so that they cost nothing later.
    #[inline(always)]
    fn start_span(&mut self, half: usize) {
        for row in 0..ROWS {
            let [first, second] = self.activations(row).half_sums;
            let sum = if C::CODES.span == GROUP { first + second } else { [first, second][half] };
            self.dots[row] = [self.d.tier().splat_int(-Self::OFFSET * i32::from(sum)); VECTORS];
        }
    }

    #[inline(always)]
    fn add(&mut self, words: &[Plane], index: usize) {
        let d = self.d;
        let s = d.tier();
        let mut codes = [s.splat_int(0); VECTORS];
        for vector in 0..VECTORS {
            codes[vector] = quad::<_, C>(s, words, index, self.column + vector * <D::Tier>::LANES);
        }
        for row in 0..ROWS {
            let [a, b, c, e] = self.activations(row).values.as_chunks::<4>().0[index];
            let values = s.splat_int(i32::from_le_bytes([a as u8, b as u8, c as u8, e as u8]));
            for vector in 0..VECTORS {
                let dot = &mut self.dots[row][vector];
                let partial = &mut self.partials[row][vector];
                if const { Self::IS_WIDE } {
                    *dot = s.settle_int(d.add_quads(*dot, codes[vector], values));
                } else if const { D::NARROW } {
                    *partial = s.settle_int(d.add_small_quads(*partial, codes[vector], values));
                } else {
                    *dot = s.settle_int(d.add_small_quads(*dot, codes[vector], values));
                }
            }
        }
    }

    #[inline(always)]
    fn widen(&mut self) {
        if const { Self::IS_WIDE } {
            return;
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let partial = &mut self.partials[row][vector];
                self.dots[row][vector] = self.dots[row][vector] + self.d.widen(*partial);
                *partial = self.d.tier().splat_int(0);
            }
        }
    }

    #[inline(always)]
    fn finish_span(&self, span: usize, coefficients: &[Row], sums: &mut [Row; ROWS]) {
        let s = self.d.tier();
        let sides = 1 + usize::from(C::CODES.has_minimum);
        for row in 0..ROWS {
            let &RoundedGroup { scale, total, half_sums, .. } = self.activations(row);
            let total =
                if C::CODES.span == GROUP { total } else { f32::from(half_sums[span]) * scale };
            for vector in 0..VECTORS {
                let column = self.column + vector * <D::Tier>::LANES;
                let scaled = s.to_float(self.dots[row][vector]) * s.splat(scale);
                let scales = s.load_whole(&coefficients[span * sides][column..]);
                let mut sum = s.mul_add(scaled, scales, s.load_whole(&sums[row][column..]));
                if const { C::CODES.has_minimum } {
                    let minima = s.load_whole(&coefficients[span * sides + 1][column..]);
                    sum = s.mul_add(s.splat(total), minima, sum);
                }
                s.store_whole(&mut sums[row][column..], sum);
            }
        }
    }
}
