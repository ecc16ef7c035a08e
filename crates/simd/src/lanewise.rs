//! The operations that treat each lane alone.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use crate::tiers::Sealed;

/// Arithmetic on any number of lanes: one vector of a tier, or a [`Group`](crate::Group) of them.
pub trait Lanewise: Copy + Sealed {
    /// Whether [`mul_add`](Self::mul_add) rounds once.
    const HAS_FMA: bool;
    /// Whether the tier has [`entries`](Self::entries), as one instruction.
    const HAS_TABLES: bool = false;

    /// A vector of `f32`.
    type F32: Copy
        + Add<Output = Self::F32>
        + Sub<Output = Self::F32>
        + Mul<Output = Self::F32>
        + Div<Output = Self::F32>;
    /// A vector of `i32`. Arithmetic wraps.
    type I32: Copy
        + Add<Output = Self::I32>
        + Sub<Output = Self::I32>
        + BitAnd<Output = Self::I32>
        + BitOr<Output = Self::I32>
        + BitXor<Output = Self::I32>;
    /// One truth value a lane.
    type Mask: Copy;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::F32;

    /// `a * b + c`.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;

    /// The larger lanes. A NaN in `b` is kept; one in `a` may be lost.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;

    /// The smaller lanes. A NaN in `b` is kept; one in `a` may be lost.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;

    /// `a < b`, which is false for NaN.
    fn lt(self, a: Self::F32, b: Self::F32) -> Self::Mask;

    /// `a == b`, which is false for NaN.
    fn eq(self, a: Self::F32, b: Self::F32) -> Self::Mask;

    /// `a < b` for integers.
    fn lt_int(self, a: Self::I32, b: Self::I32) -> Self::Mask;

    /// `yes` where the mask is set, else `no`.
    fn select(self, mask: Self::Mask, yes: Self::F32, no: Self::F32) -> Self::F32;

    /// The same bits as integers.
    fn as_ints(self, x: Self::F32) -> Self::I32;

    /// The same bits as floats.
    fn as_floats(self, x: Self::I32) -> Self::F32;

    /// The nearest floats.
    fn to_float(self, x: Self::I32) -> Self::F32;

    /// A left shift.
    fn shl(self, x: Self::I32, count: i32) -> Self::I32;

    /// An arithmetic right shift.
    fn shr(self, x: Self::I32, count: i32) -> Self::I32;

    /// `x * 2^n` for a whole `n`, where `x` is within a factor of two of 1 and the result is normal.
    /// If both are NaN, so is the result.
    #[inline(always)]
    fn scale_normal(self, x: Self::F32, n: Self::F32) -> Self::F32 {
        x * self.as_floats(self.shl(self.as_ints(n + self.splat(crate::math::ROUNDER + 127.0)), 23))
    }

    /// `x * 2^n` for a whole `n` within ±250, with overflow and gradual underflow.
    #[inline(always)]
    fn scale(self, x: Self::F32, n: Self::F32) -> Self::F32 {
        let half = crate::math::round(self, n * self.splat(0.5));
        self.scale_normal(self.scale_normal(x, half), n - half)
    }

    /// The entries that the five low bits of each index choose. Only for a tier that
    /// [has tables](Self::HAS_TABLES).
    #[inline(always)]
    fn entries(self, _table: &[f32; 32], _indices: Self::I32) -> Self::F32 {
        unreachable!("the tier has no tables")
    }

    /// `value` in every lane.
    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::I32 {
        self.as_ints(self.splat(f32::from_bits(value.cast_unsigned())))
    }

    /// Clears the sign.
    #[inline(always)]
    fn abs(self, x: Self::F32) -> Self::F32 {
        self.as_floats(self.as_ints(x) & self.splat_int(i32::MAX))
    }

    /// `x`, negated where `sign` has its top bit set.
    #[inline(always)]
    fn flip_sign(self, x: Self::F32, sign: Self::I32) -> Self::F32 {
        self.as_floats(self.as_ints(x) ^ (sign & self.splat_int(i32::MIN)))
    }

    /// Whether the mask is set in every lane.
    fn all(self, mask: Self::Mask) -> bool;
}
