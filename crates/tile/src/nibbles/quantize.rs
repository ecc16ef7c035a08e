//! Quantising to the integers from -8 to 7. The result is bit-identical on every tier.

use tilewise_simd::{Lanewise, MAX_LANES, Simd, dispatch};
use tilewise_strided::largest_magnitude;

use super::PER_WORD;

/// The kernel's sums are 2^28 times too large until it ends, and must stay finite.
const LARGEST: f32 = 1e26;
/// Floats near 1.5 x 2^23 are one apart, so adding this and subtracting it again rounds to an
/// integer.
const ROUNDER: f32 = (3 << 22) as f32;

/// Tries sixteen scales, and returns the one that quantises `values` with the least squared error,
/// or NaN if they are not finite or too large. The best one often clips the extreme value a little,
/// for a finer resolution.
pub fn best_scale(values: &[f32]) -> f32 {
    let largest = largest_magnitude(values);
    if largest == 0.0 {
        return 0.0;
    } else if largest.is_nan() || largest > LARGEST {
        return f32::NAN;
    }
    // The extreme value is mapped to the negative side, which has one more level.
    let extreme = if values.contains(&largest) { largest } else { -largest };
    let [products, squares] = dispatch!(|s| try_scales(s, values, extreme));
    let explained = |trial: usize| products[trial] * products[trial] / squares[trial];
    let best = (1..MAX_LANES).fold(0, |a, b| if explained(b) > explained(a) { b } else { a });
    products[best] / squares[best] * extreme
}

/// Tries one scale in each lane: lane `i` maps `extreme` to the level -7 - 0.1875 i before
/// clipping. For each lane it returns the two sums that least squares needs: of `level * value /
/// extreme`, and of `level²`.
#[inline(always)]
fn try_scales<S: Simd>(s: S, values: &[f32], extreme: f32) -> [[f32; MAX_LANES]; 2] {
    let targets: [f32; MAX_LANES] = std::array::from_fn(|trial| -7.0 - 0.1875 * trial as f32);
    let mut sums = [[0.0; MAX_LANES]; 2];
    for lane in (0..MAX_LANES).step_by(S::LANES) {
        let target = s.load(&targets[lane..]);
        let [mut products, mut squares] = [s.splat(0.0); 2];
        for &value in values {
            let share = s.splat(value / extreme);
            let level = nearest_level(s, share * target);
            products = products + share * level;
            squares = squares + level * level;
        }
        s.store(&mut sums[0][lane..], products);
        s.store(&mut sums[1][lane..], squares);
    }
    sums
}

#[inline(always)]
fn nearest_level<S: Lanewise>(s: S, x: S::F32) -> S::F32 {
    s.min(s.max(x, s.splat(-8.0)), s.splat(7.0)) + s.splat(ROUNDER) - s.splat(ROUNDER)
}

/// Packs `values` over `scale` into `words`, and pads the last with zeros.
pub fn quantize(values: &[f32], scale: f32, words: &mut [i32]) {
    words.fill(0);
    if scale == 0.0 || scale.is_nan() {
        return;
    }
    dispatch!(|s| {
        for (values, word) in values.chunks(PER_WORD).zip(words) {
            *word = packed(s, values, scale);
        }
    });
}

#[inline(always)]
fn packed<S: Simd>(s: S, values: &[f32], scale: f32) -> i32 {
    let mut word = 0;
    for first in (0..values.len()).step_by(S::LANES) {
        let levels = nearest_level(s, s.load(&values[first..]) / s.splat(scale));
        // The sum's lowest bits are the level's, in two's complement.
        let levels = s.lanes(levels + s.splat(ROUNDER));
        for lane in 0..S::LANES.min(PER_WORD) {
            word |= (levels[lane].to_bits() & 0xF) << (4 * (first + lane));
        }
    }
    word.cast_signed()
}

/// The inverse of [`quantize`].
pub fn dequantize(words: &[i32], scale: f32, values: &mut [f32]) {
    for (index, value) in values.iter_mut().enumerate() {
        *value = (words[index / PER_WORD] << (28 - 4 * (index % PER_WORD)) >> 28) as f32 * scale;
    }
}
