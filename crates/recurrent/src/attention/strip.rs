//! Cutting a head's state into strips of columns, and taking each through a block of tokens.

use tilewise_simd::{Simd, outline, with_tier};
use tilewise_strided::{MatMut, MatRef, copy};

use super::block::{Origin, TokenBlock};
use super::kernel::{Rows, Strip};

/// The most columns in a strip, on any tier.
pub(super) const MAX_STRIP: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Update {
    /// `d = beta (v - Sᵀk)`.
    Delta,
    /// `d = dt v`.
    Plain,
    /// `d` is known, and no output is wanted.
    Replay,
}

/// Takes `state` through the block. Meanwhile it prefetches a row of each `upcoming` matrix for every token.
pub(super) fn run_all(
    block: &mut TokenBlock<'_>,
    update: Update,
    origin: Origin<'_>,
    state: MatMut<'_>,
    upcoming: &[MatRef<'_>],
) {
    with_tier!(|s| on_tier(s, block, update, origin, state, upcoming));
}

/// Picks the vectors in a strip. Two multiply-add ports with a latency of 4 need eight independent
/// accumulators, so with only two vectors the even and the odd rows are summed apart.
#[inline(always)]
fn on_tier<S: Simd>(
    s: S,
    block: &mut TokenBlock<'_>,
    update: Update,
    origin: Origin<'_>,
    state: MatMut<'_>,
    upcoming: &[MatRef<'_>],
) {
    if const { 2 * S::LANES == MAX_STRIP } {
        each_strip::<S, 2, 2>(s, block, update, origin, state, upcoming);
    } else {
        each_strip::<S, 4, 1>(s, block, update, origin, state, upcoming);
    }
}

fn each_strip<S: Simd, const VECTORS: usize, const CHAINS: usize>(
    s: S,
    block: &mut TokenBlock<'_>,
    update: Update,
    origin: Origin<'_>,
    mut state: MatMut<'_>,
    upcoming: &[MatRef<'_>],
) {
    let ([rows, columns], width) = (state.as_ref().shape(), VECTORS * S::LANES);
    assert!(rows == block.sizes.key_dim && block.strip.len() >= rows * width);
    // The worker's next task is most likely the next head, whose state follows this one.
    let (first, head_bytes) = match origin {
        Origin::Other(other) => (other.as_ptr(), span_of(&other)),
        _ => (state.as_ref().as_ptr(), span_of(&state.as_ref())),
    };
    // Prefetching every row at once would stall the core, so each strip takes a share.
    let mut shares =
        upcoming.chunks(upcoming.len().div_ceil(columns.div_ceil(width).max(1)).max(1));
    for column in (0..columns).step_by(width) {
        let own = column..columns.min(column + width);
        let mut target = state.part(0..rows, own.clone());
        let source = match origin {
            Origin::Zeros => MatRef::zeros([rows, own.len()]),
            Origin::Same => target.as_ref(),
            Origin::Other(other) => other.part(0..rows, own.clone()),
        };
        let in_place = |matrix: MatRef<'_>| {
            let is_whole = matrix.shape()[1] == width && matrix.strides()[1] == 1;
            is_whole.then(|| Rows {
                start: matrix.as_ptr().cast_mut().cast(),
                stride: matrix.strides()[0],
            })
        };
        let (from, to) = (in_place(source), in_place(target.as_ref()));
        if from.is_none() {
            if own.len() < width {
                block.strip.fill(0.0);
            }
            copy(source, MatMut::rows(block.strip, source.shape(), width));
        }
        let scratch = Rows { start: block.strip.as_mut_ptr(), stride: width };
        let strip = Strip::<S, VECTORS, CHAINS> {
            s,
            column,
            memory: [from.unwrap_or(scratch), scratch, to.unwrap_or(scratch)],
            ahead: first.wrapping_add(head_bytes).wrapping_add(column * rows * size_of::<f32>()),
        };
        let upcoming = shares.next().unwrap_or_default();
        // SAFETY: `in_place` checked that a matrix has the strip's columns, the assertion covers
        // the rows and the scratch, and the target is a `MatMut`, which may be written.
        unsafe {
            match update {
                Update::Delta => outline!(s, strip.run::<true, true>(block, upcoming)),
                Update::Plain => outline!(s, strip.run::<false, true>(block, upcoming)),
                Update::Replay => outline!(s, strip.run::<false, false>(block, upcoming)),
            }
        }
        if to.is_none() {
            copy(MatRef::rows(block.strip, [rows, own.len()], width), target.reborrow());
        }
    }
}

/// The bytes of a whole head, even if the matrix is only some of its columns.
fn span_of(matrix: &MatRef<'_>) -> usize {
    let reach = |axis: usize| matrix.shape()[axis].wrapping_mul(matrix.strides()[axis]);
    reach(0).max(reach(1)).wrapping_mul(size_of::<f32>())
}
