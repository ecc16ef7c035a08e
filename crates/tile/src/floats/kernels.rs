//! The kernels that multiply `f32` by `f32`. They differ in how they load B.

use tilewise_simd::{Lane, Simd};

use crate::PANEL;
use crate::loops::{Kernel, Position};

/// The items that all three share.
macro_rules! in_f32 {
    () => {
        type A = f32;
        type Accumulator = f32;
        type Operand = S::F32;
        const TAKES_A_LANE: bool = S::MULTIPLIES_BY_LANE;

        #[inline(always)]
        fn splat(s: S, a: f32) -> S::F32 {
            s.splat(a)
        }

        #[inline(always)]
        fn mul_add(self, s: S, a: S::F32, b: S::F32, acc: S::F32) -> S::F32 {
            s.barrier(s.mul_add(a, b, acc))
        }
    };
}

/// Rows of `f32` that are [`PANEL`] apart.
#[derive(Clone, Copy)]
pub(super) struct Staged(pub(super) *const f32);

impl Position for Staged {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        Self(self.0.wrapping_add(rows * PANEL + columns))
    }
}

impl<S: Simd> Kernel<S> for Staged {
    in_f32!();
    type B = f32;
    const LOAD_IS_CHEAP: bool = true;

    #[inline(always)]
    unsafe fn load(self, _: S) -> S::F32 {
        // SAFETY: the block has a vector here, as this method requires, and a vector accepts any bits.
        unsafe { self.0.cast::<S::F32>().read_unaligned() }
    }
}

/// Rows of `T` at any stride, widened as they are read.
#[derive(Clone, Copy)]
pub(super) struct Widening<T> {
    pub(super) start: *const T,
    pub(super) stride: usize,
}

impl<T: Lane> Position for Widening<T> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let start = self.start.wrapping_add(rows.wrapping_mul(self.stride)).wrapping_add(columns);
        Self { start, ..self }
    }
}

impl<S: Simd, T: Lane> Kernel<S> for Widening<T> {
    in_f32!();
    type B = T;

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::F32 {
        // SAFETY: the block has a vector here, as this method requires.
        unsafe { s.load_at(self.start) }
    }
}

/// Like [`Widening`], and stages what it widens. The stores hide behind the multiplications, which
/// a separate copy's would not.
#[derive(Clone, Copy)]
pub(super) struct WidenAndStage<T> {
    pub(super) source: Widening<T>,
    /// Part of the block: it has room for every row.
    pub(super) copy: *mut f32,
}

impl<T: Lane> Position for WidenAndStage<T> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let copy = self.copy.wrapping_add(rows * PANEL + columns);
        Self { source: self.source.moved(rows, columns), copy }
    }
}

impl<S: Simd, T: Lane> Kernel<S> for WidenAndStage<T> {
    in_f32!();
    type B = T;

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::F32 {
        // SAFETY: the block has a vector here, as this method requires, and so has its copy.
        unsafe {
            let b = self.source.load(s);
            self.copy.cast::<S::F32>().write_unaligned(b);
            b
        }
    }
}
