//! Block weights as `f32`, for activations that are not rounded.
//!
//! The weights are exact, and the sums are cut as the float tile cuts them. So the bits are those
//! of a plain product with the dequantised matrix.

use tilewise_simd::Simd;

use super::coding::{Coding, quad};
use super::scales::Weights;
use super::{GROUP, QUADS};
use crate::PANEL;
use crate::fetch::Stream;

/// The vectors that are dequantised side by side.
const VECTORS: usize = 4;
/// The groups in a block of the float tile.
pub(super) const BLOCK_GROUPS: usize = PANEL / GROUP;

/// Stages one block of a chunk.
#[inline(always)]
pub(super) fn stage<S: Simd, C: Coding>(
    s: S,
    b: Weights<'_>,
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

/// Adds the products of one row and one block of a chunk to `sums`, without staging it.
#[inline(always)]
pub(super) fn multiply_row<S: Simd, C: Coding>(
    s: S,
    a: &[f32; PANEL],
    b: Weights<'_>,
    block: usize,
    sums: &mut [f32; PANEL],
    ahead: &mut Stream,
) {
    ahead.fetch(0..BLOCK_GROUPS * 4 * C::CODES.bits);
    ahead.advance();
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
            let sums = &mut sums[column + vector * S::LANES..];
            s.store_whole(sums, chains[vector] + s.load_whole(sums));
        }
    }
}

/// Calls `each` with a row of the block, one of the vectors from `column`, and its weights. Each
/// vector's rows come in order.
#[inline(always)]
fn for_each_weight<S: Simd, C: Coding>(
    s: S,
    b: Weights<'_>,
    block: usize,
    column: usize,
    mut each: impl FnMut(usize, usize, S::F32),
) {
    let sides = const { C::CODES.sides() };
    let groups = b.codes[block * BLOCK_GROUPS * C::CODES.bits..].chunks_exact(C::CODES.bits);
    for (group, words) in groups.take(BLOCK_GROUPS).enumerate() {
        for index in 0..QUADS {
            let parts = C::CODES.parts(index);
            let first_row = group * GROUP + 4 * index;
            let span = (block * PANEL + first_row) / C::CODES.span;
            let coefficients = &b.coefficients[span * sides..][..sides];
            for vector in 0..VECTORS {
                let column = column + vector * S::LANES;
                let codes = quad::<S, C>(s, words, parts, column);
                let scales = s.load_whole(&coefficients[0][column..]);
                let minima = s.load_whole(&coefficients[sides - 1][column..]);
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
