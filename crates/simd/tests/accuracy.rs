//! Holds the vector maths to its documented bounds, on every tier at once.
//!
//! The everyday run samples. `TILEWISE_FULL_SWEEP=1` tries all 2^32 inputs of each function.

use rayon::prelude::*;
use tilewise_simd::{Grouped, Simd, Tier, dispatch, each_vector, math};

const BATCH: u64 = 1024;

#[derive(Clone, Copy, Debug)]
enum Bound {
    Ulp(f64),
    /// 1 ULP on a tier with FMA, and 2 on one without.
    Faithful,
    /// `|error| <= factor * (|exact| + 1/4)`: relative for large results, absolute for small ones.
    Mixed(f64),
}

/// What turns an absolute error at `exact` into the bound's unit.
fn per_unit(bound: Bound, exact: f64) -> f64 {
    match bound {
        Bound::Ulp(_) | Bound::Faithful => {
            let binade = f64::from_bits(exact.to_bits() & (0x7FF << 52));
            1.0 / (binade.max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON))
        }
        Bound::Mixed(_) => 1.0 / (exact.abs() + 0.25),
    }
}

/// Zero if both are the same infinity or both NaN, and infinite if only one is special.
#[inline(always)]
fn error(got: f32, exact: f64, per_unit: f64) -> f64 {
    let error = (f64::from(got) - exact).abs() * per_unit;
    let same_special =
        (got.is_infinite() & (got == exact as f32)) | (got.is_nan() & exact.is_nan());
    let error = if error.is_nan() { f64::INFINITY } else { error };
    if same_special { 0.0 } else { error }
}

fn has_fma<S: Simd>(_: S) -> bool {
    S::HAS_FMA
}

fn sweep(name: &str, bound: Bound, exact: fn(f64) -> f64, ours: fn(Tier, &mut [f32])) {
    let step = if std::env::var_os("TILEWISE_FULL_SWEEP").is_some() { 1 } else { 8191 };
    let tiers: Vec<_> = Tier::available().collect();
    let worst_of = |inputs: Vec<f32>| -> Vec<f64> {
        let wanted: Vec<_> = inputs.iter().map(|&x| exact(x.into())).collect();
        let units: Vec<_> = wanted.iter().map(|&exact| per_unit(bound, exact)).collect();
        let on_tier = |&tier| {
            let mut got = inputs.clone();
            ours(tier, &mut got);
            // Errors order as their bits do, and a maximum of integers vectorises.
            f64::from_bits(dispatch!(|_s| {
                let mut worst = 0;
                for ((&got, &exact), &unit) in got.iter().zip(&wanted).zip(&units) {
                    worst = worst.max(error(got, exact, unit).to_bits());
                }
                worst
            }))
        };
        tiers.iter().map(on_tier).collect()
    };
    let special = [0.0, 1.0, f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-45, 88.72284];
    let special = worst_of(special.iter().flat_map(|&x| [x, -x]).collect());
    let limit = |&tier: &Tier| match bound {
        Bound::Ulp(limit) | Bound::Mixed(limit) => limit,
        Bound::Faithful => {
            if dispatch!(tier, |s| has_fma(s)) {
                1.0
            } else {
                2.0
            }
        }
    };
    let are_within =
        |errors: &[f64]| errors.iter().zip(&tiers).all(|(&error, tier)| error <= limit(tier));
    let worst = (0..(1_u64 << 32).div_ceil(BATCH * step))
        .into_par_iter()
        .map(|batch| {
            let first = (batch * BATCH * step) as u32;
            let step = step as u32;
            let worst = worst_of(
                (0..BATCH as u32).map(|i| f32::from_bits(first.wrapping_add(i * step))).collect(),
            );
            assert!(are_within(&worst), "{name} errs by {worst:?} after {first:#x}");
            worst
        })
        .reduce(|| special.clone(), |a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect());
    for (tier, error) in tiers.iter().zip(&worst) {
        println!("{name} on {}: {error:.3e}, bound {bound:?}", tier.name());
    }
    assert!(are_within(&worst));
}

/// `x * gate`, with the limit of zero at -inf.
fn gated(x: f64, gate: f64) -> f64 {
    if gate == 0.0 { 0.0 } else { x * gate }
}

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

macro_rules! on_tier {
    ($function:ident) => {
        |tier: Tier, values: &mut [f32]| {
            #[inline(always)]
            fn kernel<S: Simd>(s: S, values: &mut [f32]) {
                each_vector!(S, values.len(), |lanes| {
                    let y = math::$function(s, s.load(&values[lanes()]));
                    s.store(&mut values[lanes()], y);
                });
            }
            dispatch!(tier, |s| kernel(s, values))
        }
    };
}

macro_rules! bounds {
    ($($function:ident: $bound:expr, $exact:expr;)*) => {$(
        #[test]
        fn $function() {
            sweep(stringify!($function), $bound, $exact, on_tier!($function));
        }
    )*};
}

bounds! {
    exp: Bound::Faithful, f64::exp;
    log: Bound::Faithful, f64::ln;
    sin: Bound::Ulp(2.0), f64::sin;
    cos: Bound::Ulp(2.0), f64::cos;
    tanh: Bound::Faithful, f64::tanh;
    erf: Bound::Ulp(2.0), libm::erf;
    relu: Bound::Ulp(0.0), |x| if x < 0.0 { 0.0 } else { x };
    sigmoid: Bound::Mixed(4e-7), logistic;
    softplus: Bound::Mixed(4e-7), |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
    swish: Bound::Mixed(4e-7), |x| gated(x, logistic(x));
    gelu: Bound::Mixed(4e-7), |x| gated(x, libm::erfc(-x / 2_f64.sqrt()) / 2.0);
    gelu_tanh: Bound::Mixed(4e-7), |x| gated(x, logistic(2.0 * 0.7978845608028654 * (x + 0.044715 * x * x * x)));
    gelu_sigmoid: Bound::Mixed(4e-7), |x| gated(x, logistic(1.702 * x));
}

#[test]
fn a_group_gives_the_bits_of_its_vectors() {
    fn check<S: Simd>(s: S, x: &[f32]) {
        macro_rules! same {
            ($($function:ident)*) => { same!($($function: $function)*) };
            ($($function:ident: $on_group:ident)*) => {$(
                let group = math::$on_group(Grouped(s), Grouped(s).load(x));
                for (vector, x) in group.0.into_iter().zip(x.chunks(S::LANES)) {
                    let [grouped, alone] = [vector, math::$function(s, s.load(x))].map(|y| s.lanes(y).map(|y| (!y.is_nan()).then(|| y.to_bits())));
                    assert_eq!(grouped, alone);
                }
            )*};
        }
        same!(exp log tanh erf sigmoid softplus swish gelu gelu_tanh gelu_sigmoid softmax_weight);
        same!(sin: grouped_sin cos: grouped_cos);
    }
    for first in (0..=u32::MAX).step_by(1 << 25) {
        let x = Vec::from_iter((0..64).map(|i| f32::from_bits(first.wrapping_add(i * 1_000_003))));
        Tier::available().for_each(|tier| dispatch!(tier, |s| check(s, &x)));
    }
}

#[test]
fn special_values_are_exact() {
    let inf = f32::INFINITY;
    let check = |ours: fn(Tier, &mut [f32]), cases: &[(f32, f32)]| {
        for tier in Tier::available() {
            for &(x, want) in cases {
                let mut got = [x];
                ours(tier, &mut got);
                assert_eq!(got[0].to_bits(), want.to_bits(), "{x} on {tier:?}");
            }
        }
    };
    check(on_tier!(exp), &[(0.0, 1.0), (-inf, 0.0)]);
    check(on_tier!(log), &[(1.0, 0.0), (-0.0, -inf)]);
    check(on_tier!(sin), &[(0.0, 0.0), (-0.0, -0.0)]);
    check(on_tier!(cos), &[(-0.0, 1.0)]);
    check(on_tier!(tanh), &[(-0.0, -0.0), (inf, 1.0), (-inf, -1.0), (9.5, 1.0)]);
    check(on_tier!(erf), &[(-0.0, -0.0), (inf, 1.0), (-inf, -1.0)]);
    check(on_tier!(sigmoid), &[(inf, 1.0), (-inf, 0.0), (0.0, 0.5)]);
    check(on_tier!(softmax_weight), &[(0.0, 1.0), (-95.0, 0.0), (f32::MIN, 0.0), (-inf, 0.0)]);
    for activation in [on_tier!(swish), on_tier!(gelu), on_tier!(gelu_tanh), on_tier!(gelu_sigmoid)]
    {
        check(activation, &[(-inf, 0.0), (0.0, 0.0), (1e30, 1e30)]);
    }
}
