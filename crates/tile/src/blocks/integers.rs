//! Cutting the rows of rounded activations into tiles, and the loops of one tile.
//!
//! ```text
//! for each group of the chunk
//!     for each pass, of as many vectors as the registers hold
//!         for each quad:  dots[row][vector] += codes[vector] . values[row]
//!         sums[row][vector] += dots * the row's scale * the column's scale
//!                              + the row's total * the column's minimum
//! ```
//!
//! The float sums stay in the first-level cache, which leaves the registers to the integers. Each
//! takes its groups one by one in order, so its bits depend on neither the height nor the staging.

use tilewise_simd::{Dots, Simd};

use super::coding::{Codes, Coding, Staged, eight_times, quad};
use super::pass::Pass;
use super::rounding::RoundedChunk;
use super::scales::Weights;
use super::{GROUP, GROUPS, Plane, QUADS, Row};
use crate::fetch::Stream;
use crate::{PANEL, TILE_ROWS};

/// From this many rows, unpacking the codes once is cheaper than in each tile.
const WORTH_STAGING: usize = 2 * TILE_ROWS;
/// The tallest tile that unpacks its own codes.
const UNPACKING_ROWS: usize = 4;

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
                eight_times!(|QUAD| {
                    s.store_int(
                        &mut staged[QUAD][column..],
                        quad::<S, C>(s, group, const { C::CODES.parts(QUAD) }, column),
                    );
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
                } else {
                    tile::<D, C, ROWS, 2>(d, a, b, sums, ahead);
                }
            },
        );
    }
    *a = a_left;
    *sums = sums_left;
}

/// The vectors in a pass: the most whose sums fit in the registers beside their operands. Fewer
/// than two are slower than spilling.
const fn vectors<D: Dots>(rows: usize, codes: &Codes) -> usize {
    let sums = 1 + (codes.span < GROUP) as usize + (D::NARROW && codes.largest > 15) as usize;
    // Packed words stay in registers until their last quad is out.
    let operands = 1 + (codes.bits < 8) as usize + !codes.bits.is_power_of_two() as usize;
    let fitting = (<D::Tier>::REGISTERS - 4) / (rows * sums + operands);
    if fitting >= 8 && PANEL / <D::Tier>::LANES >= 8 {
        8
    } else if fitting >= 4 {
        4
    } else {
        2
    }
}

#[inline(always)]
fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
    d: D,
    a: &[RoundedChunk; ROWS],
    b: Weights<'_>,
    sums: &mut [Row; ROWS],
    ahead: &mut Stream,
) {
    let passes = PANEL / (VECTORS * <D::Tier>::LANES);
    let per_group = const { GROUP / C::CODES.span * C::CODES.sides() };
    // A group is four lines for each bit of a code, and there are at least two staged tiles.
    let fetches = (4 * C::STORED_BITS).div_ceil(passes * if ROWS == TILE_ROWS { 2 } else { 1 });
    let mut stream = *ahead;

    for (group, words) in b.codes.chunks_exact(C::CODES.bits).take(GROUPS).enumerate() {
        let coefficients = &b.coefficients[group * per_group..][..per_group];
        for index in 0..passes {
            let column = index * PANEL / passes;
            let mut pass = Pass::<D, C, ROWS, VECTORS>::new(d, a, group, column);
            eight_times!(|QUAD| {
                let fetched = |quads: usize| index * fetches + quads * fetches / QUADS;
                stream.fetch(fetched(QUAD)..fetched(QUAD + 1));
                pass.add::<QUAD>(words);
                if const { 4 * QUAD + 4 == C::CODES.span && C::CODES.span < GROUP } {
                    pass.finish_first_half(&coefficients[0]);
                }
            });
            pass.finish(coefficients, sums);
        }
        stream.advance();
    }
    *ahead = stream;
}
