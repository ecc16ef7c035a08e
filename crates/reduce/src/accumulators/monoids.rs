//! Integer sums, and the extremes of every type, as the operations that `exact` loops over.

use std::marker::PhantomData;

use num_traits::AsPrimitive;
use tilewise_dtypes::internal::{Format, cast};
use tilewise_dtypes::{Element, bf16, f16};
use tilewise_simd::{MAX_LANES, Simd};
use tilewise_strided::Ordered;

use super::Resume;
use super::exact::{Monoid, fold_each};

/// From this row length, [`extreme_candidates`] is faster, although it ends with three horizontal reductions
/// and not one.
const WORTH_CANDIDATES: usize = 512;

/// The sum of this many bytes, signed or not, fits in an `i16`: 128 x 255 is 32,640.
const BYTES_IN_AN_I16: usize = 128;

pub(crate) struct IntegerSum<T, const SQUARED: bool>(PhantomData<T>);

impl<T: Element + AsPrimitive<i32>, const SQUARED: bool> Monoid for IntegerSum<T, SQUARED> {
    type Input = T;
    type Total = i32;
    type Output = i32;
    const IDENTITY: i32 = 0;
    const RESUME: Resume<i32, i32> = Some(|sum| sum);

    #[inline(always)]
    fn lift(x: T) -> i32 {
        if SQUARED { x.as_().wrapping_mul(x.as_()) } else { x.as_() }
    }

    #[inline(always)]
    fn merge(a: i32, b: i32) -> i32 {
        a.wrapping_add(b)
    }

    fn finish(total: i32, _: usize) -> i32 {
        total
    }

    #[inline(always)]
    fn fold<S: Simd>(mut total: i32, mut values: &[T]) -> i32 {
        // Bytes are first added as `i16`, of which a vector holds twice as many.
        if size_of::<T>() == 1 && !SQUARED {
            let groups: &[[T; 32]];
            (groups, values) = values.as_chunks();
            for block in groups.chunks(BYTES_IN_AN_I16) {
                let mut sums = [0_i16; 32];
                for group in block {
                    for (sum, x) in sums.iter_mut().zip(group) {
                        *sum += x.as_() as i16;
                    }
                }
                for sum in sums {
                    total = total.wrapping_add(sum.into());
                }
            }
        }
        for &x in values {
            total = total.wrapping_add(Self::lift(x));
        }
        total
    }
}

pub(crate) struct IntegerMean<T>(PhantomData<T>);

impl<T: Element + AsPrimitive<i64>> Monoid for IntegerMean<T> {
    type Input = T;
    type Total = i64;
    type Output = f32;
    const IDENTITY: i64 = 0;
    const RESUME: Resume<f32, i64> = None;

    #[inline(always)]
    fn lift(x: T) -> i64 {
        x.as_()
    }

    #[inline(always)]
    fn merge(a: i64, b: i64) -> i64 {
        a.wrapping_add(b)
    }

    fn finish(total: i64, count: usize) -> f32 {
        (total as f64 / count as f64) as f32
    }
}

/// The maximum, or the minimum as the maximum in reverse.
pub(crate) struct Extreme<T, const LEAST: bool>(PhantomData<T>);

impl<T: Ordered, const LEAST: bool> Monoid for Extreme<T, LEAST> {
    type Input = T;
    type Total = T::Key;
    type Output = T;
    const IDENTITY: T::Key = T::LEAST_KEY;
    const RESUME: Resume<T, T::Key> = Some(Self::lift);

    #[inline(always)]
    fn lift(x: T) -> T::Key {
        if LEAST { x.reversed().key() } else { x.key() }
    }

    #[inline(always)]
    fn merge(a: T::Key, b: T::Key) -> T::Key {
        a.max(b)
    }

    #[inline(always)]
    fn finish(total: T::Key, _: usize) -> T {
        if LEAST { T::from_key(total).reversed() } else { T::from_key(total) }
    }

    #[inline(always)]
    fn fold<S: Simd>(total: T::Key, values: &[T]) -> T::Key {
        // AVX-512 does not gain from this. It makes a sort key in fewer instructions, and may have
        // only one port for maxima.
        if T::FORMAT == Format::F32 && S::LANES < MAX_LANES && values.len() >= WORTH_CANDIDATES {
            let extreme_candidates = extreme_candidates(cast(values));
            // Which of several NaNs wins must not depend on where a row was cut.
            if !extreme_candidates.iter().any(|x| x.is_nan()) {
                return fold_each::<Self>(total, cast(&extreme_candidates));
            }
        }
        fold_each::<Self>(total, values)
    }
}

/// Picks three of the floats with these bits, such that the three include the minimum, the maximum,
/// and a NaN if there is one. Each takes one integer instruction a vector, whereas making a sort
/// key and taking its maximum takes five.
#[inline(always)]
fn extreme_candidates(floats: &[i32]) -> [f32; 3] {
    let mut most_positive = i32::MIN;
    let mut most_negative = 0_u32;
    // Nearest to zero, if all have one sign.
    let mut least = i32::MAX;
    for &bits in floats {
        most_positive = most_positive.max(bits);
        most_negative = most_negative.max(bits.cast_unsigned());
        least = least.min(bits);
    }
    [most_positive.cast_unsigned(), most_negative, least.cast_unsigned()].map(f32::from_bits)
}

pub(crate) struct MinMax<T>(PhantomData<T>);

impl<T: Ordered> Monoid for MinMax<T> {
    type Input = T;
    type Total = (T::Key, T::Key);
    type Output = (T, T);
    const IDENTITY: Self::Total = (T::LEAST_KEY, T::LEAST_KEY);
    const RESUME: Resume<(T, T), Self::Total> =
        Some(|(min, max)| (min.reversed().key(), max.key()));

    #[inline(always)]
    fn lift(x: T) -> Self::Total {
        (x.reversed().key(), x.key())
    }

    #[inline(always)]
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total {
        (a.0.max(b.0), a.1.max(b.1))
    }

    fn finish((min, max): Self::Total, _: usize) -> (T, T) {
        (T::from_key(min).reversed(), T::from_key(max))
    }
}

/// Without their sign, floats order as their bits do, with NaN on top.
pub(crate) struct AbsMax<T>(PhantomData<T>);

macro_rules! abs_max {
    ($($type:ty: $bits:ty => $output:ty, $lift:expr, $resume:expr, $finish:expr;)*) => {$(
        impl Monoid for AbsMax<$type> {
            type Input = $type;
            type Total = $bits;
            type Output = $output;
            const IDENTITY: $bits = 0;
            const RESUME: Resume<$output, $bits> = Some($resume);

            #[inline(always)]
            fn lift(x: $type) -> $bits {
                $lift(x)
            }

            #[inline(always)]
            fn merge(a: $bits, b: $bits) -> $bits {
                a.max(b)
            }

            fn finish(total: $bits, _: usize) -> $output {
                $finish(total)
            }
        }
    )*};
}

abs_max! {
    f32: u32 => f32, |x: f32| x.abs().to_bits(), Self::lift, f32::from_bits;
    f16: u16 => f16, |x: f16| x.to_bits() & 0x7FFF, Self::lift, f16::from_bits;
    bf16: u16 => bf16, |x: bf16| x.to_bits() & 0x7FFF, Self::lift, bf16::from_bits;
    i8: u8 => u8, i8::unsigned_abs, u8::from, u8::from;
    u8: u8 => u8, u8::from, u8::from, u8::from;
    i16: u16 => u16, i16::unsigned_abs, u16::from, u16::from;
    i32: u32 => u32, i32::unsigned_abs, u32::from, u32::from;
}
