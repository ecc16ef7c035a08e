//! Elementary functions on vectors.
//!
//! A lane's result never depends on the other lanes. `tests/accuracy.rs` holds each function to
//! its bound, on every tier.

mod activation;
#[rustfmt::skip]
mod coefficients;
mod exponential;
mod trigonometric;

pub use activation::{
    erf, gelu, gelu_sigmoid, gelu_tanh, relu, sigmoid, softplus, squared_relu, swish, tanh,
};
pub use exponential::{exp, log, softmax_weight};
pub use trigonometric::{cos, grouped_cos, grouped_sin, sin, sin_cos_of_product};

use crate::Lanewise;

/// Adding this to a float below 2^22 rounds it to a whole number, which is left in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Rounds values below 2^22 to whole numbers, ties to even.
#[inline(always)]
pub fn round<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    (x + s.splat(ROUNDER)) - s.splat(ROUNDER)
}

/// Rounds values below 2^22 to integers, ties to even.
#[inline(always)]
pub fn round_to_int<S: Lanewise>(s: S, x: S::F32) -> S::I32 {
    s.as_ints(x + s.splat(ROUNDER)) - s.as_ints(s.splat(ROUNDER))
}

/// Horner's rule, on coefficients from the constant term up.
#[inline(always)]
fn polynomial<S: Lanewise, const N: usize>(s: S, x: S::F32, coefficients: &[f32; N]) -> S::F32 {
    let mut sum = s.splat(coefficients[N - 1]);
    for power in 2..N + 1 {
        sum = s.mul_add(sum, x, s.splat(coefficients[N - power]));
    }
    sum
}

/// The same, with each lane's coefficients from its own `piece` of the tables.
#[inline(always)]
fn piecewise<S: Lanewise>(s: S, x: S::F32, piece: S::I32, tables: &[[f32; 32]]) -> S::F32 {
    let mut sum = s.entries(&tables[tables.len() - 1], piece);
    for power in 2..tables.len() + 1 {
        sum = s.mul_add(sum, x, s.entries(&tables[tables.len() - power], piece));
    }
    sum
}

/// The nearest bf16, with ties to even. NaN stays NaN.
#[inline(always)]
pub fn round_to_bf16<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    let bits = s.as_ints(x);
    let to_even = s.splat_int(0x7FFF) + (s.shr(bits, 16) & s.splat_int(1));
    let quiet = s.as_floats(bits | s.splat_int(0x0040_0000));
    let rounded = s.select(s.eq(x, x), s.as_floats(bits + to_even), quiet);
    s.as_floats(s.as_ints(rounded) & s.splat_int(-1 << 16))
}
