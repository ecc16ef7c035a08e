//! Making blocks from floats.
//!
//! Each search tries several scales, and keeps the one whose weights have the least squared error.
//! The code is scalar Rust over eight groups at once, which the compiler vectorises, so the blocks
//! are bit-identical on every tier.

mod centred;
mod q4_k;

use tilewise_dtypes::f16;
use tilewise_simd::dispatch;

use super::{CHUNK, GROUP, GROUPS};

/// One number for each group of a chunk.
type PerGroup = [f32; GROUPS];
/// A chunk as `[weight][group]`.
type Transposed = [PerGroup; GROUP];

/// The way to quantise weights to one format.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    /// The largest magnitude whose scale is still an `f16`.
    pub limit: f32,
    search: fn(&Transposed, &mut [u8]),
}

const LARGEST_SCALE: f32 = f16::MAX.to_f32_const();
pub(super) const Q8_0: Quantizer = Quantizer {
    limit: 127.0 * LARGEST_SCALE,
    search: |x, out| dispatch!(|_s| centred::q8_0(x, out)),
};
pub(super) const Q4_0: Quantizer = Quantizer {
    limit: 8.0 * LARGEST_SCALE,
    search: |x, out| dispatch!(|_s| centred::q4_0(x, out)),
};
pub(super) const Q4_K: Quantizer = Quantizer {
    limit: 63.0 * LARGEST_SCALE,
    search: |x, out| dispatch!(|_s| q4_k::quantize(x, out)),
};

impl Quantizer {
    /// Quantises whole blocks of at most one chunk, with magnitudes within the limit.
    pub fn quantize(self, weights: &[f32], blocks: &mut [u8]) {
        let mut x = [[0.0; GROUPS]; GROUP];
        for (index, &weight) in weights.iter().take(CHUNK).enumerate() {
            x[index % GROUP][index / GROUP] = weight;
        }
        (self.search)(&x, blocks);
    }
}

/// For each group, the weights `code * scale + minimum`, with codes within some bounds.
#[derive(Clone, Copy)]
struct Grid {
    scale: PerGroup,
    minimum: PerGroup,
}

/// How the nearest codes on a grid fit the weights.
#[derive(Default)]
struct Fit {
    error: PerGroup,
    codes: PerGroup,
    squared_codes: PerGroup,
    products: PerGroup,
}

impl Grid {
    /// The nearest code of each weight.
    #[inline(always)]
    fn codes(&self, x: &Transposed, [least, greatest]: [f32; 2]) -> Transposed {
        // Floats near 1.5 x 2^23 are one apart, so adding this and subtracting it again rounds to
        // an integer.
        const ROUNDER: f32 = (3 << 22) as f32;
        let inverse = per_group(|g| if self.scale[g] == 0.0 { 0.0 } else { 1.0 / self.scale[g] });
        let mut codes = *x;
        for codes in &mut codes {
            for g in 0..GROUPS {
                let code = (codes[g] - self.minimum[g]) * inverse[g];
                let code = if code > least { code } else { least };
                let code = if code < greatest { code } else { greatest };
                codes[g] = (code + ROUNDER) - ROUNDER;
            }
        }
        codes
    }

    #[inline(always)]
    fn fit(&self, x: &Transposed, bounds: [f32; 2]) -> Fit {
        let mut fit = Fit::default();
        for (codes, x) in self.codes(x, bounds).iter().zip(x) {
            for g in 0..GROUPS {
                let difference = codes[g] * self.scale[g] + self.minimum[g] - x[g];
                fit.error[g] += difference * difference;
                fit.codes[g] += codes[g];
                fit.squared_codes[g] += codes[g] * codes[g];
                fit.products[g] += codes[g] * x[g];
            }
        }
        fit
    }
}

/// The best grid so far, for each group.
struct Best {
    grid: Grid,
    error: PerGroup,
}

impl Best {
    #[inline(always)]
    fn new(grid: Grid, x: &Transposed, bounds: [f32; 2]) -> Self {
        Self { grid, error: grid.fit(x, bounds).error }
    }

    #[inline(always)]
    fn offer(&mut self, grid: Grid, x: &Transposed, bounds: [f32; 2]) {
        let error = grid.fit(x, bounds).error;
        for g in 0..GROUPS {
            if error[g] < self.error[g] {
                self.error[g] = error[g];
                self.grid.scale[g] = grid.scale[g];
                self.grid.minimum[g] = grid.minimum[g];
            }
        }
    }
}

#[inline(always)]
fn per_group(mut value: impl FnMut(usize) -> f32) -> PerGroup {
    let mut values = [0.0; GROUPS];
    for g in 0..GROUPS {
        values[g] = value(g);
    }
    values
}

/// Combines each group's weights, starting from zero.
#[inline(always)]
fn fold(x: &Transposed, combine: impl Fn(f32, f32) -> f32) -> PerGroup {
    let mut totals = [0.0; GROUPS];
    for x in x {
        totals = per_group(|g| combine(totals[g], x[g]));
    }
    totals
}

/// The nearest number that a block can store as a factor.
#[inline(always)]
fn storable(factor: f32) -> f32 {
    f16::from_f32(factor).to_f32()
}

/// Like [`storable`], but a subnormal factor is rounded away from zero. Those are 2^-24 apart, so
/// the nearest could be a third too small, or zero.
#[inline(always)]
fn unclipping(factor: f32) -> f32 {
    let least = f16::MIN_POSITIVE_SUBNORMAL.to_f32();
    if factor.abs() < f16::MIN_POSITIVE.to_f32() {
        ((factor.abs() / least).ceil() * least).copysign(factor)
    } else {
        storable(factor)
    }
}
