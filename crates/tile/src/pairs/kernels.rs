//! The kernels that multiply pairs. They differ in how they load B.

use tilewise_dtypes::internal::Format;
use tilewise_simd::{Lane, Lanewise, MAX_LANES, Simd, Token};
use tilewise_strided::MatRef;

use crate::PANEL;
use crate::loops::{Accumulator, Kernel, Position, Vector};
use crate::prefetch::Policy;

pub(super) type I32Vector<U> = <<U as PairUnit>::Tier as Lanewise>::I32;
pub(super) type F32Vector<U> = <<U as PairUnit>::Tier as Lanewise>::F32;
pub(super) type AccVector<U> =
    <<U as PairUnit>::Accumulator as Accumulator>::Vector<<U as PairUnit>::Tier>;

/// An instruction that multiplies pairs, and its tuning.
pub(super) trait PairUnit: Copy {
    type Token: Token;
    type Tier: Simd;
    type Accumulator: Accumulator;
    /// The bits of [`NARROW_FORMAT`](Self::NARROW_FORMAT).
    type Narrow: Lane;
    /// The prefetch policy for each form of block. Either both are of full width, or neither.
    type InPlace: Policy;
    type Interleaved: Policy;

    /// The format of B that a tile can pair as it loads it, with no copy.
    const NARROW_FORMAT: Format;
    /// With more rows of A, interleaving B once is faster.
    const MOST_ROWS_IN_PLACE: usize;
    /// Whether the instruction is so fast that tall products gain from prefetching A and C.
    const HAS_TALL_TILE: bool;
    /// As [`Kernel::NEEDS_TEMPORARY`].
    const NEEDS_TEMPORARY: bool;

    fn token(self) -> Self::Token;
    fn tier(self) -> Self::Tier;
    fn mul_add(
        self,
        a: I32Vector<Self>,
        b: I32Vector<Self>,
        acc: AccVector<Self>,
    ) -> AccVector<Self>;
    /// Pairs two rows of the narrow format.
    fn pair_narrow(
        self,
        even: &[Self::Narrow; MAX_LANES],
        odd: &[Self::Narrow; MAX_LANES],
    ) -> I32Vector<Self>;
    /// Pairs two rows that [`Simd::load`] has widened.
    fn pair(self, even: F32Vector<Self>, odd: F32Vector<Self>) -> I32Vector<Self>;
    /// Calls [`interleave`](super::interleave) with the type of `b`. Panics unless its rows are contiguous.
    fn interleave(self, b: MatRef<'_>, pairs: &mut [[i32; PANEL]]);
}

/// The items that both kernels share.
macro_rules! in_pairs {
    () => {
        type A = i32;
        type Accumulator = U::Accumulator;
        type Operand = S::I32;
        const NEEDS_TEMPORARY: bool = U::NEEDS_TEMPORARY;

        #[inline(always)]
        fn splat(s: S, pair: i32) -> S::I32 {
            s.splat_int(pair)
        }

        #[inline(always)]
        fn mul_add(self, _: S, a: S::I32, b: S::I32, c: Vector<Self, S>) -> Vector<Self, S> {
            self.unit.mul_add(a, b, c)
        }
    };
}

/// Rows of pairs that are [`PANEL`] apart.
#[derive(Clone, Copy)]
pub(super) struct Interleaved<U> {
    pub(super) start: *const i32,
    pub(super) unit: U,
}

impl<U: PairUnit> Position for Interleaved<U> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * PANEL + columns), ..self }
    }
}

impl<S: Simd, U: PairUnit<Tier = S>> Kernel<S> for Interleaved<U> {
    in_pairs!();
    type B = i32;

    #[inline(always)]
    unsafe fn load(self, _: S) -> S::I32 {
        // SAFETY: the block has a vector here, as this method requires, and a vector accepts any bits.
        unsafe { self.start.cast::<S::I32>().read_unaligned() }
    }
}

/// Narrow rows at any stride, paired as they are loaded. Two of them are one row of the block.
#[derive(Clone, Copy)]
pub(super) struct Pairing<U: PairUnit> {
    pub(super) start: *const U::Narrow,
    pub(super) stride: usize,
    pub(super) unit: U,
}

impl<U: PairUnit> Position for Pairing<U> {
    #[inline(always)]
    fn moved(self, rows: usize, columns: usize) -> Self {
        let start = self.start.wrapping_add(self.stride.wrapping_mul(2 * rows));
        Self { start: start.wrapping_add(columns), ..self }
    }
}

impl<S: Simd, U: PairUnit<Tier = S>> Kernel<S> for Pairing<U> {
    in_pairs!();
    type B = [U::Narrow; 2];

    #[inline(always)]
    unsafe fn load(self, s: S) -> S::I32 {
        // SAFETY: the block has a vector here, as this method requires, and it lies in these two rows.
        unsafe {
            self.unit
                .pair_narrow(&s.read_lanes(self.start), &s.read_lanes(self.start.add(self.stride)))
        }
    }
}
