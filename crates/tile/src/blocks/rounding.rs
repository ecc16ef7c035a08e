//! Rounding activations to bytes, with a scale for each group.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use tilewise_simd::math::round;
use tilewise_simd::{Simd, dispatch};

use super::{GROUP, GROUPS, QUADS};

/// Up to 256 activations of one row.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct RoundedChunk(pub(super) [RoundedGroup; GROUPS]);

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct RoundedGroup {
    /// Four values to a word, each an `i8` within ±127.
    pub(super) quads: [i32; QUADS],
    /// NaN if an activation is not finite, which makes the whole row NaN.
    pub(super) scale: f32,
    /// The sum of the values, times the scale.
    pub(super) total: f32,
    /// The sum of each half of the values.
    pub(super) half_sums: [i16; 2],
}

// A group has no padding, and the alignment of a word.
const _: () = assert!(size_of::<RoundedGroup>() == GROUP + 12 && align_of::<RoundedGroup>() == 4);

// SAFETY: it is integers and floats, with no padding as asserted above.
unsafe impl Zeroable for RoundedChunk {}
// SAFETY: it has no padding, as asserted above, and any bits are valid for its fields.
unsafe impl Pod for RoundedChunk {}

impl RoundedChunk {
    /// Rounds whole groups, to nearest even.
    pub(super) fn round(&mut self, activations: &[f32]) {
        dispatch!(|s| {
            for (group, activations) in self.0.iter_mut().zip(activations.as_chunks().0) {
                group.round(s, activations);
            }
        });
    }
}

impl RoundedGroup {
    #[inline(always)]
    fn round<S: Simd>(&mut self, s: S, activations: &[f32; GROUP]) {
        let mut largest = s.splat(0.0);
        let mut is_finite = true;
        for vector in activations.chunks_exact(S::LANES) {
            let magnitude = s.abs(s.load(vector));
            is_finite &= s.all(s.lt(magnitude, s.splat(f32::INFINITY)));
            largest = s.max(largest, magnitude);
        }
        if !is_finite {
            *self = Self { scale: f32::NAN, ..Self::default() };
            return;
        }
        let largest = s.max_lanes(largest);
        // A scale of zero for zeros keeps subnormals, which are slow, out of the products.
        self.scale = if largest == 0.0 { 0.0 } else { (largest / 127.0).max(f32::MIN_POSITIVE) };
        let inverse = s.splat(1.0 / self.scale.max(f32::MIN_POSITIVE));
        for half in 0..2 {
            let mut sum = s.splat(0.0);
            for first in (half * GROUP / 2..(half + 1) * GROUP / 2).step_by(S::LANES) {
                let rounded = round(s, s.load(&activations[first..]) * inverse);
                s.store(&mut cast_slice_mut::<_, i8>(&mut self.quads)[first..], rounded);
                sum = sum + rounded;
            }
            self.half_sums[half] = s.sum_lanes(sum) as i16;
        }
        self.total = f32::from(self.half_sums[0] + self.half_sums[1]) * self.scale;
    }
}
