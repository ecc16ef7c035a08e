//! The kernels that multiply pairs of bf16. They differ in how they read B.

use std::slice;

use tilewise_simd::{Bf16Dots, MAX_LANES, Simd};

use crate::PANEL;
use crate::kernel::{Kernel, Position};

/// The items that both share.
macro_rules! in_bf16 {
    () => {
        type A = i32;
        type B = i32;
        type Sum = f32;
        type Operand = S::I32;

        #[inline(always)]
        fn splat(s: S, pair: i32) -> S::I32 {
            s.splat_int(pair)
        }

        #[inline(always)]
        fn mul_add(self, s: S, a: S::I32, b: S::I32, sums: S::F32) -> S::F32 {
            s.settle(self.dots.add_products(sums, a, b))
        }
    };
}

/// Rows of pairs that are [`PANEL`] apart.
#[derive(Clone, Copy)]
pub(super) struct Interleaved<D> {
    pub(super) start: *const i32,
    pub(super) dots: D,
}

impl<D: Bf16Dots> Position for Interleaved<D> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * PANEL + columns), ..self }
    }
}

impl<S: Simd, D: Bf16Dots<Tier = S>> Kernel<S> for Interleaved<D> {
    in_bf16!();

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::I32 {
        // SAFETY: the caller vouches for the vector.
        s.load_int(unsafe { slice::from_raw_parts(self.start, S::LANES) })
    }
}

/// Rows of bf16 at any stride, paired as they are read. Two of them are one row of the block.
#[derive(Clone, Copy)]
pub(super) struct Pairing<D> {
    pub(super) start: *const i16,
    pub(super) stride: usize,
    pub(super) dots: D,
}

impl<D: Bf16Dots> Position for Pairing<D> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let start = self.start.wrapping_add(self.stride.wrapping_mul(2 * rows));
        Self { start: start.wrapping_add(columns), ..self }
    }
}

impl<S: Simd, D: Bf16Dots<Tier = S>> Kernel<S> for Pairing<D> {
    in_bf16!();

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::I32 {
        let mut first = [0; MAX_LANES];
        let mut second = [0; MAX_LANES];
        // SAFETY: the caller vouches for the vector, which lies in these two rows.
        unsafe {
            self.start.copy_to_nonoverlapping(first.as_mut_ptr(), S::LANES);
            self.start.add(self.stride).copy_to_nonoverlapping(second.as_mut_ptr(), S::LANES);
        }
        (s.widen_i16(&first) & s.splat_int(0xFFFF)) | s.shl(s.widen_i16(&second), 16)
    }
}
