//! One row of A times a whole panel, which is read in several streams.
//!
//! Such a product only waits for memory, and a core's own prefetcher brings in more from a few
//! places than from one. Each block is a chain of multiply-adds that needs no other, so the streams
//! take turns at a few rows, and the chains are added up in order at the end. That gives the bits
//! of the tile.
//!
//! ```text
//! the panel   | block 0 | block 1 | block 2 | block 3 | block 4 | block 5 |
//! round 0       stream 0            stream 1            stream 2
//! round 1                 stream 0            stream 1            stream 2
//! ```

use tilewise_simd::{MAX_LANES, Simd};
use tilewise_strided::MatRef;

use super::cursor::Cursor;
use crate::Fetching;
use crate::kernel::{Kernel, Sum};
use crate::shape::{PANEL, UNROLL};

/// Four would often be a power of two apart, and so share cache sets.
const STREAMS: usize = 3;
/// A shallower panel makes streams too short to follow.
const LEAST_DEPTH: usize = 4 * PANEL;
const TURNS_IN_A_BLOCK: usize = PANEL / UNROLL;

/// Whether `b` is a contiguous panel of whole turns, and this CPU gains from taking it whole.
#[inline]
pub(crate) fn suits(b: &MatRef<'_>) -> bool {
    let [depth, width] = b.shape();
    (width, b.strides()) == (PANEL, [PANEL, 1])
        && depth.is_multiple_of(UNROLL)
        && depth >= LEAST_DEPTH
        && Fetching::best().gains_from_streams()
}

/// `sums = a * b`, where `a` is whole turns. `room` holds the chains of as many blocks as it can.
///
/// # Safety
///
/// `b` is at the corner of [`PANEL`] columns, with a row for each element of `a`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, K: Kernel<S>>(
    s: S,
    a: &[K::A],
    b: K,
    sums: &mut [K::Sum],
    room: &mut [[K::Sum; PANEL]],
) {
    let slab_depth = room.len() * PANEL;
    for (slab, a) in a.chunks(slab_depth).enumerate() {
        let chains = &mut room[..a.len().div_ceil(PANEL)];
        // SAFETY: these are some of the caller's rows.
        unsafe { fill_chains(s, a, b.moved(slab * slab_depth, 0), chains) };
        for column in (0..PANEL).step_by(S::LANES) {
            let mut total = K::Sum::load(s, &chains[0][column..]);
            if slab > 0 {
                total = total + K::Sum::load(s, &sums[column..]);
            }
            for later in &chains[1..] {
                total = K::Sum::load(s, &later[column..]) + total;
            }
            K::Sum::store(s, &mut sums[column..], total);
        }
    }
}

/// Computes the chain of each block.
///
/// # Safety
///
/// As [`multiply`].
#[inline(always)]
unsafe fn fill_chains<S: Simd, K: Kernel<S>>(
    s: S,
    a: &[K::A],
    b: K,
    chains: &mut [[K::Sum; PANEL]],
) {
    let turns = a.as_chunks::<UNROLL>().0;
    let rounds = chains.len().div_ceil(STREAMS);
    let stream_turns = rounds * TURNS_IN_A_BLOCK;
    chains.fill([K::Sum::default(); PANEL]);
    for first in 0..stream_turns {
        let mut turn = first;
        while let Some(a) = turns.get(turn) {
            let b = b.moved(turn * UNROLL, 0);
            let chain = &mut chains[turn / TURNS_IN_A_BLOCK];
            // SAFETY: the caller vouches for a row of `b` for each element of this turn.
            unsafe {
                if const { S::LANES == MAX_LANES } {
                    take_turn::<S, K, 4>(s, a, b, chain);
                } else {
                    take_turn::<S, K, 8>(s, a, b, chain);
                }
            }
            turn += stream_turns;
        }
    }
}

/// Takes a chain on by a few rows of B, in passes of `VECTORS`.
///
/// # Safety
///
/// As [`multiply`].
#[inline(always)]
unsafe fn take_turn<S: Simd, K: Kernel<S>, const VECTORS: usize>(
    s: S,
    a: &[K::A; UNROLL],
    b: K,
    chain: &mut [K::Sum; PANEL],
) {
    for column in (0..PANEL).step_by(VECTORS * S::LANES) {
        let mut cursor = Cursor { a: a.as_ptr(), a_stride: 0, b: b.moved(0, column) };
        let mut sums = [[K::Sum::zero(s); VECTORS]];
        for vector in 0..VECTORS {
            sums[0][vector] = K::Sum::load(s, &chain[column + vector * S::LANES..]);
        }
        unrolled!(|_index| {
            // SAFETY: the caller vouches for the rows, and whole passes make up their columns.
            unsafe { cursor.add_to(s, &mut sums, 0..1) };
        });
        for vector in 0..VECTORS {
            K::Sum::store(s, &mut chain[column + vector * S::LANES..], sums[0][vector]);
        }
    }
}
