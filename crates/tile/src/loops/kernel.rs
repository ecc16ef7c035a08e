//! The traits that a micro-kernel implements to use the register tile's loops.

use tilewise_simd::Simd;

/// A position in a block of B.
pub(crate) trait Position: Copy {
    /// The position that is `rows` further down, and `columns` further right.
    fn moved(self, rows: usize, columns: usize) -> Self;
}

/// How B is loaded from a position and multiplied, on the tier `S`.
pub(crate) trait Kernel<S: Simd>: Position {
    /// What one multiply-add takes from a row of A.
    type A: Copy;
    /// What it takes from a column of B.
    type B;
    /// An element of C.
    type Accumulator: Accumulator;
    /// A vector of either operand, ready to multiply.
    type Operand: Copy;

    /// Whether [`mul_add`](Self::mul_add) needs a register for its product.
    const NEEDS_TEMPORARY: bool = false;
    /// Whether [`mul_add`](Self::mul_add) can take `a` from one lane of a vector, at no cost.
    const TAKES_A_LANE: bool = false;
    /// Whether [`load`](Self::load) converts nothing, so that loading a vector again is nearly free.
    const LOAD_IS_CHEAP: bool = false;

    /// `a` in every lane.
    fn splat(s: S, a: Self::A) -> Self::Operand;

    /// The vector at this position.
    ///
    /// # Safety
    ///
    /// The block has `S::LANES` columns here.
    unsafe fn load(self, s: S) -> Self::Operand;

    /// `a * b + c`.
    fn mul_add(
        self,
        s: S,
        a: Self::Operand,
        b: Self::Operand,
        c: Vector<Self, S>,
    ) -> Vector<Self, S>;
}

/// A vector of a kernel's accumulators.
pub(crate) type Vector<K, S> = <<K as Kernel<S>>::Accumulator as Accumulator>::Vector<S>;

/// `f32` or `i32`. Its vectors accept any bits, and zero bits are zero.
pub(crate) trait Accumulator: Copy + Default {
    type Vector<S: Simd>: Copy + std::ops::Add<Output = Self::Vector<S>>;

    fn zero<S: Simd>(s: S) -> Self::Vector<S>;
}

impl Accumulator for f32 {
    type Vector<S: Simd> = S::F32;

    #[inline(always)]
    fn zero<S: Simd>(s: S) -> S::F32 {
        s.splat(0.0)
    }
}

impl Accumulator for i32 {
    type Vector<S: Simd> = S::I32;

    #[inline(always)]
    fn zero<S: Simd>(s: S) -> S::I32 {
        s.splat_int(0)
    }
}
