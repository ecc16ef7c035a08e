//! Drawing a token.

use std::cell::Cell;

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

/// How to draw a token from logits: top-k, then temperature, then top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

impl Sampler {
    /// Draws from the softmax of all the logits.
    pub const fn new() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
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

    /// Draws a token. `uniform` is the caller's random number, from 0 up to but not including 1.
    ///
    /// # Errors
    ///
    /// If an option or `uniform` is out of range, or the logits hold a NaN or +inf, or no finite value.
    pub fn sample<T: Float>(&self, logits: &[T], uniform: f32) -> Result<u32> {
        self.sample_raw(MatRef::row(logits), uniform)
    }

    fn sample_raw(&self, logits: MatRef<'_>, uniform: f32) -> Result<u32> {
        ensure!(
            (0.0..1.0).contains(&uniform),
            Parameter,
            "uniform is {uniform}, but it must lie in 0..1"
        );
        tilewise_tasks::with_spare(&SCRATCH, |scratch| {
            let Some((probabilities, nucleus)) = self.distribution(logits, scratch)? else {
                return Ok(scratch.candidates[0].id);
            };
            Ok(match nucleus {
                Some(nucleus) => {
                    draw(nucleus.iter().map(|candidate| (candidate.id, candidate.value())), uniform)
                }
                None => draw((0..).zip(probabilities.iter().copied()), uniform),
            })
        })
    }

    /// Every token's probability and, if they are cut, the survivors. `None` if there is only one
    /// choice, which is then the first candidate.
    #[expect(clippy::type_complexity, reason = "used in this file alone")]
    fn distribution<'s>(
        &self,
        logits: MatRef<'_>,
        scratch: &'s mut Scratch,
    ) -> Result<Option<(&'s [f32], Option<&'s [Candidate]>)>> {
        let Self { temperature, top_k, top_p } = *self;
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
        let Scratch { probabilities, candidates } = scratch;
        select(
            logits,
            if top_k < len && temperature > 0.0 { top_k } else { 1 },
            f32::NEG_INFINITY,
            candidates,
        )?;
        let max = candidates.first().map_or(f32::NEG_INFINITY, Candidate::value);
        ensure!(
            max.is_finite(),
            Parameter,
            "the greatest of {len} logits is {max}, but it must be finite"
        );
        if temperature == 0.0 {
            return Ok(None);
        }

        let probabilities: &mut [f32] = probabilities.at_least(len)?;
        if top_k < len {
            probabilities.fill(f32::NEG_INFINITY);
            candidates
                .iter()
                .for_each(|candidate| probabilities[candidate.id as usize] = candidate.value());
        } else {
            copy(logits, MatMut::row(probabilities));
        }
        dispatch!(|_s| {
            for x in &mut *probabilities {
                *x = (*x - max) / temperature;
            }
        });
        softmax_row(InOut::new(None, probabilities), false);
        if top_p == 1.0 {
            return Ok(Some((probabilities, None)));
        }
        // Tokens below this floor add up to less than `1 - p`, so they need not be sorted.
        select(MatRef::row(probabilities), len, (1.0 - top_p) / len as f32 / 2.0, candidates)?;
        let mut mass = 0.0;
        candidates.retain(|candidate| {
            let before = mass;
            mass += f64::from(candidate.value());
            before < f64::from(top_p)
        });
        Ok(Some((probabilities, Some(candidates))))
    }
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
    tilewise_tasks::with_spare(&SCRATCH, |scratch| {
        let Some((_, Some(_))) = Sampler::new().top_p(p).distribution(logits.as_ref(), scratch)?
        else {
            return Ok(());
        };
        let kept: &mut [f32] = scratch.probabilities.at_least(len)?;
        kept.fill(f32::NEG_INFINITY);
        for id in scratch.candidates.iter().map(|candidate| candidate.id as usize) {
            copy(logits.as_ref().part(0..1, id..id + 1), MatMut::row(&mut kept[id..=id]));
        }
        copy(MatRef::row(kept), logits.part(0..1, 0..len));
        Ok(())
    })
}

/// The token in whose share of the total `uniform` falls. One with no weight is never drawn.
fn draw(weights: impl Iterator<Item = (u32, f32)> + Clone, uniform: f32) -> u32 {
    let mut left =
        f64::from(uniform) * weights.clone().map(|(_, weight)| f64::from(weight)).sum::<f64>();
    let mut last = 0;
    for (id, weight) in weights.filter(|&(_, weight)| weight > 0.0) {
        last = id;
        left -= f64::from(weight);
        if left < 0.0 {
            break;
        }
    }
    last
}
