//! The kernels that multiply pairs of `i16`. They differ in how they read B.

use std::slice;

use tilewise_simd::{Dots, MAX_LANES, Simd};

use crate::PANEL;
use crate::kernel::{Kernel, Position};

/// The items that both share.
macro_rules! in_pairs {
    () => {
        type A = [i16; 2];
        type Sum = i32;
        type Operand = S::I32;
        const NEEDS_TEMPORARY: bool = D::NARROW;

        #[inline(always)]
        fn splat(s: S, [first, second]: [i16; 2]) -> S::I32 {
            s.splat_int(lane_of(first, second))
        }

        #[inline(always)]
        fn mul_add(self, s: S, a: S::I32, b: S::I32, sums: S::I32) -> S::I32 {
            s.settle_int(self.dots.add_pairs(sums, a, b))
        }
    };
}

/// A pair as a vector's lane holds it.
#[inline(always)]
pub(super) fn lane_of(first: i16, second: i16) -> i32 {
    i32::from(first.cast_unsigned()) | i32::from(second) << 16
}

/// Rows of [lanes](lane_of) that are [`PANEL`] apart.
#[derive(Clone, Copy)]
pub(super) struct Interleaved<D> {
    pub(super) start: *const i32,
    pub(super) dots: D,
}

impl<D: Dots> Position for Interleaved<D> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * PANEL + columns), ..self }
    }
}

impl<S: Simd, D: Dots<Tier = S>> Kernel<S> for Interleaved<D> {
    in_pairs!();
    type B = [i16; 2];

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::I32 {
        // SAFETY: the caller vouches for the vector.
        s.load_int(unsafe { slice::from_raw_parts(self.start, S::LANES) })
    }
}

/// Rows of bytes at any stride, paired as they are read. Two of them are one row of the block.
#[derive(Clone, Copy)]
pub(super) struct Pairing<D> {
    pub(super) start: *const i8,
    pub(super) stride: usize,
    pub(super) dots: D,
}

impl<D: Dots> Position for Pairing<D> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let start = self.start.wrapping_add(self.stride.wrapping_mul(2 * rows));
        Self { start: start.wrapping_add(columns), ..self }
    }
}

impl<S: Simd, D: Dots<Tier = S>> Kernel<S> for Pairing<D> {
    in_pairs!();
    type B = [i8; 2];

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::I32 {
        let mut first = [0; MAX_LANES];
        let mut second = [0; MAX_LANES];
        // SAFETY: the caller vouches for the vector, which lies in these two rows.
        unsafe {
            self.start.copy_to_nonoverlapping(first.as_mut_ptr(), S::LANES);
            self.start.add(self.stride).copy_to_nonoverlapping(second.as_mut_ptr(), S::LANES);
        }
        s.pair_i8(&first, &second)
    }
}
