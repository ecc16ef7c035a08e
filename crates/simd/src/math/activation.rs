//! Saturating functions, and the activations made of them.

use std::f32::consts::LOG2_E;

use super::exponential::{exp_parts, exp2};
use super::{coefficients, polynomial};
use crate::Lanewise;

/// `max(x, 0)`. NaN stays NaN.
#[inline(always)]
pub fn relu<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    s.max(s.splat(0.0), x)
}

/// The hyperbolic tangent, within 2 ULP and never beyond ±1: an odd polynomial near zero, and
/// `1 - 2 / (e^2x + 1)` elsewhere.
#[inline(always)]
pub fn tanh<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    let a = s.min(s.splat(10.0), s.abs(x));
    let square = a * a;
    let near = s.mul_add(polynomial(s, square, &coefficients::TANH) * square, a, a);
    let is_near = s.lt(a, s.splat(0.625));
    // Under a soft cap, nearly all scores are.
    if s.all(is_near) {
        return s.flip_sign(near, s.as_ints(x));
    }
    let (factor, n) = exp_parts(s, a + a);
    let far = s.splat(1.0) - s.splat(2.0) / (s.scale_normal(factor, n) + s.splat(1.0));
    s.flip_sign(s.select(is_near, near, far), s.as_ints(x))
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
