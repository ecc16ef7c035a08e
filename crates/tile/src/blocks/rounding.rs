//! Rounding activations to bytes, with a scale for each group or for each chunk.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use tilewise_simd::math::{round, round_to_int};
use tilewise_simd::{MAX_LANES, Simd, dispatch, prefetch_bytes};
use tilewise_strided::{MatRef, widened};

use super::{CHUNK, GROUP, GROUPS, QUADS};

/// One horizontal sum serves both halves of a group: the second counts 2^12 times in the same float.
/// Each half's sum is within ±2,032, so the total is below 2^24, and exact.
const HALF_SHIFT: i32 = 12;

/// Up to 256 activations of one row.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RoundedChunk {
    /// Four values to a word, each an `i8` within ±127.
    pub(super) quads: [[i32; QUADS]; GROUPS],
    /// The scale of each group. It is NaN if an activation is not finite, which makes the whole row NaN.
    pub(super) scales: [f32; GROUPS],
    /// The sum of each group's values, times its scale.
    pub(super) totals: [f32; GROUPS],
    /// The sum of every 32 values, and of every 16.
    pub(super) sums: [i16; GROUPS],
    pub(super) half_sums: [i16; 2 * GROUPS],
}

const _: () = assert!(size_of::<RoundedChunk>() == CHUNK + (4 + 4 + 2 + 4) * GROUPS);

// SAFETY: it is arrays of integers and floats, for which all zeros is valid.
unsafe impl Zeroable for RoundedChunk {}
// SAFETY: the assertion above shows that it has no padding, and any bits are valid for its fields.
unsafe impl Pod for RoundedChunk {}

/// Rounds `a` into the layout of [`Product::pack_a`](crate::Product::pack_a), with a scale for every
/// `span` values, which is [`GROUP`] or [`CHUNK`]. The last chunk is completed with zeros.
pub(super) fn round_rows(a: MatRef<'_>, span: usize, packed: &mut [RoundedChunk], stride: usize) {
    let ([rows, depth], size) = (a.shape(), a.format().size());
    let wide = &mut [0.0; CHUNK];
    for (chunk, first) in (0..depth).step_by(CHUNK).enumerate() {
        for (row, packed) in packed[chunk * stride..][..rows].iter_mut().enumerate() {
            let piece = a.part(row..row + 1, first..depth.min(first + CHUNK));
            // The pieces are too short and too far apart for the hardware prefetcher.
            let later_row = piece.as_ptr().wrapping_add(a.strides()[0].wrapping_mul(4 * size));
            prefetch_bytes(later_row, if rows > 1 { CHUNK * size } else { 0 });
            let values = widened(piece, wide);
            if let Ok(whole) = values.try_into() {
                packed.round(whole, span);
            } else {
                let mut padded = [0.0; CHUNK];
                padded[..values.len()].copy_from_slice(values);
                packed.round(&padded, span);
            }
        }
    }
}

impl RoundedChunk {
    /// Rounds to nearest even.
    pub(super) fn round(&mut self, activations: &[f32; CHUNK], span: usize) {
        dispatch!(|s| self.round_on(s, activations.as_chunks().0, span));
    }

    #[inline(always)]
    fn round_on<S: Simd>(&mut self, s: S, groups: &[[f32; GROUP]], span: usize) {
        self.scales = scales_of(s, groups, span);
        // Each stage handles all the groups, so that their long latencies overlap.
        let mut inverses = [0.0; GROUPS];
        for group in 0..GROUPS {
            inverses[group] = 1.0 / self.scales[group].max(f32::MIN_POSITIVE);
        }
        let groups = if self.scales[0].is_nan() { &[[0.0; GROUP]; GROUPS] } else { groups };
        let mut sums = [0.0; GROUPS];
        for group in 0..GROUPS {
            sums[group] = self.round_group(s, group, &groups[group], inverses[group]);
        }
        self.set_sums(s, &sums);
    }

    /// Returns the sum of the group's first half, plus that of its second shifted by [`HALF_SHIFT`].
    #[inline(always)]
    fn round_group<S: Simd>(
        &mut self,
        s: S,
        group: usize,
        values: &[f32; GROUP],
        inverse: f32,
    ) -> f32 {
        let mut both = s.splat(0.0);
        for first in (0..GROUP).step_by(S::LANES) {
            let rounded = round(s, s.load_whole(&values[first..]) * s.splat(inverse));
            let bytes = s.narrow_i8(round_to_int(s, rounded));
            cast_slice_mut(&mut self.quads[group])[first..][..S::LANES]
                .copy_from_slice(&bytes[..S::LANES]);
            let weight = if first < GROUP / 2 { 1 } else { 1 << HALF_SHIFT };
            both = s.mul_add(rounded, s.splat(weight as f32), both);
        }
        s.sum_lanes(both)
    }

    /// Takes apart the results of [`round_group`](Self::round_group), a vector of groups at a time.
    #[inline(always)]
    fn set_sums<S: Simd>(&mut self, s: S, both: &[f32; GROUPS]) {
        let mut halves = [[0; MAX_LANES]; 2];
        for group in (0..GROUPS).step_by(S::LANES) {
            let both = s.load(&both[group..]);
            let second = round(s, both * s.splat(1.0 / (1 << HALF_SHIFT) as f32));
            let first = both - second * s.splat((1 << HALF_SHIFT) as f32);
            s.store_int(&mut halves[0][group..], round_to_int(s, first));
            s.store_int(&mut halves[1][group..], round_to_int(s, second));
        }
        for group in 0..GROUPS {
            let (first, second) = (halves[0][group], halves[1][group]);
            self.half_sums.as_chunks_mut().0[group] = [first as i16, second as i16];
            self.sums[group] = (first + second) as i16;
            self.totals[group] = (first + second) as f32 * self.scales[group];
        }
    }
}

/// For each group, the largest magnitude in its span over 127. All are NaN if any value is not finite.
#[inline(always)]
fn scales_of<S: Simd>(s: S, groups: &[[f32; GROUP]], span: usize) -> [f32; GROUPS] {
    let zero = s.splat(0.0);
    let (mut largest, mut of_all, mut nan_or_zero) = ([zero; GROUPS], zero, zero);
    for group in 0..GROUPS {
        for first in (0..GROUP).step_by(S::LANES) {
            let magnitude = s.abs(s.load_whole(&groups[group][first..]));
            nan_or_zero = s.as_floats(s.as_ints(nan_or_zero) | s.as_ints(magnitude * zero));
            largest[group] = s.max(largest[group], magnitude);
        }
        of_all = s.max(of_all, largest[group]);
    }
    if !s.all(s.eq(nan_or_zero, zero)) {
        return [f32::NAN; GROUPS];
    }
    let mut scales = [s.max_lanes(of_all); GROUPS];
    for group in 0..if span == GROUP { GROUPS } else { 0 } {
        scales[group] = s.max_lanes(largest[group]);
    }
    for scale in &mut scales {
        // A scale of zero for zeros keeps subnormals, which are slow, out of the products.
        *scale = if *scale == 0.0 { 0.0 } else { (*scale / 127.0).max(f32::MIN_POSITIVE) };
    }
    scales
}
