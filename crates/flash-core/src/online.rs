//! A softmax that sees its scores a piece at a time.

use tilewise_simd::math::softmax_weight;
use tilewise_simd::{Simd, dispatch, each_vector};

/// The running maximum and sum of a softmax, as in gemma.cpp's flash attention.
///
/// The caller keeps a sum of weighted values beside it, rescales that sum when told to, and
/// divides by [`sum`](Self::sum) at the end. Weights below `e^-69` are flushed to zero.
///
/// ```
/// use tilewise_flash_core::OnlineSoftmax;
///
/// let (mut state, mut weighted) = (OnlineSoftmax::new(), 0.0);
/// for (score, value) in [(0.0, 10.0), (3.0_f32.ln(), 2.0)] {
///     let mut weights = [score];
///     weighted = weighted * state.update(&mut weights) + weights[0] * value;
/// }
/// assert!((weighted / state.sum() - 4.0).abs() < 1e-5);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OnlineSoftmax {
    pub(crate) max: f32,
    pub(crate) sum: f32,
}

impl OnlineSoftmax {
    /// The state before any score.
    pub const fn new() -> Self {
        Self { max: f32::NEG_INFINITY, sum: 0.0 }
    }

    /// The state after one score. A log-sum-exp stands for all the scores that it came from.
    pub(crate) fn of_score(score: f32) -> Self {
        if score == f32::NEG_INFINITY { Self::new() } else { Self { max: score, sum: 1.0 } }
    }

    /// Replaces `scores` by their weights, and returns the factor for everything weighted before.
    pub fn update(&mut self, scores: &mut [f32]) -> f32 {
        let max = scores.iter().copied().fold(self.max, f32::max);
        let sum = dispatch!(|s| exponentiate(s, scores, max));
        self.merge(Self { max, sum }).0
    }

    /// Takes in the state of other scores, and returns the factors for this side's weighted values
    /// and for the other's. Either side may be empty.
    pub fn merge(&mut self, other: Self) -> (f32, f32) {
        dispatch!(|s| self.merge_on(s, other))
    }

    #[inline(always)]
    pub(crate) fn merge_on<S: Simd>(&mut self, s: S, other: Self) -> (f32, f32) {
        let merged = merge_lanes(
            s,
            [s.splat(self.max), s.splat(other.max)],
            [s.splat(self.sum), s.splat(other.sum)],
        );
        *self = Self { max: s.lanes(merged.max)[0], sum: s.lanes(merged.sum)[0] };
        (s.lanes(merged.factors[0])[0], s.lanes(merged.factors[1])[0])
    }

    /// The largest score so far, or -inf.
    pub fn max(&self) -> f32 {
        self.max
    }

    /// The sum of `e^(score - max)` so far.
    pub fn sum(&self) -> f32 {
        self.sum
    }

    /// The natural log of the sum of `e^score`, or -inf before any score.
    pub fn log_sum_exp(&self) -> f32 {
        self.max + self.sum.ln()
    }

    /// Takes in the sink, and returns the factor that turns the weighted values into the result.
    #[inline]
    pub(crate) fn close(&mut self, sink: Option<f32>) -> f32 {
        sink.map_or(1.0, |sink| self.merge(Self::of_score(sink)).0) * self.normaliser()
    }

    /// What turns weighted values into the result: zero for a row with no scores.
    #[inline(always)]
    pub(crate) fn normaliser(&self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { 1.0 / self.sum }
    }
}

impl Default for OnlineSoftmax {
    fn default() -> Self {
        Self::new()
    }
}

pub(crate) struct Merged<V> {
    pub(crate) max: V,
    pub(crate) sum: V,
    pub(crate) factors: [V; 2],
}

/// Merges one pair of states in each lane. Merging with an empty state changes no bit.
#[inline(always)]
pub(crate) fn merge_lanes<S: Simd>(s: S, maxima: [S::F32; 2], sums: [S::F32; 2]) -> Merged<S::F32> {
    let max = s.max(maxima[0], maxima[1]);
    let shift = finite_shift(s, max);
    let factors = [softmax_weight(s, maxima[0] - shift), softmax_weight(s, maxima[1] - shift)];
    Merged { max, sum: s.mul_add(sums[1], factors[1], sums[0] * factors[0]), factors }
}

/// Merges two sides' weighted values, by the factors that their states gave.
#[inline(always)]
pub(crate) fn merge_values<S: Simd>(s: S, values: [S::F32; 2], factors: [S::F32; 2]) -> S::F32 {
    s.mul_add(values[1], factors[1], values[0] * factors[0])
}

/// What to subtract from scores: their maximum, unless that is -inf and would give NaN.
#[inline(always)]
pub(crate) fn finite_shift<S: Simd>(s: S, max: S::F32) -> S::F32 {
    s.max(s.splat(f32::MIN), max)
}

#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32], max: f32) -> f32 {
    let shift = finite_shift(s, s.splat(max));
    let mut sum = s.splat(0.0);
    each_vector!(S, scores.len(), |lanes| {
        let weights = softmax_weight(s, s.load(&scores[lanes()]) - shift);
        s.store(&mut scores[lanes()], weights);
        sum = sum + s.select(s.first(lanes().len()), weights, s.splat(0.0));
    });
    s.sum_lanes(sum)
}
