//! Cutting the rows of rounded activations into tiles, and the loops of one tile.
//!
//! ```text
//! for each group of the chunk, and each pass of as many vectors as the registers hold
//!     for each quad:  sums[row][vector] += codes[vector] . values[row]
//!     scale the sums, as a `Scaling` says
//! ```
//!
//! The float accumulators stay in L1, which leaves the registers to the integer ones. Integer sums
//! are exact, and floats are added in order of depth. So the result depends neither on the tile's
//! height nor on whether the codes were staged.

use tilewise_simd::{Dots, Extended, Simd, outline, with_dots};

use super::coding::{Codes, Coding, Staged, eight_times, quad};
use super::pass::has_partials;
use super::scales::DecodedChunk;
use super::{BlockPanel, GROUP, GROUPS, PanelRow, QUADS, RoundedChunk, WordRow};
use crate::prefetch::Stream;
use crate::{PANEL, Staging};

/// The height of a tile on codes that are staged as a byte each.
pub(super) const STAGED_ROWS: usize = 6;
/// From this many rows, unpacking the codes once is cheaper than in each tile.
const WORTH_STAGING: usize = 2 * STAGED_ROWS;
/// The tallest tile that unpacks its own codes.
const UNPACKING_ROWS: usize = 4;

/// How integer dot products become floats, which depends on how the activations were rounded.
pub(super) trait Scaling {
    /// The scales of a chunk of weights, in the form that [`tile`](Self::tile) takes.
    type Scales: 'static;
    /// Whether integer totals take registers beside the sums, where there are 32. If not, whatever
    /// a group needs until it is complete does.
    const KEEPS_TOTALS: bool;

    /// Decodes a chunk's scales, for a kernel that [has partials](has_partials) or does not.
    fn decode<'a>(
        b: &BlockPanel<'a>,
        for_partials: bool,
        spare: &'a mut [PanelRow],
    ) -> DecodedChunk<'a, Self::Scales>;

    /// Adds the products of one tile to `acc`, in passes of `VECTORS` vectors. It enters the tier
    /// itself, so that each implementation is a codegen unit of its own, and they compile in parallel.
    ///
    /// `b` is a reference because a copy would load two fields at once just after they were stored,
    /// which defeats store forwarding. The stall would be 2% of the time for one row.
    fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
        d: D,
        a: &[RoundedChunk; ROWS],
        b: &DecodedChunk<'_, Self::Scales>,
        acc: &mut [PanelRow; ROWS],
        ahead: &mut Stream,
    );
}

/// An instance of [`multiply`].
pub(super) type Kernel =
    fn(Extended, &[RoundedChunk], &BlockPanel<'_>, &mut [PanelRow], &mut Staging);

/// Adds the products of one chunk of each row to `c`.
pub(super) fn multiply<C: Coding, Z: Scaling>(
    dots: Extended,
    a: &[RoundedChunk],
    b: &BlockPanel<'_>,
    c: &mut [PanelRow],
    staging: &mut Staging,
) {
    with_dots!(dots, |d| multiply_on::<_, C, Z>(d, a, b, c, staging));
}

#[inline(always)]
fn multiply_on<D: Dots, C: Coding, Z: Scaling>(
    d: D,
    a: &[RoundedChunk],
    b: &BlockPanel<'_>,
    c: &mut [PanelRow],
    staging: &mut Staging,
) {
    let (staging, spare) = staging.split();
    let stream = &mut b.stream(advances(a.len()));
    let b = &Z::decode(b, const { has_partials::<D>(&C::CODES) }, spare);
    multiply_decoded::<D, C, Z>(d, a, b, c, staging, stream);
}

/// How often the tiles of `rows` advance their prefetch stream in one chunk. There may be up to two
/// more tiles, which then prefetch a little further.
#[inline]
pub(super) fn advances(rows: usize) -> usize {
    GROUPS * if rows < WORTH_STAGING { rows.div_ceil(UNPACKING_ROWS) } else { rows / STAGED_ROWS }
}

pub(super) fn multiply_decoded<D: Dots, C: Coding, Z: Scaling>(
    d: D,
    mut a: &[RoundedChunk],
    b: &DecodedChunk<'_, Z::Scales>,
    mut acc: &mut [PanelRow],
    staging: &mut [WordRow],
    ahead: &mut Stream,
) {
    if const { !<D::Tier>::IS_MINIMAL } && a.len() >= WORTH_STAGING {
        let staged = &DecodedChunk { codes: stage::<D, C>(d, b.codes, staging), ..*b };
        multiply_tiles::<D, Staged<C>, Z, STAGED_ROWS>(d, &mut a, staged, &mut acc, ahead);
    }
    multiply_tiles::<D, C, Z, UNPACKING_ROWS>(d, &mut a, b, &mut acc, ahead);
    if const { !<D::Tier>::IS_MINIMAL } {
        multiply_tiles::<D, C, Z, 2>(d, &mut a, b, &mut acc, ahead);
    }
    multiply_tiles::<D, C, Z, 1>(d, &mut a, b, &mut acc, ahead);
}

/// The codes as a byte each. For a unit that multiplies octets, every two quads are zipped.
fn stage<'a, D: Dots, C: Coding>(
    d: D,
    codes: &'a [WordRow],
    staging: &'a mut [WordRow],
) -> &'a [WordRow] {
    if const { C::CODES.bits == 8 && !D::HAS_OCTETS } {
        return codes;
    }
    let staging = &mut staging[..codes.len() / C::CODES.bits * QUADS];
    unpack::<D::Tier, C>(d.tier(), codes, staging);
    if const { D::HAS_OCTETS } {
        outline!(
            d,
            for [first, second] in staging.as_chunks_mut().0 {
                for column in (0..PANEL).step_by(D::Tier::LANES) {
                    let s = d.tier();
                    let zipped =
                        d.zip([s.load_int_from(first, column), s.load_int_from(second, column)]);
                    s.store_int(&mut first[column..], zipped[0]);
                    s.store_int(&mut second[column..], zipped[1]);
                }
            }
        );
    }
    staging
}

fn unpack<S: Simd, C: Coding>(s: S, codes: &[WordRow], bytes: &mut [WordRow]) {
    outline!(s, {
        for (group, bytes) in
            codes.chunks_exact(C::CODES.bits).zip(bytes.as_chunks_mut::<QUADS>().0)
        {
            for column in (0..PANEL).step_by(S::LANES) {
                eight_times!(|QUAD| {
                    let quad = quad::<S, C>(s, group, QUAD, column);
                    s.store_int(&mut bytes[QUAD][column..], quad);
                });
            }
        }
    });
}

/// Computes as many tiles of `ROWS` as there are rows for, and leaves the other rows.
#[inline(always)]
fn multiply_tiles<D: Dots, C: Coding, Z: Scaling, const ROWS: usize>(
    d: D,
    a: &mut &[RoundedChunk],
    b: &DecodedChunk<'_, Z::Scales>,
    acc: &mut &mut [PanelRow],
    ahead: &mut Stream,
) {
    let (a_tiles, a_left) = a.as_chunks::<ROWS>();
    let (acc_tiles, acc_left) = std::mem::take(acc).as_chunks_mut::<ROWS>();
    for (a, acc) in a_tiles.iter().zip(acc_tiles) {
        if const { vectors::<D, Z>(ROWS, &C::CODES) == 8 } {
            Z::tile::<D, C, ROWS, 8>(d, a, b, acc, ahead);
        } else if const { vectors::<D, Z>(ROWS, &C::CODES) == 4 } {
            Z::tile::<D, C, ROWS, 4>(d, a, b, acc, ahead);
        } else {
            Z::tile::<D, C, ROWS, 2>(d, a, b, acc, ahead);
        }
    }
    *a = a_left;
    *acc = acc_left;
}

/// The width of a pass in vectors: the most for which the accumulators and the operands fit in
/// registers. It is at least two, because one is slower than two with some spills.
const fn vectors<D: Dots, Z: Scaling>(rows: usize, codes: &Codes) -> usize {
    let kept = (codes.sub_block < GROUP) as usize + (D::NARROW && codes.largest > 15) as usize;
    let acc = 1 + if Z::KEEPS_TOTALS { (<D::Tier>::REGISTERS >= 32) as usize } else { kept };
    // Packed words stay in registers until their last quad is out.
    let operands = 1 + (codes.bits < 8) as usize + !codes.bits.is_power_of_two() as usize;
    let fitting = (<D::Tier>::REGISTERS - 4) / (rows * acc + operands);
    if fitting >= 8 && PANEL / <D::Tier>::LANES >= 8 {
        8
    } else if fitting >= 4 {
        4
    } else {
        2
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, zeroed_box};
    use tilewise_simd::{Emulation, Tier};

    use super::super::CHUNK;
    use super::super::by_chunk::ByChunk;
    use super::super::by_group::ByGroup;
    use super::super::coding::{Eight, NonLinear, Six};
    use super::super::scales::{Coefficients, Multipliers};
    use super::*;

    fn noise(index: usize) -> i32 {
        ((index as u64).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as i32
    }

    /// It makes up a decoded chunk, because packing one would link every format's kernels.
    fn check<C: Coding, Z: Scaling>(scales: &Z::Scales) {
        const ROWS: usize = 5;
        let Some(Tier::Portable(s)) = Tier::available().next() else { unreachable!() };
        let mut a = [RoundedChunk::default(); ROWS];
        for (row, a) in a.iter_mut().enumerate() {
            a.round(&std::array::from_fn(|index| noise(row * CHUNK + index) as f32), CHUNK);
        }
        let words = Vec::from_iter((0..GROUPS * C::CODES.bits * PANEL).map(noise));
        let b = &DecodedChunk { codes: cast_slice(&words), scales };
        let ahead = &mut Stream::beyond(cast_slice(&words), 1);
        let [mut vnni, mut sdot, mut i8mm] = [[[0.0; PANEL]; ROWS]; 3];
        multiply_decoded::<_, C, Z>(Emulation::<_, 0>(s), &a, b, &mut vnni, &mut [], ahead);
        multiply_decoded::<_, C, Z>(Emulation::<_, 128>(s), &a, b, &mut sdot, &mut [], ahead);
        multiply_decoded::<_, C, Z>(Emulation::<_, 0, true>(s), &a, b, &mut i8mm, &mut [], ahead);
        assert!(vnni == sdot && vnni == i8mm && vnni[ROWS - 1][0] != 0.0, "{:?}", C::CODES);
    }

    /// Only codes of eight bits meet the bias of `sdot`, and narrower ones must not.
    #[test]
    fn arms_products_give_the_bits_of_vnnis() {
        let small = |index| (noise(index) >> 26) | 1;
        let mut coefficients = zeroed_box::<Coefficients>();
        for (index, scale) in coefficients.as_flattened_mut().iter_mut().enumerate() {
            *scale = small(index) as f32;
        }
        let mut multipliers = zeroed_box::<Multipliers>();
        for (index, multiplier) in multipliers.of_scales.as_flattened_mut().iter_mut().enumerate() {
            *multiplier = small(index);
        }
        multipliers.factors = [[0.25; PANEL]; 2];
        check::<Eight, ByGroup>(&coefficients);
        check::<Six, ByGroup>(&coefficients);
        check::<NonLinear, ByChunk>(&multipliers);
        check::<Six, ByChunk>(&multipliers);
    }
}
