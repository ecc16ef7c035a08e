//! Plain `i8` weights times activations that are rounded to bytes.
//!
//! Each block of the weights is interleaved into quads. It is then a chunk of Q8_0 whose scales are
//! all 1, and takes that format's kernel. The scales of the columns are the epilogue's.

use bytemuck::{cast_slice_mut, try_from_bytes};
use tilewise_simd::{Extended, Simd, dispatch, with_dots};
use tilewise_strided::MatRef;

use super::by_group::ByGroup;
use super::coding::Eight;
use super::integers::{advances, multiply_decoded};
use super::product::start_part;
use super::rounding::round_rows;
use super::scales::DecodedChunk;
use super::{GROUP, IntegerBlocks, QUADS, RoundedChunk, WordRow};
use crate::prefetch::Stream;
use crate::{Blocking, Extent, Operands, PANEL, Product};

/// Activations that are rounded to bytes, with a scale for every 32, times a packed matrix of `i8`.
#[derive(Clone, Copy, Debug)]
pub struct Int8Quads(pub(crate) Extended);

impl Product for Int8Quads {
    type PackedA = RoundedChunk;
    type Accumulator = f32;
    type B<'a> = MatRef<'a>;
    const BLOCKING: Blocking = IntegerBlocks::BLOCKING;

    fn pack_a(self, a: MatRef<'_>, _: &[f32], packed: &mut [RoundedChunk], stride: usize) {
        round_rows(a, GROUP, packed, stride);
    }

    fn multiply(self, parts: &[Extent], Operands { a, b, c, staging, .. }: Operands<'_, '_, Self>) {
        let (staging, spare) = staging.split::<i32, f32>();
        let (scales, codes) = spare.split_first_chunk_mut().expect("staging has the rows");
        let groups = b.shape()[0].div_ceil(GROUP);
        let codes = &mut cast_slice_mut(codes)[..groups * QUADS];
        let bytes = b.as_contiguous().expect("only packed matrices have scales");
        // Under few rows, interleaving takes most of the time, so it has the prefetches. Those of
        // the tiles then find their lines on the way.
        let ahead = &mut Stream::beyond(bytes, codes.len());
        dispatch!(|s| interleave(s, bytes, b.shape()[1], codes, ahead));
        scales[..groups].fill([1.0; PANEL]);
        for part in parts {
            let (a, c) = start_part(part, b.shape()[0], a, c);
            let stream = &mut Stream::beyond(bytes, advances(a.len()));
            let b = DecodedChunk { codes, scales };
            with_dots!(self.0, |d| multiply_decoded::<_, Eight, ByGroup>(
                d, a, &b, c, staging, stream
            ));
        }
    }
}

/// Makes one row of `quads` from every four rows of `width` weights, and adds 128 to each. The
/// activations that meet any missing rows are zero.
#[inline(always)]
fn interleave<S: Simd>(
    s: S,
    weights: &[u8],
    width: usize,
    quads: &mut [WordRow],
    ahead: &mut Stream,
) {
    for (rows, quads) in weights.chunks(4 * width).zip(quads) {
        ahead.prefetch(0..4);
        ahead.advance(1);
        let mut padded;
        let rows: &[[i32; PANEL / 4]; 4] = match try_from_bytes(rows) {
            Ok(whole) => whole,
            Err(_) => {
                padded = [[0; _]; _];
                for (padded, row) in padded.iter_mut().zip(rows.chunks(width)) {
                    cast_slice_mut(padded)[..width].copy_from_slice(row);
                }
                &padded
            }
        };
        for word in (0..PANEL / 4).step_by(S::LANES) {
            let mut vectors = [s.splat_int(0); 4];
            for row in 0..4 {
                vectors[row] = s.load_int_from(&rows[row], word) ^ s.splat_int(!0x7F7F_7F7F);
            }
            let vectors = s.interleave_bytes(vectors);
            for vector in 0..4 {
                s.store_int(&mut quads[4 * word + vector * S::LANES..], vectors[vector]);
            }
        }
    }
}
