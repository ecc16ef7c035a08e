//! Drawing a token.

mod ranking;

use std::cell::Cell;

use ranking::Ranking;
use tilewise_dtypes::internal::{reserve, same_len};
use tilewise_dtypes::{Float, Result, ensure};
use tilewise_simd::dispatch;
use tilewise_strided::{Buffer, MatMut, MatRef, Placement, RawMut, copy};

use crate::logits::{Candidate, select};
use crate::rows::InOut;
use crate::softmax::softmax_row;

#[derive(Default)]
struct Scratch {
    probabilities: Buffer,
    candidates: Vec<Candidate>,
}

thread_local!(static SCRATCH: Cell<Scratch> = Cell::default());

/// How to draw a token from logits: top-k, then temperature, then top-p, then min-p.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

impl Sampler {
    /// Draws from the softmax of all the logits.
    pub const fn new() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0, min_p: 0.0 }
    }

    /// Divides the logits by `temperature`. Zero always gives the first greatest logit.
    pub const fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps only the `k` greatest logits, at least one.
    pub const fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Keeps only the likeliest tokens, up to and including the one that brings their mass to `p`.
    pub const fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// Keeps only the tokens that are at least `p` times as likely as the likeliest.
    pub const fn min_p(self, p: f32) -> Self {
        Self { min_p: p, ..self }
    }

    /// Draws a token. `uniform` is the caller's random number, from 0 up to but not including 1.
    ///
    /// # Errors
    ///
    /// If an option or `uniform` is out of range, or the logits hold a NaN or +inf, or no finite value.
    pub fn sample<T: Float>(&self, logits: &[T], uniform: f32) -> Result<u32> {
        self.sample_raw(MatRef::row(logits), uniform)
    }

    /// Fills `out` with the probability that [`sample`](Self::sample) draws each token, which
    /// speculative decoding needs.
    ///
    /// # Errors
    ///
    /// As [`sample`](Self::sample), and if the lengths differ.
    pub fn probabilities<T: Float>(&self, logits: &[T], out: &mut [f32]) -> Result<()> {
        self.probabilities_raw(MatRef::row(logits), out)
    }

    fn sample_raw(&self, logits: MatRef<'_>, uniform: f32) -> Result<u32> {
        ensure!(
            (0.0..1.0).contains(&uniform),
            Parameter,
            "uniform is {uniform}, but it must lie in 0..1"
        );
        tilewise_tasks::with_spare(&SCRATCH, |Scratch { probabilities, candidates }| {
            let best = self.select(logits, candidates)?;
            if self.temperature == 0.0 {
                return Ok(best.id);
            }
            let weights = probabilities.at_least(logits.shape()[1])?;
            let ranking = self.weigh(logits, weights, candidates);
            let point = f64::from(uniform) * total(weights);
            let drawn = match ranking {
                Some(ranking) => ranking.first_reaching(weights, |mass| mass > point, candidates),
                None => first_reaching_by_id(weights, point),
            };
            // Rounding may leave the point just beyond the last token.
            Ok(drawn.unwrap_or(best).id)
        })
    }

    fn probabilities_raw(&self, logits: MatRef<'_>, out: &mut [f32]) -> Result<()> {
        same_len("out", out.len(), logits.shape()[1])?;
        tilewise_tasks::with_spare(&SCRATCH, |Scratch { candidates, .. }| {
            let best = self.select(logits, candidates)?;
            if self.temperature == 0.0 {
                out.fill(0.0);
                out[best.id as usize] = 1.0;
                return Ok(());
            }
            self.weigh(logits, out, candidates);
            let factor = (1.0 / total(out)) as f32;
            dispatch!(|_s| {
                for weight in out {
                    *weight *= factor;
                }
            });
            Ok(())
        })
    }

    /// Does all that can fail. It leaves the top k in `candidates`, and returns the best.
    fn select(&self, logits: MatRef<'_>, candidates: &mut Vec<Candidate>) -> Result<Candidate> {
        let Self { temperature, top_k, top_p, min_p } = *self;
        let len = logits.shape()[1];
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Parameter,
            "temperature is {temperature}, but it must be finite and at least 0"
        );
        ensure!(top_k > 0, Parameter, "top_k is 0, but it must be at least 1");
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            Parameter,
            "top_p is {top_p}, but it must be above 0 and at most 1"
        );
        ensure!(
            (0.0..=1.0).contains(&min_p),
            Parameter,
            "min_p is {min_p}, but it must be from 0 to 1"
        );
        select(logits, if top_k < len && temperature > 0.0 { top_k } else { 1 }, candidates)?;
        let max = candidates.first().map_or(f32::NEG_INFINITY, Candidate::value);
        ensure!(
            max.is_finite(),
            Parameter,
            "the greatest of {len} logits is {max}, but it must be finite"
        );
        reserve(candidates, if top_p < 1.0 { len } else { 0 })?;
        Ok(candidates[0])
    }

    /// Gives each survivor a weight in proportion to its probability, and the others 0. Under
    /// top-p, it returns the tokens' ranking.
    fn weigh(
        &self,
        logits: MatRef<'_>,
        weights: &mut [f32],
        candidates: &mut Vec<Candidate>,
    ) -> Option<Ranking> {
        let best = candidates[0];
        if self.top_k < weights.len() {
            weights.fill(f32::NEG_INFINITY);
            candidates.iter().for_each(|kept| weights[kept.id as usize] = kept.value());
        } else {
            copy(logits, MatMut::row(weights));
        }
        let max = best.value();
        let temperature = self.temperature;
        dispatch!(|_s| {
            for x in &mut *weights {
                *x = (*x - max) / temperature;
            }
        });
        softmax_row(InOut::new(None, weights), false);

        let floor = self.min_p * weights[best.id as usize];
        let ranking = (self.top_p < 1.0).then(|| Ranking::new(weights));
        let is_enough = |mass| mass >= f64::from(self.top_p);
        if let Some(ranking) = &ranking
            && let Some(last) = ranking.first_reaching(weights, is_enough, candidates)
        {
            // Of equals, those with lower ids come first.
            let (through, beyond) = weights.split_at_mut(last.id as usize + 1);
            clear_below(through, last.value().max(floor));
            clear_below(beyond, last.value().next_up().max(floor));
        } else if floor > 0.0 {
            clear_below(weights, floor);
        }
        ranking
    }
}

fn clear_below(weights: &mut [f32], floor: f32) {
    dispatch!(|_s| {
        for weight in weights {
            *weight = if *weight < floor { 0.0 } else { *weight };
        }
    });
}

/// The sum in `f64`, in chains that run side by side.
fn total(weights: &[f32]) -> f64 {
    let (groups, rest) = weights.as_chunks::<32>();
    let mut sums = [0.0; 32];
    dispatch!(|_s| {
        for group in groups {
            for lane in 0..32 {
                sums[lane] += f64::from(group[lane]);
            }
        }
    });
    sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

/// The token in whose share `point` falls. One with no weight is never drawn.
fn first_reaching_by_id(weights: &[f32], mut point: f64) -> Option<Candidate> {
    const RUN: usize = 1024;
    for (index, run) in weights.chunks(RUN).enumerate() {
        let mass = total(run);
        if point < mass {
            let mut tokens = (index * RUN..).zip(run);
            let (id, &weight) = tokens.find(|&(_, &weight)| {
                point -= f64::from(weight);
                point < 0.0
            })?;
            return Some(Candidate::new(id as u32, weight));
        }
        point -= mass;
    }
    None
}

/// Sets to -inf every logit that [`Sampler::top_p`] would leave out.
///
/// # Errors
///
/// If `p` is not above 0 and at most 1, or the logits hold a NaN or +inf, or no finite value.
pub fn top_p<T: Float>(logits: &mut [T], p: f32) -> Result<()> {
    top_p_raw(RawMut::slice(logits), p)
}

fn top_p_raw(mut logits: RawMut<'_>, p: f32) -> Result<()> {
    let len = logits.layout().count();
    let mut logits = logits.own_matrix(Placement::line(0, len));
    tilewise_tasks::with_spare(&SCRATCH, |Scratch { probabilities, candidates }| {
        let sampler = Sampler::new().top_p(p);
        sampler.select(logits.as_ref(), candidates)?;
        let (weights, kept) = probabilities.at_least(2 * len)?.split_at_mut(len);
        if sampler.weigh(logits.as_ref(), weights, candidates).is_some() {
            copy(logits.as_ref(), MatMut::row(kept));
            for (logit, &weight) in kept.iter_mut().zip(&*weights) {
                *logit = if weight > 0.0 { *logit } else { f32::NEG_INFINITY };
            }
            copy(MatRef::row(kept), logits.part(0..1, 0..len));
        }
        Ok(())
    })
}
