//! Q4_K: first the best grid for each group, then the best six-bit multipliers near it.

use tilewise_dtypes::f16;

use super::{Best, GROUP, Grid, PerGroup, Transposed, fold, per_group, unclipping};

const BOUNDS: [f32; 2] = [0.0, 15.0];
const LARGEST_MULTIPLIER: f32 = 63.0;

#[inline(always)]
pub(super) fn quantize(x: &Transposed, block: &mut [u8]) {
    let ideal = ideal_grid(x);
    let scale = factor(ideal.scale);
    let minimum = -factor(per_group(|g| -ideal.minimum[g]));
    let near = |[by_scale, by_minimum]: [f32; 2]| Grid {
        scale: per_group(|g| multiplier(ideal.scale[g], scale, by_scale) * scale),
        minimum: per_group(|g| multiplier(ideal.minimum[g], minimum, by_minimum) * minimum),
    };
    let mut best = Best::new(near([0.0, 0.0]), x, BOUNDS);
    for by_scale in [-1.0, 0.0, 1.0] {
        for by_minimum in [-1.0, 0.0, 1.0] {
            best.offer(near([by_scale, by_minimum]), x, BOUNDS);
        }
    }

    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    block[2..4].copy_from_slice(&f16::from_f32(-minimum).to_le_bytes());
    block[12..16].fill(0);
    for (side, (products, factor)) in
        [(best.grid.scale, scale), (best.grid.minimum, minimum)].into_iter().enumerate()
    {
        for g in 0..4 {
            let early = multiplier(products[g], factor, 0.0) as u8;
            let late = multiplier(products[g + 4], factor, 0.0) as u8;
            block[4 + 4 * side + g] = early | late >> 4 << 6;
            block[12 + g] |= (late & 15) << (4 * side);
        }
    }
    let codes = best.grid.codes(x, BOUNDS);
    for (pair, bytes) in block[16..144].as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
        for i in 0..GROUP {
            bytes[i] = codes[i][2 * pair] as u8 | (codes[i][2 * pair + 1] as u8) << 4;
        }
    }
}

/// Tries grids a little wider and narrower than the weights, and refits each by least squares.
#[inline(always)]
fn ideal_grid(x: &Transposed) -> Grid {
    // The format has no positive minimum.
    let least = fold(x, |least, x| if x < least { x } else { least });
    let greatest = fold(x, |greatest, x| if x > greatest { x } else { greatest });
    let total = fold(x, |total, x| total + x);
    let spanning = |levels: f32, below: f32| {
        let scale = per_group(|g| (greatest[g] - least[g]) / levels);
        Grid { scale, minimum: per_group(|g| least[g] + below * scale[g]) }
    };
    let mut best = Best::new(spanning(15.0, 0.0), x, BOUNDS);
    for levels in [14.0, 14.5, 15.0, 15.5, 16.0] {
        for below in [-0.3, 0.0, 0.3, 0.6] {
            best.offer(refitted(&spanning(levels, below), x, &total), x, BOUNDS);
        }
    }
    best.offer(refitted(&best.grid, x, &total), x, BOUNDS);
    best.grid
}

/// The line that best takes a grid's codes to the weights.
#[inline(always)]
fn refitted(grid: &Grid, x: &Transposed, total: &PerGroup) -> Grid {
    const COUNT: f32 = GROUP as f32;
    let fit = grid.fit(x, BOUNDS);
    // The sums of codes are whole, so one that is not zero is at least 1.
    let minimum = per_group(|g| {
        let spread = COUNT * fit.squared_codes[g] - fit.codes[g] * fit.codes[g];
        let free = fit.squared_codes[g] * total[g] - fit.codes[g] * fit.products[g];
        (free / spread.max(1.0)).min(0.0)
    });
    let scale = per_group(|g| {
        ((fit.products[g] - minimum[g] * fit.codes[g]) / fit.squared_codes[g].max(1.0)).max(0.0)
    });
    Grid { scale, minimum }
}

/// The factor whose multiples reach the largest of `values`.
#[inline(always)]
fn factor(values: PerGroup) -> f32 {
    let ideal = values.into_iter().fold(0.0, f32::max) / LARGEST_MULTIPLIER;
    unclipping(ideal.min(f16::MAX.to_f32()))
}

/// The multiplier of `factor` that is nearest to `value`, moved `by` so much.
#[inline(always)]
fn multiplier(value: f32, factor: f32, by: f32) -> f32 {
    let nearest = if factor == 0.0 { 0.0 } else { (value / factor).round_ties_even() };
    (nearest + by).clamp(0.0, LARGEST_MULTIPLIER)
}
