//! One row of A times a whole panel, which is read in several streams.
//!
//! Such a product is bound by memory, and on some cores the hardware prefetcher brings in more from
//! three streams than from one. The product of each block of 64 rows is accumulated separately, so
//! the loop can alternate between three blocks every four rows. The blocks' accumulators are added
//! in order at the end, which makes the result bit-identical to the register tile's.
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

/// Three, because four streams would often be a power of two apart, and so compete for cache sets.
const STREAMS: usize = 3;
/// With less depth than this, the streams are too short for the hardware prefetcher to detect.
const LEAST_DEPTH: usize = 4 * PANEL;
const ITERATIONS_IN_A_BLOCK: usize = PANEL / UNROLL;

/// Whether `b` is a contiguous panel whose depth is a multiple of four, and this core gains from
/// several streams.
#[inline]
pub(crate) fn suits(b: &MatRef<'_>) -> bool {
    let [depth, width] = b.shape();
    (width, b.strides()) == (PANEL, [PANEL, 1])
        && depth.is_multiple_of(UNROLL)
        && depth >= LEAST_DEPTH
        && Cpu::current().core.prefers_several_streams()
}

/// `c = a * b`, where the length of `a` is a multiple of four. Each row of `scratch` holds the
/// accumulators of one block.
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
        let block_acc = &mut scratch[..a.len().div_ceil(PANEL)];
        // SAFETY: `b` has a row for each element of `a`, by this function's safety condition, and
        // both have moved on by the same depth.
        unsafe { accumulate_blocks(s, a, b.moved(slab * slab_depth, 0), block_acc) };
        for column in (0..PANEL).step_by(S::LANES) {
            let mut total = s.load_whole(&block_acc[0][column..]);
            if slab > 0 {
                total = total + s.load_whole(&c[column..]);
            }
            for later in &block_acc[1..] {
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
unsafe fn accumulate_blocks<S: Simd, K: Kernel<S, Accumulator = f32>>(
    s: S,
    a: &[K::A],
    b: K,
    block_acc: &mut [[f32; PANEL]],
) {
    let iterations = a.as_chunks::<UNROLL>().0;
    let per_stream = block_acc.len().div_ceil(STREAMS) * ITERATIONS_IN_A_BLOCK;
    block_acc.fill([0.0; PANEL]);
    for first in 0..per_stream {
        let mut index = first;
        while let Some(a) = iterations.get(index) {
            let b = b.moved(index * UNROLL, 0);
            let acc = &mut block_acc[index / ITERATIONS_IN_A_BLOCK];
            // SAFETY: `a` has this iteration, so by this function's safety condition `b` has its
            // four rows.
            unsafe {
                if const { S::LANES == MAX_LANES } {
                    add_iteration::<S, K, 4>(s, a, b, acc);
                } else {
                    add_iteration::<S, K, 8>(s, a, b, acc);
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
    block_acc: &mut [f32; PANEL],
) {
    for column in (0..PANEL).step_by(VECTORS * S::LANES) {
        let mut cursor = Cursor { a: a.as_ptr(), a_stride: 0, b: b.moved(0, column) };
        let mut acc = [[s.splat(0.0); VECTORS]];
        for vector in 0..VECTORS {
            acc[0][vector] = s.load_whole(&block_acc[column + vector * S::LANES..]);
        }
        unrolled!(|_index| {
            // SAFETY: `b` has four rows of a whole panel, by this function's safety condition, and
            // the passes add up to exactly one panel.
            unsafe { cursor.add_to(s, &mut acc, 0..1) };
        });
        for vector in 0..VECTORS {
            s.store_whole(&mut block_acc[column + vector * S::LANES..], acc[0][vector]);
        }
    }
}
