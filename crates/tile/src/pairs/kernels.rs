//! The kernels that multiply pairs of `i16`. They differ in how they read B.

use std::slice;

use tilewise_simd::{MAX_LANES, Simd};

use crate::PANEL;
use crate::kernel::Kernel;

/// The items that both share.
macro_rules! in_pairs {
    () => {
        type A = [i16; 2];
        type Sum = i32;
        type Operand<S: Simd> = S::I32;
        const NEEDS_TEMPORARY: bool = true;

        #[inline(always)]
        fn splat<S: Simd>(s: S, [first, second]: [i16; 2]) -> S::I32 {
            s.splat_int(lane_of(first, second))
        }

        #[inline(always)]
        fn mul_add<S: Simd>(s: S, a: S::I32, b: S::I32, sums: S::I32) -> S::I32 {
            s.settle_int(s.dot_pairs(a, b) + sums)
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
pub(super) struct Interleaved(pub(super) *const i32);

impl Kernel for Interleaved {
    in_pairs!();
    type B = [i16; 2];

    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        Self(self.0.wrapping_add(rows * PANEL + columns))
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S) -> S::I32 {
        // SAFETY: the caller vouches for the vector.
        s.load_int(unsafe { slice::from_raw_parts(self.0, S::LANES) })
    }
}

/// Rows of bytes at any stride, paired as they are read. Two of them are one row of the block.
#[derive(Clone, Copy)]
pub(super) struct Pairing {
    pub(super) start: *const i8,
    pub(super) stride: usize,
}

impl Kernel for Pairing {
    in_pairs!();
    type B = [i8; 2];

    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let start = self.start.wrapping_add(self.stride.wrapping_mul(2 * rows));
        Self { start: start.wrapping_add(columns), ..self }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S) -> S::I32 {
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
