//! The stored types that a vector can be loaded from and stored to.

use crate::math::{round_to_bf16, round_to_int};
use crate::{MAX_LANES, Simd};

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
    recast(s.narrow_i16(s.shr(s.as_ints(round_to_bf16(s, x)), 16)))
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

/// The whole elements in `bytes`. Panics if they are misaligned.
#[inline]
pub fn lanes_of<T: Lane>(bytes: &[u8]) -> &[T] {
    assert!(bytes.as_ptr().cast::<T>().is_aligned());
    // SAFETY: alignment is asserted, the length rounds down, and a `Lane` accepts any bits.
    unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) }
}

/// The whole elements in `bytes`. Panics if they are misaligned.
#[inline]
pub fn lanes_of_mut<T: Lane>(bytes: &mut [u8]) -> &mut [T] {
    assert!(bytes.as_ptr().cast::<T>().is_aligned());
    let len = bytes.len() / size_of::<T>();
    // SAFETY: alignment is asserted, the length rounds down, and a `Lane` accepts any bits.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), len) }
}

/// Converts `from` into `to`, which is as long.
#[inline(always)]
pub fn convert<S: Simd, T: Lane, U: Lane>(s: S, from: &[T], to: &mut [U]) {
    let len = from.len();
    let to = &mut to[..len];
    if len < S::LANES {
        return s.store(to, s.load(from));
    }
    for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
        s.store(to, s.load(from));
    }
    // A last vector that overlaps is faster than a partial one.
    if !len.is_multiple_of(S::LANES) {
        let last = len - S::LANES;
        s.store(&mut to[last..], s.load(&from[last..]));
    }
}
