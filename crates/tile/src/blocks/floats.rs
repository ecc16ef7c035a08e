//! Block weights as `f32`, for activations that are not rounded.
//!
//! Dequantising is exact, and products are accumulated in the same blocks of 64 as in the float
//! tile. So the result is bit-identical to a plain product with the dequantised matrix.

use tilewise_simd::{Simd, dispatch};

use super::coding::{Coding, quad};
use super::scales::DecodedChunk;
use super::{BlockPanel, CHUNK, GROUP, PanelRow, QUADS};
use crate::prefetch::Stream;
use crate::{PANEL, Staging};

/// The vectors that are dequantised side by side.
const VECTORS: usize = 4;
/// The groups in a block of the float tile.
const BLOCK_GROUPS: usize = PANEL / GROUP;

/// Leaves one block of the float tile in `staging`.
pub(super) fn dequantize_block<C: Coding>(b: &BlockPanel<'_>, staging: &mut Staging) {
    let (floats, spare) = staging.split();
    let (chunk, block) = (b.decode(spare), b.first / PANEL);
    dispatch!(|s| stage::<_, C>(s, chunk, block, floats));
}

/// `c = a * b` for one row and a whole panel, which is never staged.
pub(super) fn multiply_row<C: Coding>(
    a: &[[f32; PANEL]],
    b: &BlockPanel<'_>,
    c: &mut PanelRow,
    staging: &mut Staging,
) {
    *c = [0.0; PANEL];
    for (b, a) in b.chunks().zip(a.chunks(CHUNK / PANEL)) {
        let (chunk, stream) = (b.decode(staging.split::<f32, _>().1), &mut b.stream(CHUNK / PANEL));
        for (block, a) in a[..b.depth.div_ceil(PANEL)].iter().enumerate() {
            dispatch!(|s| add_block::<_, C>(s, a, chunk, block, c, stream));
        }
    }
}

#[inline(always)]
fn stage<S: Simd, C: Coding>(
    s: S,
    b: DecodedChunk<'_>,
    block: usize,
    staging: &mut [[f32; PANEL]; PANEL],
) {
    for column in (0..PANEL).step_by(VECTORS * S::LANES) {
        for_each_weight::<S, C>(
            s,
            b,
            block,
            column,
            #[inline(always)]
            |row, vector, weights| {
                s.store_whole(&mut staging[row % PANEL][column + vector * S::LANES..], weights);
            },
        );
    }
}

#[inline(always)]
fn add_block<S: Simd, C: Coding>(
    s: S,
    a: &[f32; PANEL],
    b: DecodedChunk<'_>,
    block: usize,
    acc: &mut [f32; PANEL],
    stream: &mut Stream,
) {
    // So many prefetches at once would stall the core if they went to L1.
    stream.prefetch_l2(0..BLOCK_GROUPS * C::LINES_PER_GROUP);
    stream.advance(1);
    for column in (0..PANEL).step_by(VECTORS * S::LANES) {
        let mut chains = [s.splat(0.0); VECTORS];
        for_each_weight::<S, C>(
            s,
            b,
            block,
            column,
            #[inline(always)]
            |row, vector, weights| {
                chains[vector] = s.mul_add(s.splat(a[row % PANEL]), weights, chains[vector]);
            },
        );
        for vector in 0..VECTORS {
            let acc = &mut acc[column + vector * S::LANES..];
            s.store_whole(acc, chains[vector] + s.load_whole(acc));
        }
    }
}

/// Calls `each` with a row of the block, one of the vectors from `column`, and its weights. Each
/// vector's rows come in order.
#[inline(always)]
fn for_each_weight<S: Simd, C: Coding>(
    s: S,
    b: DecodedChunk<'_>,
    block: usize,
    column: usize,
    mut each: impl FnMut(usize, usize, S::F32),
) {
    let coefficient_count = const { C::CODES.coefficient_count() };
    let groups = b.codes[block * BLOCK_GROUPS * C::CODES.bits..].chunks_exact(C::CODES.bits);
    for (group, words) in groups.take(BLOCK_GROUPS).enumerate() {
        for index in 0..QUADS {
            let first_row = group * GROUP + 4 * index;
            let sub_block = (block * PANEL + first_row) / C::CODES.sub_block;
            let coefficients = &b.scales[sub_block * coefficient_count..][..coefficient_count];
            for vector in 0..VECTORS {
                let column = column + vector * S::LANES;
                let codes = quad::<S, C>(s, words, index, column);
                let scales = s.load_from(&coefficients[0], column);
                let minima = s.load_from(&coefficients[coefficient_count - 1], column);
                for byte in 0..4 {
                    let code = s.shr(codes, 8 * byte as i32) & s.splat_int(0xFF);
                    let weights = if const { C::CODES.has_minimum } {
                        s.mul_add(s.to_float(code), scales, minima)
                    } else {
                        s.to_float(code - s.splat_int(C::CODES.offset)) * scales
                    };
                    each(first_row + byte, vector, weights);
                }
            }
        }
    }
}
