//! What the tile's loops ask of a kernel. To add one, implement [`Kernel`] in a file of its own.

use tilewise_simd::Simd;

/// A position in a block of B.
pub(crate) trait Position: Copy {
    /// The position so many rows down and columns along.
    fn moved(self, rows: usize, columns: usize) -> Self;
}

/// How B is read from a position and multiplied, on the tier `S`.
pub(crate) trait Kernel<S: Simd>: Position {
    /// What one multiplication takes from a row of A.
    type A: Copy;
    /// What it takes from a column of B.
    type B;
    /// An element of C.
    type Sum: Sum;
    /// A vector of either operand, ready to multiply.
    type Operand: Copy;

    /// Whether [`mul_add`](Self::mul_add) needs a register for its product.
    const NEEDS_TEMPORARY: bool = false;

    /// Whether [`mul_add`](Self::mul_add) can take `a` from one lane of a vector, at no cost.
    const TAKES_A_LANE: bool = false;

    /// Whether [`load`](Self::load) only reads, so that loading a vector again costs next to nothing.
    const LOAD_IS_CHEAP: bool = false;

    /// `a` in every lane.
    fn splat(s: S, a: Self::A) -> Self::Operand;

    /// The vector at this position.
    ///
    /// # Safety
    ///
    /// The block has `S::LANES` columns here.
    unsafe fn load(self, s: S) -> Self::Operand;

    /// `a * b + sums`.
    fn mul_add(
        self,
        s: S,
        a: Self::Operand,
        b: Self::Operand,
        sums: Sums<Self, S>,
    ) -> Sums<Self, S>;
}

/// A vector of a kernel's sums.
pub(crate) type Sums<K, S> = <<K as Kernel<S>>::Sum as Sum>::Vector<S>;

/// An element of C.
pub(crate) trait Sum: Copy + Default {
    type Vector<S: Simd>: Copy + std::ops::Add<Output = Self::Vector<S>>;

    fn zero<S: Simd>(s: S) -> Self::Vector<S>;
    fn load<S: Simd>(s: S, values: &[Self]) -> Self::Vector<S>;
    fn store<S: Simd>(s: S, out: &mut [Self], sums: Self::Vector<S>);
}

impl Sum for f32 {
    type Vector<S: Simd> = S::F32;

    #[inline(always)]
    fn zero<S: Simd>(s: S) -> S::F32 {
        s.splat(0.0)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[f32]) -> S::F32 {
        s.load(values)
    }

    #[inline(always)]
    fn store<S: Simd>(s: S, out: &mut [f32], sums: S::F32) {
        s.store(out, sums);
    }
}

impl Sum for i32 {
    type Vector<S: Simd> = S::I32;

    #[inline(always)]
    fn zero<S: Simd>(s: S) -> S::I32 {
        s.splat_int(0)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[i32]) -> S::I32 {
        s.load_int(values)
    }

    #[inline(always)]
    fn store<S: Simd>(s: S, out: &mut [i32], sums: S::I32) {
        s.store_int(out, sums);
    }
}
