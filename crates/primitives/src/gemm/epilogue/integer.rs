//! Finishing sums that stay integers.

use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, copy};
use tilewise_tile::{PANEL, Staging};

use super::{Accumulators, Corner, Epilogue};

#[derive(Clone, Copy, Debug)]
pub(crate) struct IntegerEpilogue<'a> {
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
    pub(crate) compensation: Option<&'a [i32]>,
}

impl Default for IntegerEpilogue<'_> {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.0, compensation: None }
    }
}

impl Epilogue<i32> for IntegerEpilogue<'_> {
    fn finish_rows(
        &self,
        acc: &mut Accumulators<i32>,
        c: MatMut<'_>,
        at: Corner,
        staging: &mut Staging,
    ) {
        let (acc, shape) = (acc.as_flattened_mut(), c.as_ref().shape());
        let earlier = staging.split::<i32, i32>().0.as_flattened_mut();
        if self.beta != 0.0 {
            copy(c.as_ref(), MatMut::rows(earlier, shape, PANEL));
        }
        match [self.alpha, self.beta] {
            [1.0, 0.0] => {}
            [1.0, 1.0] => add_wrapping(acc, earlier),
            factors => add_multiples(acc, earlier, factors.map(f64::from)),
        }
        if let Some(compensation) = self.compensation {
            acc.chunks_exact_mut(PANEL)
                .for_each(|row| add_wrapping(row, &compensation[at.column_of_b..]));
        }
        copy(MatRef::rows(acc, shape, PANEL), c);
    }
}

fn add_wrapping(acc: &mut [i32], other: &[i32]) {
    dispatch!(|_s| {
        for (sum, x) in acc.iter_mut().zip(other) {
            *sum = sum.wrapping_add(*x);
        }
    });
}

fn add_multiples(acc: &mut [i32], other: &[i32], [alpha, beta]: [f64; 2]) {
    dispatch!(|_s| {
        for (sum, &x) in acc.iter_mut().zip(other) {
            *sum = round_wrapping(alpha * f64::from(*sum) + beta * f64::from(x));
        }
    });
}

/// The nearest integer modulo 2^32, with ties to even. A cast would saturate, and not vectorise.
#[inline(always)]
pub(crate) fn round_wrapping(x: f64) -> i32 {
    const MODULUS: f64 = (1_u64 << 32) as f64;
    /// Floats near this are one apart, so adding it leaves an integer in the low bits.
    const UNITS: f64 = (3_u64 << 51) as f64;
    let rest = x - (x / MODULUS).round_ties_even() * MODULUS;
    (rest + UNITS).to_bits() as i32
}
