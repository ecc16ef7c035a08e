//! Sine and cosine, from `x = n * π/2 + r` with `|r| <= π/4`.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use super::{ROUNDER, coefficients, polynomial};
use crate::{Group, Grouped, Lanewise, MAX_LANES, Simd};

/// What π/2 exceeds its nearest `f64` by.
const HALF_PI_REST: f64 = 6.123_233_995_736_766e-17;

/// π/2 as three `f32`. With FMA they reduce arguments up to `NARROW_LIMIT`.
const NARROW: [f32; 3] = {
    let first = FRAC_PI_2 as f32;
    let second = (FRAC_PI_2 - first as f64) as f32;
    [first, second, (FRAC_PI_2 - first as f64 - second as f64 + HALF_PI_REST) as f32]
};
const NARROW_LIMIT: f32 = 65536.0;

/// π/2 as three `f64`. The first two have 24 bits, so that their products with `n` are exact
/// without FMA up to `WIDE_LIMIT`.
const WIDE: [f64; 3] = {
    let first = NARROW[0] as f64;
    let second = NARROW[1] as f64;
    [first, second, FRAC_PI_2 - first - second + HALF_PI_REST]
};
const WIDE_LIMIT: f32 = 268_435_456.0;

/// The sine, within 2 ULP for every argument.
#[inline(always)]
pub fn sin<S: Simd>(s: S, x: S::F32) -> S::F32 {
    s.flip_sign(shifted_sine(s, s.abs(x), 0, f64::sin), s.as_ints(x))
}

/// The cosine, within 2 ULP for every argument.
#[inline(always)]
pub fn cos<S: Simd>(s: S, x: S::F32) -> S::F32 {
    shifted_sine(s, s.abs(x), 1, f64::cos)
}

/// [`sin`] for a group.
#[inline(always)]
pub fn grouped_sin<S: Simd>(g: Grouped<S>, x: Group<S::F32>) -> Group<S::F32> {
    g.flip_sign(shifted_sines(g, g.abs(x), 0, f64::sin), g.as_ints(x))
}

/// [`cos`] for a group.
#[inline(always)]
pub fn grouped_cos<S: Simd>(g: Grouped<S>, x: Group<S::F32>) -> Group<S::F32> {
    shifted_sines(g, g.abs(x), 1, f64::cos)
}

/// The sines and cosines of `factor` times the first `S::LANES` values, with the product in `f64`.
#[inline(always)]
pub fn sin_cos_of_product<S: Simd>(
    s: S,
    factor: f64,
    values: &[f64; MAX_LANES],
) -> (S::F32, S::F32) {
    let mut angles = [0.0; MAX_LANES];
    for lane in 0..S::LANES {
        angles[lane] = factor * values[lane];
    }
    let (r, n) = reduce_wide(s, &angles);
    (sine_in_quadrant(s, r, n), sine_in_quadrant(s, r, n + s.splat_int(1)))
}

/// [`shifted_sine`] for a group, whose vectors go one by one if any argument is large.
#[inline(always)]
fn shifted_sines<S: Simd>(
    g: Grouped<S>,
    mut a: Group<S::F32>,
    quarters: i32,
    exact: fn(f64) -> f64,
) -> Group<S::F32> {
    if S::HAS_FMA && g.all(g.lt(a, g.splat(NARROW_LIMIT))) {
        let (r, n) = reduce_narrow(g, a);
        return sine_in_quadrant(g, r, n + g.splat_int(quarters));
    }
    for vector in &mut a.0 {
        *vector = shifted_sine(g.0, *vector, quarters, exact);
    }
    a
}

/// `sin(a + quarters * π/2)` for `a >= 0`; `exact` is the same function, for huge arguments.
#[inline(always)]
fn shifted_sine<S: Simd>(s: S, a: S::F32, quarters: i32, exact: fn(f64) -> f64) -> S::F32 {
    let narrow = s.lt(a, s.splat(if S::HAS_FMA { NARROW_LIMIT } else { 0.0 }));
    let (narrow_r, narrow_n) = reduce_narrow(s, a);
    if S::HAS_FMA && s.all(narrow) {
        return sine_in_quadrant(s, narrow_r, narrow_n + s.splat_int(quarters));
    }
    let lanes = s.lanes(a);
    let mut angles = [0.0; MAX_LANES];
    for lane in 0..S::LANES {
        angles[lane] = lanes[lane].into();
    }
    let (wide_r, wide_n) = reduce_wide(s, &angles);
    let n = s.as_ints(s.select(narrow, s.as_floats(narrow_n), s.as_floats(wide_n)));
    let y = sine_in_quadrant(s, s.select(narrow, narrow_r, wide_r), n + s.splat_int(quarters));
    if s.all(s.lt(a, s.splat(WIDE_LIMIT))) {
        return y;
    }
    s.vector(&replace_huge(lanes, s.lanes(y), exact))
}

#[cold]
fn replace_huge(
    x: [f32; MAX_LANES],
    mut y: [f32; MAX_LANES],
    exact: fn(f64) -> f64,
) -> [f32; MAX_LANES] {
    for (x, y) in x.into_iter().zip(&mut y).filter(|(x, _)| *x >= WIDE_LIMIT) {
        *y = exact(x.into()) as f32;
    }
    y
}

/// `r`, and an integer whose low bits are `n`.
#[inline(always)]
fn reduce_narrow<S: Lanewise>(s: S, x: S::F32) -> (S::F32, S::I32) {
    let rounded = s.mul_add(x, s.splat(FRAC_2_PI as f32), s.splat(ROUNDER));
    let n = rounded - s.splat(ROUNDER);
    let mut r = x;
    for part in 0..3 {
        r = s.mul_add(n, s.splat(-NARROW[part]), r);
    }
    (r, s.as_ints(rounded))
}

/// The same in `f64` lanes, which the compiler vectorises.
#[inline(always)]
fn reduce_wide<S: Simd>(s: S, x: &[f64; MAX_LANES]) -> (S::F32, S::I32) {
    const WIDE_ROUNDER: f64 = 6_755_399_441_055_744.0;
    let mut r = [0.0; MAX_LANES];
    let mut n_bits = [0.0; MAX_LANES];
    for lane in 0..S::LANES {
        let rounded = x[lane] * FRAC_2_PI + WIDE_ROUNDER;
        let n = rounded - WIDE_ROUNDER;
        r[lane] = (((x[lane] - n * WIDE[0]) - n * WIDE[1]) - n * WIDE[2]) as f32;
        n_bits[lane] = f32::from_bits(rounded.to_bits() as u32 & 3);
    }
    (s.vector(&r), s.as_ints(s.vector(&n_bits)))
}

#[inline(always)]
fn sine_in_quadrant<S: Lanewise>(s: S, r: S::F32, n: S::I32) -> S::F32 {
    let square = r * r;
    let sine = s.mul_add(polynomial(s, square, &coefficients::SIN) * square, r, r);
    let cosine = s.mul_add(polynomial(s, square, &coefficients::COS), square, s.splat(1.0));
    let odd = s.lt_int(s.shl(n, 31), s.splat_int(0));
    s.flip_sign(s.select(odd, cosine, sine), s.shl(n, 30))
}
