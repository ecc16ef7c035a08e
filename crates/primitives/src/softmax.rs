//! Softmax and log-softmax along rows.

use tilewise_dtypes::internal::same_len;
use tilewise_dtypes::{AnyFloat, Result, View, ViewMut, ensure};
use tilewise_simd::math::softmax_weight;
use tilewise_simd::{GROUP, Group, Grouped, LINE, Simd, dispatch, each_vector, prefetch};
use tilewise_strided::{Raw, RawMut};

use crate::rows::{InOut, RowShape, for_each_row, sum_of};

/// Softmax along the last axis. A row's bits do not depend on the other rows.
///
/// Probabilities below `e^-69` of the largest are flushed to zero. A row that holds a NaN or +inf,
/// or nothing but -inf, becomes NaN.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Softmax<'a> {
    log: bool,
    lengths: Option<&'a [usize]>,
}

impl<'a> Softmax<'a> {
    /// Probabilities, over whole rows.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the natural logs of the probabilities.
    pub fn log(self) -> Self {
        Self { log: true, ..self }
    }

    /// Uses only the first `lengths[row]` entries of each row. The rest get a probability of 0, whose
    /// log is -inf.
    pub fn lengths(self, lengths: &'a [usize]) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Reads `x` and writes `out`.
    ///
    /// # Errors
    ///
    /// If the shapes differ, or the lengths do not fit the rows.
    pub fn run<T: AnyFloat, U: AnyFloat>(&self, x: View<'_, T>, out: ViewMut<'_, U>) -> Result<()> {
        self.run_raw(Some(&Raw::new(x)), RawMut::new(out))
    }

    /// Replaces `x`.
    ///
    /// # Errors
    ///
    /// If the lengths do not fit the rows.
    pub fn run_in_place<T: AnyFloat>(&self, x: ViewMut<'_, T>) -> Result<()> {
        self.run_raw(None, RawMut::new(x))
    }

    fn run_raw(&self, x: Option<&Raw<'_>>, out: RawMut<'_>) -> Result<()> {
        let rows = RowShape::new("out", out.shape())?;
        if let Some(lengths) = self.lengths {
            same_len("lengths", lengths.len(), rows.count)?;
            for (row, &len) in lengths.iter().enumerate() {
                ensure!(
                    len <= rows.len,
                    Index,
                    "lengths[{row}] is {len}, but a row has {} elements",
                    rows.len
                );
            }
        }
        for_each_row(x, out, &[], &|row, mut data, _| {
            if let Some(lengths) = self.lengths {
                data.output()[lengths[row]..].fill(if self.log { f32::NEG_INFINITY } else { 0.0 });
                data.truncate(lengths[row]);
            }
            softmax_row(data, self.log);
        })
    }
}

pub(crate) fn softmax_row(data: InOut<'_>, log: bool) {
    dispatch!(|s| on_lanes(s, data, log));
}

#[inline(always)]
fn on_lanes<S: Simd>(s: S, mut data: InOut<'_>, log: bool) {
    let max = s.splat(row_max(s, data.input()));
    if log {
        let sum =
            sum_of!(s, data.len(), |lanes| softmax_weight(s, s.load(&data.input()[lanes()]) - max));
        let log_sum = s.splat(sum.ln() as f32);
        each_vector!(S, data.len(), |lanes| {
            let y = (s.load(&data.input()[lanes()]) - max) - log_sum;
            s.store(&mut data.output()[lanes()], y);
        });
        return;
    }
    let inverse = s.splat(1.0 / weigh(s, data.reborrow(), max) as f32);
    for mut part in data.split_at_line() {
        let out = part.output();
        each_vector!(S, out.len(), |lanes| {
            let y = s.load(&out[lanes()]) * inverse;
            s.store(&mut out[lanes()], y);
        });
    }
}

/// Writes the weights, and returns their sum, which is added up in blocks.
#[inline(always)]
fn weigh<S: Simd>(s: S, mut data: InOut<'_>, max: S::F32) -> f64 {
    const BLOCK_GROUPS: usize = 16;
    let g = Grouped(s);
    let len = data.len();
    let mut total = 0.0;
    while data.len() >= Grouped::<S>::LANES {
        let mut sums = s.splat(0.0);
        for _ in 0..BLOCK_GROUPS.min(data.len() / Grouped::<S>::LANES) {
            // Prefetch the next row, which most likely follows in memory. Its first pass is too
            // short to hide a cache miss.
            for lane in (0..Grouped::<S>::LANES).step_by(LINE / size_of::<f32>()) {
                prefetch(data.input().as_ptr().wrapping_add(len + lane));
            }
            let weights = softmax_weight(g, g.load(data.input()) - Group([max; GROUP]));
            g.store(data.output(), weights);
            let Group([a, b, c, d]) = weights;
            sums = sums + ((a + b) + (c + d));
            data.skip(Grouped::<S>::LANES);
        }
        total += f64::from(s.sum_lanes(sums));
    }
    let mut sums = s.splat(0.0);
    while data.len() > 0 {
        let weights = softmax_weight(s, s.load(data.input()) - max);
        s.store(data.output(), weights);
        sums = sums + s.select(s.first(data.len()), weights, s.splat(0.0));
        data.skip(S::LANES);
    }
    total + f64::from(s.sum_lanes(sums))
}

/// The largest element. This may skip a NaN, but the exponentials then still propagate it.
#[inline(always)]
fn row_max<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut maxima = [s.splat(f32::NEG_INFINITY); 4];
    let groups = values.chunks_exact(4 * S::LANES);
    for lanes in groups.remainder().chunks(S::LANES) {
        maxima[0] = s.max(maxima[0], s.select(s.first(lanes.len()), s.load(lanes), maxima[0]));
    }
    for group in groups {
        for vector in 0..4 {
            maxima[vector] = s.max(maxima[vector], s.load(&group[vector * S::LANES..]));
        }
    }
    s.max_lanes(s.max(s.max(maxima[0], maxima[1]), s.max(maxima[2], maxima[3])))
}
