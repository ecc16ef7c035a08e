//! The innermost operation: the outer product of a column of A and a row of B, which BLIS calls a
//! rank-1 update.

use std::mem::transmute_copy;
use std::ops::Range;
use std::slice;

use tilewise_simd::Simd;

use super::{Kernel, Position, Vector};
use crate::shape::UNROLL;

/// Pointers to one column of A and one row of B.
#[derive(Clone, Copy)]
pub(super) struct Cursor<A, K> {
    pub(super) a: *const A,
    pub(super) a_stride: usize,
    pub(super) b: K,
}

impl<A: Copy, K: Position> Cursor<A, K> {
    /// Adds their outer product to some `rows` of the accumulators, and moves one further along the
    /// depth.
    ///
    /// # Safety
    ///
    /// The cursor is within the depth, A has `ROWS` rows, and B has `VECTORS` vectors in a row.
    #[inline(always)]
    pub(super) unsafe fn add_to<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        acc: &mut [[Vector<K, S>; VECTORS]; ROWS],
        rows: Range<usize>,
    ) where
        K: Kernel<S, A = A>,
    {
        // SAFETY: the loops read `ROWS` rows of A and `VECTORS` vectors of B, which this method's
        // safety condition guarantees.
        unsafe {
            // With 16 registers, both operands do not fit beside the accumulators. The operand with
            // fewer vectors is held in registers, and the other is loaded one vector at a time.
            if const { ROWS < VECTORS && S::REGISTERS < 32 } {
                let mut a = [K::splat(s, self.a.read()); ROWS];
                for row in 1..ROWS {
                    a[row] = K::splat(s, self.a.add(row * self.a_stride).read());
                }
                for vector in 0..VECTORS {
                    let b = self.b.moved(0, vector * S::LANES).load(s);
                    for row in rows.clone() {
                        acc[row][vector] = self.b.mul_add(s, a[row], b, acc[row][vector]);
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
                        acc[row][vector] = self.b.mul_add(s, a, b[vector], acc[row][vector]);
                    }
                }
            }
        }
        self.advance();
    }

    /// Loads the next four elements of each row of A into the lanes of one vector, for NEON's
    /// multiply-add by lane.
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
            // SAFETY: `Tiles::pass` calls this only while four columns are left, and the assertion
            // above checks that an element has the size of an `f32`.
            rows[row] = s.barrier(s.load(unsafe { slice::from_raw_parts(start, UNROLL) }));
        }
        rows
    }

    /// Like [`add_to`](Self::add_to), with the column of A in a `lane` of [`a`](Self::iteration_of_a).
    ///
    /// # Safety
    ///
    /// The cursor is within the depth, and B has `VECTORS` vectors in a row.
    #[inline(always)]
    pub(super) unsafe fn add_by_lane<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        a: &[S::F32; ROWS],
        lane: usize,
        acc: &mut [[Vector<K, S>; VECTORS]; ROWS],
    ) where
        K: Kernel<S, A = A>,
    {
        for vector in 0..VECTORS {
            // SAFETY: B has `VECTORS` vectors here, as this method requires.
            let b = unsafe { self.b.moved(0, vector * S::LANES).load(s) };
            for row in 0..ROWS {
                // SAFETY: the lane holds the bits of an `A`, which was loaded into it.
                let a = K::splat(s, unsafe { transmute_copy(&s.lane(a[row], lane)) });
                acc[row][vector] = self.b.mul_add(s, a, b, acc[row][vector]);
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
