//! The innermost operation: a column of A times a row of B.

use std::mem::transmute_copy;
use std::ops::Range;
use std::slice;

use tilewise_simd::Simd;

use super::{Kernel, Position, Vector};
use crate::shape::UNROLL;

/// One column of A and one row of B.
#[derive(Clone, Copy)]
pub(super) struct Cursor<A, K> {
    pub(super) a: *const A,
    pub(super) a_stride: usize,
    pub(super) b: K,
}

impl<A: Copy, K: Position> Cursor<A, K> {
    /// Adds their outer product to some `rows` of `sums`, and moves on to the next ones.
    ///
    /// # Safety
    ///
    /// The cursor is within the depth, A has `ROWS` rows, and B has `VECTORS` vectors in a row.
    #[inline(always)]
    pub(super) unsafe fn add_to<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        sums: &mut [[Vector<K, S>; VECTORS]; ROWS],
        rows: Range<usize>,
    ) where
        K: Kernel<S, A = A>,
    {
        // SAFETY: the loops take `ROWS` rows of A and `VECTORS` vectors of B, as this method requires.
        unsafe {
            // The shorter side stays in registers, and the other passes through one.
            if const { ROWS < VECTORS && S::REGISTERS < 32 } {
                let mut a = [K::splat(s, self.a.read()); ROWS];
                for row in 1..ROWS {
                    a[row] = K::splat(s, self.a.add(row * self.a_stride).read());
                }
                for vector in 0..VECTORS {
                    let b = self.b.moved(0, vector * S::LANES).load(s);
                    for row in rows.clone() {
                        sums[row][vector] = self.b.mul_add(s, a[row], b, sums[row][vector]);
                    }
                }
            } else {
                let mut b = [self.b.load(s); VECTORS];
                for vector in 1..VECTORS {
                    b[vector] = self.b.moved(0, vector * S::LANES).load(s);
                }
                for row in rows {
                    let a = K::splat(s, self.a.add(row * self.a_stride).read());
                    for vector in 0..VECTORS {
                        sums[row][vector] = self.b.mul_add(s, a, b[vector], sums[row][vector]);
                    }
                }
            }
        }
        self.advance();
    }

    /// For each row of A, one vector with an iteration's columns in its lanes.
    ///
    /// # Safety
    ///
    /// A has `ROWS` rows, with that many columns left.
    #[inline(always)]
    pub(super) unsafe fn iteration_of_a<S: Simd, const ROWS: usize>(&self, s: S) -> [S::F32; ROWS] {
        assert!(size_of::<A>() == size_of::<f32>() && align_of::<A>() == align_of::<f32>());
        let mut rows = [s.splat(0.0); ROWS];
        for row in 0..ROWS {
            let start = self.a.wrapping_add(row * self.a_stride).cast::<f32>();
            // SAFETY: each row has an iteration left, as required, and the assertion covers its type.
            rows[row] = s.barrier(s.load(unsafe { slice::from_raw_parts(start, UNROLL) }));
        }
        rows
    }

    /// Like [`add_to`](Self::add_to), with the column of A in a `lane` of [`a`](Self::iteration_of_a).
    ///
    /// # Safety
    ///
    /// As [`add_to`](Self::add_to).
    #[inline(always)]
    pub(super) unsafe fn add_by_lane<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        a: &[S::F32; ROWS],
        lane: usize,
        sums: &mut [[Vector<K, S>; VECTORS]; ROWS],
    ) where
        K: Kernel<S, A = A>,
    {
        for vector in 0..VECTORS {
            // SAFETY: B has `VECTORS` vectors here, as this method requires.
            let b = unsafe { self.b.moved(0, vector * S::LANES).load(s) };
            for row in 0..ROWS {
                // SAFETY: the lane holds the bits of an `A`, which was loaded into it.
                let a = K::splat(s, unsafe { transmute_copy(&s.lane(a[row], lane)) });
                sums[row][vector] = self.b.mul_add(s, a, b, sums[row][vector]);
            }
        }
        self.advance();
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.a = self.a.wrapping_add(1);
        self.b = self.b.moved(1, 0);
    }
}
