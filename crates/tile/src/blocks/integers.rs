//! Cutting the rows of rounded activations into tiles, and the loops of one tile.
//!
//! ```text
//! for each group of the chunk
//!     for each pass, of as many vectors as the registers hold
//!         for each quad:  dots[row][vector] += codes[vector] . values[row]
//!         acc[row][vector] += dots * the row's scale * the column's scale
//!                              + the row's total * the column's minimum
//! ```
//!
//! The float accumulators stay in L1, which leaves the registers to the integer ones. Each adds its
//! groups one by one in order, so the result depends neither on the tile's height nor on whether
//! the codes were staged.

use tilewise_simd::{Dots, Extended, Simd, outline, with_dots};

use super::coding::{Codes, Coding, Unpacked, eight_times, quad};
use super::pass::Pass;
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

/// Adds the products of one chunk of each row to `c`.
pub(super) fn multiply<C: Coding>(
    dots: Extended,
    a: &[RoundedChunk],
    b: &BlockPanel<'_>,
    c: &mut [PanelRow],
    staging: &mut Staging,
) {
    // There may be up to two more tiles, which then prefetch a little further.
    let tiles = if a.len() < WORTH_STAGING {
        a.len().div_ceil(UNPACKING_ROWS)
    } else {
        a.len() / STAGED_ROWS
    };
    let (staging, spare) = staging.split();
    let (stream, b) = (&mut b.stream(GROUPS * tiles), b.decode(spare));
    with_dots!(dots, |d| multiply_decoded::<_, C>(d, a, b, c, staging, stream));
}

fn multiply_decoded<D: Dots, C: Coding>(
    d: D,
    mut a: &[RoundedChunk],
    b: DecodedChunk<'_>,
    mut acc: &mut [PanelRow],
    staging: &mut [WordRow],
    ahead: &mut Stream,
) {
    if const { !<D::Tier>::IS_MINIMAL } && a.len() >= WORTH_STAGING {
        let staged = DecodedChunk { codes: stage::<D::Tier, C>(d.tier(), b.codes, staging), ..b };
        multiply_tiles::<D, Unpacked<C>, STAGED_ROWS>(d, &mut a, staged, &mut acc, ahead);
    }
    multiply_tiles::<D, C, UNPACKING_ROWS>(d, &mut a, b, &mut acc, ahead);
    if const { !<D::Tier>::IS_MINIMAL } {
        multiply_tiles::<D, C, 2>(d, &mut a, b, &mut acc, ahead);
    }
    multiply_tiles::<D, C, 1>(d, &mut a, b, &mut acc, ahead);
}

/// The codes as a byte each.
fn stage<'a, S: Simd, C: Coding>(
    s: S,
    codes: &'a [WordRow],
    staging: &'a mut [WordRow],
) -> &'a [WordRow] {
    if const { C::CODES.bits == 8 } {
        return codes;
    }
    let groups = codes.chunks_exact(C::CODES.bits);
    let staging = &mut staging[..groups.len() * QUADS];
    outline!(s, {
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
fn multiply_tiles<D: Dots, C: Coding, const ROWS: usize>(
    d: D,
    a: &mut &[RoundedChunk],
    b: DecodedChunk<'_>,
    acc: &mut &mut [PanelRow],
    ahead: &mut Stream,
) {
    let (a_tiles, a_left) = a.as_chunks::<ROWS>();
    let (acc_tiles, acc_left) = std::mem::take(acc).as_chunks_mut::<ROWS>();
    for (a, acc) in a_tiles.iter().zip(acc_tiles) {
        outline!(d, {
            if const { vectors::<D>(ROWS, &C::CODES) == 8 } {
                tile::<D, C, ROWS, 8>(d, a, b, acc, ahead);
            } else if const { vectors::<D>(ROWS, &C::CODES) == 4 } {
                tile::<D, C, ROWS, 4>(d, a, b, acc, ahead);
            } else {
                tile::<D, C, ROWS, 2>(d, a, b, acc, ahead);
            }
        });
    }
    *a = a_left;
    *acc = acc_left;
}

/// The width of a pass in vectors: the most for which the accumulators and the operands fit in
/// registers. It is at least two, because one is slower than two with some spills.
const fn vectors<D: Dots>(rows: usize, codes: &Codes) -> usize {
    let acc = 1 + (codes.sub_block < GROUP) as usize + (D::NARROW && codes.largest > 15) as usize;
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

#[inline(always)]
fn tile<D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>(
    d: D,
    a: &[RoundedChunk; ROWS],
    b: DecodedChunk<'_>,
    acc: &mut [PanelRow; ROWS],
    ahead: &mut Stream,
) {
    let passes = PANEL / (VECTORS * <D::Tier>::LANES);
    let per_group = const { GROUP / C::CODES.sub_block * C::CODES.coefficient_count() };
    // A group of a panel takes four cache lines for each bit of a code. Those prefetches are
    // divided among the passes, and among the two or more tiles that share staged codes.
    let prefetches =
        (4 * C::STORED_BITS).div_ceil(passes * if ROWS == STAGED_ROWS { 2 } else { 1 });
    let mut stream = *ahead;

    for (group, words) in b.codes.chunks_exact(C::CODES.bits).take(GROUPS).enumerate() {
        let coefficients = &b.coefficients[group * per_group..][..per_group];
        for index in 0..passes {
            let column = index * PANEL / passes;
            let mut pass = Pass::<D, C, ROWS, VECTORS>::new(d, a, group, column);
            eight_times!(|QUAD| {
                let prefetched = |quads: usize| index * prefetches + quads * prefetches / QUADS;
                stream.prefetch(prefetched(QUAD)..prefetched(QUAD + 1));
                pass.add::<QUAD>(words);
                if const { 4 * QUAD + 4 == C::CODES.sub_block && C::CODES.sub_block < GROUP } {
                    pass.finish_first_half(&coefficients[0]);
                }
            });
            pass.finish(coefficients, acc);
        }
        stream.advance();
    }
    *ahead = stream;
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut, zeroed_box};
    use tilewise_dtypes::BlockFormat;
    use tilewise_simd::{Emulation, Tier};

    use super::super::coding::{Eight, NonLinear, Six};
    use super::super::{BlockSpec, CHUNK};
    use super::*;

    /// Scales come out positive and small, so that no sum is NaN.
    fn noise(len: usize) -> Vec<u8> {
        let hash = |i: u64| ((i * i).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
        (0..len as u64).map(|i| hash(i) & 0xBB).collect()
    }

    fn check<C: Coding>(format: BlockFormat) {
        const ROWS: usize = 19;
        let Some(Tier::Portable(s)) = Tier::available().next() else { unreachable!() };
        let mut a = [RoundedChunk::default(); ROWS];
        for (a, bytes) in a.iter_mut().zip(noise(ROWS * CHUNK).chunks(CHUNK)) {
            a.round(&Vec::from_iter(bytes.iter().map(|&byte| f32::from(byte) - 90.0)));
        }
        let (spec, staging) = (BlockSpec::of(format).unwrap(), &mut *zeroed_box::<Staging>());
        let mut words = vec![0_i32; PANEL * spec.column_bytes(CHUNK) / 4];
        let blocks = noise(PANEL * spec.file_bytes(CHUNK));
        spec.pack_panel(
            CHUNK,
            blocks.chunks(spec.file_bytes(CHUNK)),
            cast_slice_mut(&mut words),
            staging,
        );
        let panel = BlockPanel::new(spec, cast_slice(&words), [CHUNK, PANEL]);
        let (staging, spare) = staging.split();
        let (stream, b) = (&mut panel.stream(1), panel.decode(spare));
        let [mut unsigned, mut signed] = [[[0.0; PANEL]; ROWS]; 2];
        multiply_decoded::<_, C>(Emulation::<_, 0>(s), &a, b, &mut unsigned, staging, stream);
        multiply_decoded::<_, C>(Emulation::<_, 128>(s), &a, b, &mut signed, staging, stream);
        assert!(unsigned == signed && signed[ROWS - 1][0] != 0.0, "{format}");
    }

    /// Only codes of eight bits meet the bias, and narrower ones must not.
    #[test]
    fn arms_signed_dot_product_gives_the_bits_of_vnnis_unsigned_one() {
        check::<Eight>(BlockFormat::Q8_0);
        check::<NonLinear>(BlockFormat::IQ4_XS);
        check::<Six>(BlockFormat::Q6_K);
    }
}
