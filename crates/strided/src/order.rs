//! Comparing every element type as integers, which vectorises and needs no widening.

use num_traits::AsPrimitive;
use tilewise_dtypes::{Element, bf16, f16};

/// An order in which -0 is below +0 and every NaN, of either sign, is above infinity.
pub trait Ordered: Element + AsPrimitive<f32> {
    /// An integer of the same width.
    type Key: Element + Ord;
    /// The key of -infinity, or of the least integer.
    const LEAST_KEY: Self::Key;

    /// The rank in the order.
    fn key(self) -> Self::Key;
    /// The inverse of [`key`](Self::key).
    fn from_key(key: Self::Key) -> Self;
    /// One key for both zeros, and one for all NaNs.
    fn tied(key: Self::Key) -> Self::Key;
    /// Whether several bit patterns have this [`tied`](Self::tied) key.
    fn is_shared(tied: Self::Key) -> bool;
    /// Its own inverse: reverses the order of numbers and keeps NaN, so a maximum serves as a minimum.
    fn reversed(self) -> Self;
}

macro_rules! ordered_floats {
    ($($float:ty: $key:ty),*) => {$(
        impl Ordered for $float {
            type Key = $key;
            const LEAST_KEY: $key = <$key>::MIN;

            #[inline(always)]
            fn tied(key: $key) -> $key {
                let zero = Self::from_bits(0).key();
                if key == zero - 1 { zero } else { key.min(Self::INFINITY.key() + 1) }
            }

            #[inline(always)]
            fn is_shared(tied: $key) -> bool {
                tied == Self::from_bits(0).key() || tied > Self::INFINITY.key()
            }

            // Flipping the magnitude of negative numbers gives IEEE's total order, which has the
            // negative NaNs at the bottom. Subtracting their count wraps them round to the top.
            #[inline(always)]
            fn key(self) -> $key {
                let bits = self.to_bits().cast_signed();
                let total = bits ^ ((bits >> (<$key>::BITS - 1)) & <$key>::MAX);
                total.wrapping_sub((1 << (Self::MANTISSA_DIGITS - 1)) - 1)
            }

            #[inline(always)]
            fn from_key(key: $key) -> Self {
                let total = key.wrapping_add((1 << (Self::MANTISSA_DIGITS - 1)) - 1);
                Self::from_bits((total ^ ((total >> (<$key>::BITS - 1)) & <$key>::MAX)).cast_unsigned())
            }

            #[inline(always)]
            fn reversed(self) -> Self {
                Self::from_bits(self.to_bits() ^ <$key>::MIN.cast_unsigned())
            }
        }
    )*};
}

macro_rules! ordered_integers {
    ($($integer:ty),*) => {$(
        impl Ordered for $integer {
            type Key = Self;
            const LEAST_KEY: Self = Self::MIN;

            #[inline(always)]
            fn tied(key: Self) -> Self {
                key
            }

            #[inline(always)]
            fn is_shared(_: Self) -> bool {
                false
            }

            #[inline(always)]
            fn key(self) -> Self {
                self
            }

            #[inline(always)]
            fn from_key(key: Self) -> Self {
                key
            }

            #[inline(always)]
            fn reversed(self) -> Self {
                !self
            }
        }
    )*};
}

ordered_floats!(f32: i32, f16: i16, bf16: i16);
ordered_integers!(i8, u8, i16, i32);

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! check_every {
        ($narrow:ty) => {
            for x in (0..=u16::MAX).map(<$narrow>::from_bits) {
                assert_eq!(<$narrow>::from_key(x.key()).to_bits(), x.to_bits());
                assert_eq!(x.is_nan(), x.key() > <$narrow>::INFINITY.key());
                assert_eq!(x > <$narrow>::ONE || x.is_nan(), x.key() > <$narrow>::ONE.key());
            }
        };
    }

    #[test]
    fn keys_compare_as_floats_do() {
        check_every!(f16);
        check_every!(bf16);
    }
}
