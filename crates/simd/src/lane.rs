//! The stored types that a vector can be loaded from and stored to.

use crate::math::round_to_int;
use crate::{MAX_LANES, Simd};

/// A stored type, as a run-time value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant is the type of that name")]
pub enum Format {
    F32,
    F16,
    Bf16,
    I8,
    U8,
    I16,
    I32,
}

impl Format {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }

    /// The name of the Rust type.
    pub const fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "i8", "u8", "i16", "i32"][self as usize]
    }

    /// Whether this is one of the three float types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}

/// A type that widens to, and narrows from, the lanes of an `f32` vector.
///
/// # Safety
///
/// The type has no padding, is at most four bytes, and every bit pattern is a value.
pub unsafe trait Lane: Copy + Send + Sync + 'static {
    /// All bits clear.
    const ZERO: Self;
    /// Converts the first `S::LANES` values.
    fn widen<S: Simd>(s: S, values: &[Self; MAX_LANES]) -> S::F32;
    /// Converts into the first `S::LANES` values.
    fn narrow<S: Simd>(s: S, x: S::F32) -> [Self; MAX_LANES];
}

/// The bits of an IEEE half-precision float.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// A byte that travels through the lanes as the bits of an `i32`, not as its value. So does `i16`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Bits<T>(pub T);

macro_rules! lane {
    ($type:ty = $zero:expr, |$s:ident, $values:ident| $widen:expr, |$x:ident| $narrow:expr) => {
        // SAFETY: each use below is a primitive number of at most four bytes, or wraps one.
        unsafe impl Lane for $type {
            const ZERO: Self = $zero;
            #[inline(always)]
            fn widen<S: Simd>($s: S, $values: &[Self; MAX_LANES]) -> S::F32 {
                $widen
            }
            #[inline(always)]
            fn narrow<S: Simd>($s: S, $x: S::F32) -> [Self; MAX_LANES] {
                $narrow
            }
        }
    };
}

lane!(f32 = 0.0, |s, v| s.vector(v), |x| s.lanes(x));
lane!(F16 = F16(0), |s, v| s.widen_f16(&recast(*v)), |x| recast(s.narrow_f16(x)));
lane!(Bf16 = Bf16(0), |s, v| s.as_floats(s.shl(s.widen_i16(&recast(*v)), 16)), |x| {
    let bits = s.as_ints(x);
    let to_even = s.splat_int(0x7FFF) + (s.shr(bits, 16) & s.splat_int(1));
    let quiet = s.as_floats(bits | s.splat_int(0x0040_0000));
    let rounded = s.select(s.eq(x, x), s.as_floats(bits + to_even), quiet);
    recast(s.narrow_i16(s.shr(s.as_ints(rounded), 16)))
});
// Symmetric quantisation: the range is ±127, and NaN becomes 0.
lane!(i8 = 0, |s, v| s.to_float(s.widen_i8(v)), |x| {
    let clamped = s.max(s.splat(-127.0), s.min(s.splat(127.0), x));
    s.narrow_i8(round_to_int(s, s.select(s.eq(x, x), clamped, s.splat(0.0))))
});
// These carry bits, not values.
lane!(i16 = 0, |s, v| s.as_floats(s.widen_i16(v)), |x| s.narrow_i16(s.as_ints(x)));
lane!(Bits<i8> = Bits(0), |s, v| s.as_floats(s.widen_i8(&recast(*v))), |x| {
    recast(s.narrow_i8(s.as_ints(x)))
});
lane!(Bits<u8> = Bits(0), |s, v| s.as_floats(s.widen_i8(&recast(*v)) & s.splat_int(0xFF)), |x| {
    recast(s.narrow_i8(s.shr(s.shl(s.as_ints(x), 24), 24)))
});

#[inline(always)]
fn recast<T: Lane, U: Lane>(values: [T; MAX_LANES]) -> [U; MAX_LANES] {
    const { assert!(size_of::<T>() == size_of::<U>()) };
    // SAFETY: the sizes are asserted equal, and `Lane` types accept any bits.
    unsafe { std::mem::transmute_copy(&values) }
}

/// Evaluates `body` with `T` naming the lane type of a float [`Format`].
#[macro_export]
macro_rules! with_float {
    ($format:expr, |$T:ident| $body:expr) => {
        match $format {
            $crate::Format::F32 => {
                type $T = f32;
                $body
            }
            $crate::Format::F16 => {
                type $T = $crate::F16;
                $body
            }
            $crate::Format::Bf16 => {
                type $T = $crate::Bf16;
                $body
            }
            other => unreachable!("{other:?} is not a float format"),
        }
    };
}
