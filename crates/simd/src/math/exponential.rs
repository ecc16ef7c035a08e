//! Exponentials and the logarithm.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::{ROUNDER, coefficients, polynomial, round};
use crate::Lanewise;

/// ln 2 in two parts. The first has nine bits, so its product with an exponent is exact without FMA.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// A softmax weight of 2 to minus this is zero. The products of larger ones with values stay clear
/// of subnormals, each of which would cost a hundred cycles.
const VANISHING_POWER: u32 = 100;

/// `e^x` as a factor near 1 and a power of two, for `|x| < 170`.
#[inline(always)]
fn exp_parts<S: Lanewise>(s: S, x: S::F32) -> (S::F32, S::F32) {
    let n = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER)) - s.splat(ROUNDER);
    let r = s.mul_add(n, s.splat(-LN_2_LOW), s.mul_add(n, s.splat(-LN_2_HIGH), x));
    (s.mul_add(polynomial(s, r, &coefficients::EXP), r, s.splat(1.0)), n)
}

/// `e^x`, within 2 ULP: `2^n * e^r`, with `|r| <= ln(2) / 2`.
#[inline(always)]
pub fn exp<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    // Here every result is normal.
    if s.all(s.lt(s.abs(x), s.splat(86.0))) {
        let (factor, n) = exp_parts(s, x);
        return s.scale_normal(factor, n);
    }
    // Rounding a result to zero is as slow as making a subnormal, and -inf is common in logits.
    let vanishes = s.lt(x, s.splat(-104.0));
    let (factor, n) = exp_parts(s, s.select(vanishes, s.splat(0.0), s.min(s.splat(89.0), x)));
    s.select(vanishes, s.splat(0.0), s.scale(factor, n))
}

/// `2^x` for `|x| < 126`, to about 2e-7.
#[inline(always)]
pub(super) fn exp2<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    let n = round(s, x);
    let r = x - n;
    s.scale_normal(s.mul_add(polynomial(s, r, &coefficients::EXP2), r, s.splat(1.0)), n)
}

/// `e^x` for a score less its maximum: exactly 1 at 0, exactly 0 below -69, and NaN for NaN.
///
/// The error is below 3e-7 of the largest weight.
#[inline(always)]
pub fn softmax_weight<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    // The power of two is built with an exponent field that is 0 where weights vanish, which makes
    // it zero with no comparison. That leaves it too small by a factor that the polynomial makes up.
    const MAKE_UP: f32 = (1 << (127 - VANISHING_POWER)) as f32;
    let offset = ROUNDER + VANISHING_POWER as f32;
    let lowest = -(VANISHING_POWER as f32) * LN_2;
    let x = s.max(s.splat(lowest), x);
    let field = s.mul_add(x, s.splat(LOG2_E), s.splat(offset));
    let r = s.mul_add(x, s.splat(LOG2_E), s.splat(offset) - field);
    let slope = polynomial(s, r, &const { scaled(coefficients::EXP2, MAKE_UP) });
    s.mul_add(slope, r, s.splat(MAKE_UP)) * s.as_floats(s.shl(s.as_ints(field), 23))
}

const fn scaled<const N: usize>(mut values: [f32; N], factor: f32) -> [f32; N] {
    let mut index = 0;
    while index < N {
        values[index] *= factor;
        index += 1;
    }
    values
}

/// The natural logarithm, within 1 ULP with FMA and 2 without: `e * ln(2) + ln(m)`, with `m` within √2 of 1.
#[inline(always)]
pub fn log<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    // Adding the smallest normal's bits carries infinity and NaN into the sign.
    let one_binade = s.splat_int(1 << 23);
    if s.all(s.lt_int(s.splat_int((2 << 23) - 1), s.as_ints(x) + one_binade)) {
        return log_of_normal(s, x, s.splat_int(0));
    }
    // A subnormal's bits, read as an integer, are its value times 2^149.
    let subnormal = s.lt(x, s.splat(f32::MIN_POSITIVE));
    let normal = s.select(subnormal, s.to_float(s.as_ints(x)), x);
    let excess = s.select(subnormal, s.as_floats(s.splat_int(149 << 23)), s.splat(0.0));
    let y =
        s.select(s.lt(x, s.splat(f32::INFINITY)), log_of_normal(s, normal, s.as_ints(excess)), x);
    let y = s.select(s.eq(x, s.splat(0.0)), s.splat(f32::NEG_INFINITY), y);
    s.select(s.lt(x, s.splat(0.0)), s.splat(f32::NAN), y)
}

/// `ln(x / 2^n)`, where `excess` has `n` in the place of a float's exponent.
#[inline(always)]
fn log_of_normal<S: Lanewise>(s: S, x: S::F32, excess: S::I32) -> S::F32 {
    // The exponent stays in its place, and the constants make up for that.
    const PLACE: f32 = (1 << 23) as f32;
    let exponent = (s.as_ints(x) - s.as_ints(s.splat(FRAC_1_SQRT_2))) & s.splat_int(-1 << 23);
    let e = s.to_float(exponent - excess);
    let f = s.as_floats(s.as_ints(x) - exponent) - s.splat(1.0);
    let slope = polynomial(s, f, &coefficients::LOG) * f;
    if S::HAS_FMA {
        return s.mul_add(e, s.splat(LN_2 / PLACE), s.mul_add(slope, f, f));
    }
    let small = s.mul_add(slope, f, s.mul_add(e, s.splat(LN_2_LOW / PLACE), f));
    s.mul_add(e, s.splat(LN_2_HIGH / PLACE), small)
}
