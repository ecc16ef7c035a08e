//! The operations that every tier provides.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use crate::Lane;
use crate::tiers::Sealed;

/// The lanes of the widest tier.
pub const MAX_LANES: usize = 16;

/// A zero-sized proof that the CPU has a tier. Only detection makes one, so its operations are safe.
pub trait Simd: Copy + Sealed {
    /// The 32-bit lanes in a vector.
    const LANES: usize;
    /// The architectural vector registers that a tile may count on.
    const REGISTERS: usize;
    /// Whether [`mul_add`](Self::mul_add) rounds once.
    const HAS_FMA: bool;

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

    /// Runs `kernel` in a function that is compiled with the tier's features.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::F32;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// The larger lanes. A NaN in `b` is kept; one in `a` may be lost.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The smaller lanes. A NaN in `b` is kept; one in `a` may be lost.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The sum of the lanes, by adding the upper half to the lower until one is left.
    fn sum_lanes(self, x: Self::F32) -> f32;
    /// The largest lane. A NaN may be lost.
    fn max_lanes(self, x: Self::F32) -> f32;
    /// Transposes the square that the first `LANES` vectors form.
    fn transpose(self, rows: &mut [Self::F32; MAX_LANES]);

    /// `a < b`, which is false for NaN.
    fn lt(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// `a == b`, which is false for NaN.
    fn eq(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// `a < b` for integers.
    fn lt_int(self, a: Self::I32, b: Self::I32) -> Self::Mask;
    /// `yes` where the mask is set, else `no`.
    fn select(self, mask: Self::Mask, yes: Self::F32, no: Self::F32) -> Self::F32;
    /// Lane `i` is bit `i`. Higher bits are ignored.
    fn bits_to_mask(self, bits: u32) -> Self::Mask;
    /// Bit `i` is lane `i`.
    fn mask_to_bits(self, mask: Self::Mask) -> u32;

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
    /// Reads each lane as two `i16`, and adds their two products.
    fn dot_pairs(self, a: Self::I32, b: Self::I32) -> Self::I32;

    /// Widens the bits of IEEE half-precision values.
    fn widen_f16(self, bits: &[i16; MAX_LANES]) -> Self::F32;
    /// Sign-extends.
    fn widen_i16(self, values: &[i16; MAX_LANES]) -> Self::I32;
    /// Sign-extends.
    fn widen_i8(self, values: &[i8; MAX_LANES]) -> Self::I32;
    /// Rounds to IEEE half precision, ties to even.
    fn narrow_f16(self, x: Self::F32) -> [i16; MAX_LANES];
    /// Narrows lanes that lie in the range of `i16`.
    fn narrow_i16(self, x: Self::I32) -> [i16; MAX_LANES];
    /// Narrows lanes that lie in the range of `i8`.
    fn narrow_i8(self, x: Self::I32) -> [i8; MAX_LANES];
    /// The first `LANES` values as a vector.
    fn vector(self, values: &[f32; MAX_LANES]) -> Self::F32;
    /// The lanes, followed by unspecified values.
    fn lanes(self, x: Self::F32) -> [f32; MAX_LANES];

    /// Fewer than `LANES` values, followed by zeros.
    #[inline(always)]
    fn pad<T: Lane>(self, values: &[T]) -> [T; MAX_LANES] {
        let mut padded = [T::ZERO; MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        padded
    }

    /// Fills `out`, which is shorter than `LANES`, from the start of `values`.
    #[inline(always)]
    fn trim<T: Lane>(self, out: &mut [T], values: [T; MAX_LANES]) {
        out.copy_from_slice(&values[..out.len()]);
    }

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
    #[inline(always)]
    fn all(self, mask: Self::Mask) -> bool {
        self.mask_to_bits(mask) == (1 << Self::LANES) - 1
    }

    /// A mask of the first `count` lanes.
    #[inline(always)]
    fn first(self, count: usize) -> Self::Mask {
        self.bits_to_mask((1 << count.min(Self::LANES)) - 1)
    }

    /// Widens the first `LANES` values. Lanes past the end of a shorter slice are zero.
    #[inline(always)]
    fn load<T: Lane>(self, values: &[T]) -> Self::F32 {
        if values.len() < Self::LANES {
            return T::widen(self, &self.pad(values));
        }
        let mut whole = [T::ZERO; MAX_LANES];
        whole[..Self::LANES].copy_from_slice(&values[..Self::LANES]);
        T::widen(self, &whole)
    }

    /// Narrows `x` into the start of `out`, as far as it fits.
    #[inline(always)]
    fn store<T: Lane>(self, out: &mut [T], x: Self::F32) {
        let values = T::narrow(self, x);
        if out.len() < Self::LANES {
            return self.trim(out, values);
        }
        out[..Self::LANES].copy_from_slice(&values[..Self::LANES]);
    }
}

/// Runs `body` with `range` set to each vector's share of `0..len`.
///
/// The body is expanded once for whole vectors and once for the tail, so that the main loop has
/// no length checks. A closure would have to be forced inline at both places.
#[macro_export]
macro_rules! each_vector {
    ($S:ty, $len:expr, |$range:ident| $body:expr) => {{
        let (len, lanes): (usize, usize) = ($len, <$S as $crate::Simd>::LANES);
        let mut start = 0;
        while len >= lanes && start <= len - lanes {
            let $range = || start..start + lanes;
            $body;
            start += lanes;
        }
        if start < len {
            let $range = || start..len;
            $body;
        }
    }};
}
