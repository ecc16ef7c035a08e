//! Q8_0 and Q4_0. ggml's scale is among those tried, so no block is worse than ggml's.

use tilewise_dtypes::f16;

use super::{
    Best, GROUP, GROUPS, Grid, PerGroup, Transposed, fold, per_group, storable, unclipping,
};

#[inline(always)]
pub(super) fn q8_0(x: &Transposed, blocks: &mut [u8]) {
    const BOUNDS: [f32; 2] = [-127.0, 127.0];
    let largest = fold(x, |largest, x| if x.abs() > largest { x.abs() } else { largest });
    let ideal = per_group(|g| largest[g] / 127.0);
    let mut grid = stored(ideal);
    if let Some(unclipped) = for_tiny_weights(ideal) {
        let mut best = Best::new(grid, x, BOUNDS);
        best.offer(unclipped, x, BOUNDS);
        grid = best.grid;
    }
    let codes = grid.codes(x, BOUNDS);
    for (g, block) in blocks.as_chunks_mut::<34>().0.iter_mut().take(GROUPS).enumerate() {
        block[..2].copy_from_slice(&f16::from_f32(grid.scale[g]).to_le_bytes());
        for i in 0..GROUP {
            block[2 + i] = (codes[i][g] as i8).cast_unsigned();
        }
    }
}

#[inline(always)]
pub(super) fn q4_0(x: &Transposed, blocks: &mut [u8]) {
    const BOUNDS: [f32; 2] = [-8.0, 7.0];
    // The extreme weight goes to the longer, negative side.
    let extreme = fold(x, |extreme, x| if x.abs() > extreme.abs() { x } else { extreme });
    let ideal = per_group(|g| extreme[g] / -8.0);
    let mut best = Best::new(stored(ideal), x, BOUNDS);
    if let Some(unclipped) = for_tiny_weights(ideal) {
        best.offer(unclipped, x, BOUNDS);
    }
    for levels in [7.0, 7.5, 8.0, 8.5, 9.0] {
        let trial = Grid { scale: per_group(|g| extreme[g] / -levels), minimum: [0.0; GROUPS] };
        let fit = trial.fit(x, BOUNDS);
        let least_squares = per_group(|g| fit.products[g] / fit.squared_codes[g].max(1.0));
        best.offer(stored(least_squares), x, BOUNDS);
    }
    let codes = best.grid.codes(x, BOUNDS);
    for (g, block) in blocks.as_chunks_mut::<18>().0.iter_mut().take(GROUPS).enumerate() {
        block[..2].copy_from_slice(&f16::from_f32(best.grid.scale[g]).to_le_bytes());
        for i in 0..GROUP / 2 {
            block[2 + i] = (codes[i][g] + 8.0) as u8 | ((codes[i + 16][g] + 8.0) as u8) << 4;
        }
    }
}

#[inline(always)]
fn stored(scale: PerGroup) -> Grid {
    Grid { scale: per_group(|g| storable(scale[g])), minimum: [0.0; GROUPS] }
}

/// Another grid to try, if a scale is subnormal and the nearest would clip the weights.
#[inline(always)]
fn for_tiny_weights(scale: PerGroup) -> Option<Grid> {
    let is_subnormal = |scale: &f32| *scale != 0.0 && scale.abs() < f16::MIN_POSITIVE.to_f32();
    scale.iter().any(is_subnormal).then(|| stored(per_group(|g| unclipping(scale[g]))))
}
