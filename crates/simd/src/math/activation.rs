//! Saturating functions, and the activations made of them.

use std::f32::consts::{LN_2, LOG2_E};

use super::exponential::{exp, exp2, log};
use super::{ROUNDER, coefficients, piecewise, polynomial};
use crate::Lanewise;

/// `max(x, 0)`. NaN stays NaN.
#[inline(always)]
pub fn relu<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    s.max(s.splat(0.0), x)
}

/// `max(x, 0)²`. NaN stays NaN.
#[inline(always)]
pub fn squared_relu<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    relu(s, x) * relu(s, x)
}

/// `ln(1 + e^x)`, as `max(x, 0) + ln(1 + e^-|x|)`, and zero where that would be subnormal.
#[inline(always)]
pub fn softplus<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    const LIMIT: f32 = 85.0;
    let one = s.splat(1.0);
    let small = exp(s, s.flip_sign(s.min(s.splat(LIMIT), s.abs(x)), s.splat_int(i32::MIN)));
    let sum = one + small;
    // The second term is what rounding the sum lost. It keeps the relative error small for negative `x`.
    let y = relu(s, x) + (log(s, sum) + (small - (sum - one)) / sum);
    s.select(s.lt(x, s.splat(-LIMIT)), s.splat(0.0), y)
}

/// The hyperbolic tangent, within 1 ULP with FMA and 2 without, and never beyond ±1.
#[inline(always)]
pub fn tanh<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    let a = s.min(s.splat(10.0), s.abs(x));
    s.flip_sign(if S::HAS_TABLES { tanh_in_pieces(s, a) } else { tanh_by_exp(s, a) }, s.as_ints(x))
}

/// A polynomial for each quarter of an octave. It takes a third of the multiplications, and no division.
#[inline(always)]
fn tanh_in_pieces<S: Lanewise>(s: S, a: S::F32) -> S::F32 {
    // The first piece reaches from 0 to here.
    const FIRST_END: f32 = 5.0 / 64.0;
    let [centres, values, slopes @ ..] = &coefficients::TANH_PIECES;
    let piece = s.shr(s.as_ints(s.max(a, s.splat(FIRST_END.next_down()))), 21);
    let r = a - s.entries(centres, piece);
    let value = s.select(s.lt(a, s.splat(FIRST_END)), a, s.entries(values, piece));
    s.mul_add(piecewise(s, r, piece, slopes), r, value)
}

/// An odd polynomial near zero, and `1 - 2 / (e^2a + 1)` elsewhere.
#[inline(always)]
fn tanh_by_exp<S: Lanewise>(s: S, a: S::F32) -> S::F32 {
    let square = a * a;
    let near = s.mul_add(polynomial(s, square, &coefficients::TANH) * square, a, a);
    let is_near = s.lt(a, s.splat(0.90625));
    // Under a soft cap, nearly all scores are.
    if s.all(is_near) {
        return near;
    }
    // An error in `e^2a` shrinks as `n` grows, so ln 2 needs no second part.
    let n = s.mul_add(a, s.splat(2.0 * LOG2_E), s.splat(ROUNDER)) - s.splat(ROUNDER);
    let r = s.mul_add(n, s.splat(-LN_2), a + a);
    let power = s.scale_normal(s.splat(1.0), n);
    // The 1 joins the exponential before that is rounded.
    let denominator =
        s.mul_add(polynomial(s, r, &coefficients::EXP), r * power, power + s.splat(1.0));
    let far = s.splat(1.0) - s.splat(2.0) / denominator;
    s.select(is_near, near, far)
}

/// The error function, within 2 ULP: an odd polynomial below 1, and `1 - 2^p(x)` above.
#[inline(always)]
pub fn erf<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    let a = s.min(s.splat(4.0), s.abs(x));
    let near = s.mul_add(polynomial(s, a * a, &coefficients::ERF), a, a);
    let far = s.splat(1.0) - exp2(s, polynomial(s, a - s.splat(1.0), &coefficients::LOG2_ERFC));
    s.flip_sign(s.select(s.lt(a, s.splat(1.0)), near, far), s.as_ints(x))
}

/// `x * Φ(x)`, as `max(x, 0) - |x| * Φ(-|x|)`, which does not cancel for negative `x`.
#[inline(always)]
pub fn gelu<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    if S::HAS_TABLES {
        // Five pieces to a unit, of which the last is 0.
        let a = s.min(s.splat(31.0 / 5.0), s.abs(x));
        let piece = s.mul_add(a, s.splat(5.0), s.splat(ROUNDER));
        let r = s.mul_add(a, s.splat(5.0), s.splat(ROUNDER) - piece);
        let tail = piecewise(s, r, s.as_ints(piece), &coefficients::NORMAL_TAIL_PIECES);
        return s.mul_add(s.flip_sign(a, s.splat_int(i32::MIN)), tail, relu(s, x));
    }
    const NEGLIGIBLE_FROM: f32 = 6.0;
    let a = s.min(s.splat(NEGLIGIBLE_FROM), s.abs(x));
    let tail = exp2(s, polynomial(s, a, &coefficients::LOG2_NORMAL_TAIL));
    let positive = relu(s, x);
    let y = s.mul_add(s.flip_sign(a, s.splat_int(i32::MIN)), tail, positive);
    s.select(s.lt(a, s.splat(NEGLIGIBLE_FROM)), y, positive)
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    over_one_plus_exp2(s, s.splat(1.0), x * s.splat(-LOG2_E))
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn swish<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    over_one_plus_exp2(s, x, x * s.splat(-LOG2_E))
}

/// `x * sigmoid(1.702 * x)`.
#[inline(always)]
pub fn gelu_sigmoid<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    over_one_plus_exp2(s, x, x * s.splat(-1.702 * LOG2_E))
}

/// GELU's tanh form, using `(1 + tanh(u)) / 2 = sigmoid(2u)`.
#[inline(always)]
pub fn gelu_tanh<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    use std::f64::consts;
    const LINEAR: f64 = -consts::SQRT_2 * consts::FRAC_2_SQRT_PI * consts::LOG2_E;
    let slope = s.mul_add(x * x, s.splat((LINEAR * 0.044715) as f32), s.splat(LINEAR as f32));
    over_one_plus_exp2(s, x, x * slope)
}

/// `numerator / (1 + 2^t)`, and zero once that would be subnormal for a numerator of 1.
#[inline(always)]
fn over_one_plus_exp2<S: Lanewise>(s: S, numerator: S::F32, t: S::F32) -> S::F32 {
    const LIMIT: f32 = 125.0;
    let y = numerator / (s.splat(1.0) + exp2(s, s.max(s.splat(-LIMIT), s.min(s.splat(LIMIT), t))));
    s.select(s.lt(s.splat(LIMIT), t), s.splat(0.0), y)
}
