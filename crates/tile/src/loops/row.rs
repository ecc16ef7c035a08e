//! One row of A times a whole panel, which is read in several streams.
//!
//! Such a product is bound by memory, and some cores' hardware prefetchers bring in more from a few
//! streams than from one. Each block's sum is independent of the others, so the streams alternate
//! every few rows, and the blocks' sums are added in order at the end. That gives the bits of the tile.
//!
//! ```text
//! the panel   | block 0 | block 1 | block 2 | block 3 | block 4 | block 5 |
//! round 0       stream 0            stream 1            stream 2
//! round 1                 stream 0            stream 1            stream 2
//! ```

use tilewise_simd::{Cpu, MAX_LANES, Simd};
use tilewise_strided::MatRef;

use super::Kernel;
use super::cursor::Cursor;
use crate::shape::{PANEL, UNROLL};

/// Four would often be a power of two apart, and so share cache sets.
const STREAMS: usize = 3;
/// A shallower panel makes streams too short for the hardware to follow.
const LEAST_DEPTH: usize = 4 * PANEL;
const ITERATIONS_IN_A_BLOCK: usize = PANEL / UNROLL;

/// Whether `b` is a contiguous panel of whole iterations, and this core gains from taking it whole.
#[inline]
pub(crate) fn suits(b: &MatRef<'_>) -> bool {
    let [depth, width] = b.shape();
    (width, b.strides()) == (PANEL, [PANEL, 1])
        && depth.is_multiple_of(UNROLL)
        && depth >= LEAST_DEPTH
        && Cpu::current().core.prefers_several_streams()
}

/// `c = a * b`, where `a` is whole iterations. `scratch` holds the sums of as many blocks as it can.
///
/// # Safety
///
/// `b` is at the corner of [`PANEL`] columns, with a row for each element of `a`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, K: Kernel<S, Accumulator = f32>>(
    s: S,
    a: &[K::A],
    b: K,
    c: &mut [f32; PANEL],
    scratch: &mut [[f32; PANEL]],
) {
    let slab_depth = scratch.len() * PANEL;
    for (slab, a) in a.chunks(slab_depth).enumerate() {
        let block_sums = &mut scratch[..a.len().div_ceil(PANEL)];
        // SAFETY: these are some of the rows that the caller checked.
        unsafe { sum_blocks(s, a, b.moved(slab * slab_depth, 0), block_sums) };
        for column in (0..PANEL).step_by(S::LANES) {
            let mut total = s.load_whole(&block_sums[0][column..]);
            if slab > 0 {
                total = total + s.load_whole(&c[column..]);
            }
            for later in &block_sums[1..] {
                total = s.load_whole(&later[column..]) + total;
            }
            s.store_whole(&mut c[column..], total);
        }
    }
}

/// # Safety
///
/// As [`multiply`].
#[inline(always)]
unsafe fn sum_blocks<S: Simd, K: Kernel<S, Accumulator = f32>>(
    s: S,
    a: &[K::A],
    b: K,
    block_sums: &mut [[f32; PANEL]],
) {
    let iterations = a.as_chunks::<UNROLL>().0;
    let per_stream = block_sums.len().div_ceil(STREAMS) * ITERATIONS_IN_A_BLOCK;
    block_sums.fill([0.0; PANEL]);
    for first in 0..per_stream {
        let mut index = first;
        while let Some(a) = iterations.get(index) {
            let b = b.moved(index * UNROLL, 0);
            let sums = &mut block_sums[index / ITERATIONS_IN_A_BLOCK];
            // SAFETY: the caller checked that `b` has a row for each element of `a`.
            unsafe {
                if const { S::LANES == MAX_LANES } {
                    add_iteration::<S, K, 4>(s, a, b, sums);
                } else {
                    add_iteration::<S, K, 8>(s, a, b, sums);
                }
            }
            index += per_stream;
        }
    }
}

/// Adds the products of a few rows of B to a block's sums, in passes of `VECTORS`.
///
/// # Safety
///
/// As [`multiply`].
#[inline(always)]
unsafe fn add_iteration<S: Simd, K: Kernel<S, Accumulator = f32>, const VECTORS: usize>(
    s: S,
    a: &[K::A; UNROLL],
    b: K,
    block_sums: &mut [f32; PANEL],
) {
    for column in (0..PANEL).step_by(VECTORS * S::LANES) {
        let mut cursor = Cursor { a: a.as_ptr(), a_stride: 0, b: b.moved(0, column) };
        let mut sums = [[s.splat(0.0); VECTORS]];
        for vector in 0..VECTORS {
            sums[0][vector] = s.load_whole(&block_sums[column + vector * S::LANES..]);
        }
        unrolled!(|_index| {
            // SAFETY: the caller checked the rows of `b`, and whole passes make up its columns.
            unsafe { cursor.add_to(s, &mut sums, 0..1) };
        });
        for vector in 0..VECTORS {
            s.store_whole(&mut block_sums[column + vector * S::LANES..], sums[0][vector]);
        }
    }
}
