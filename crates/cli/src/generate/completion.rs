//! The loop that feeds a prompt, and then chooses tokens.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tilewise_flash_core::{Storage, simd_tier};
use tilewise_primitives::{Sampler, abs_max, top_k};

use super::rules::Rules;
use crate::llama::{Llama, Session};

pub(super) struct Completion<'a> {
    pub(super) model: &'a Llama,
    pub(super) storage: Storage,
    /// Prompt tokens a step.
    pub(super) chunk: usize,
    pub(super) rules: Rules,
    pub(super) sampler: Sampler,
    pub(super) rng: fastrand::Rng,
    pub(super) max_tokens: usize,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) prompt_ids: Vec<u32>,
    pub(super) ids: Vec<u32>,
    pub(super) text: String,
    pub(super) first_top_ids: Vec<u32>,
    pub(super) first_top_logits: Vec<f64>,
    pub(super) prefill_tokens_per_s: f64,
    pub(super) decode_tokens_per_s: f64,
    pub(super) tier: &'static str,
}

impl Completion<'_> {
    /// Hands each new token to `emit`. The report has no text yet.
    pub(super) fn run(
        mut self,
        prompt_ids: Vec<u32>,
        mut emit: impl FnMut(u32) -> Result<()>,
    ) -> Result<Report> {
        let given = prompt_ids.len();
        // The last new token is never fed, so it needs no position.
        let wanted = self.max_tokens.min(self.model.settings.max_positions - given + 1);
        let chunk = self.chunk.min(given);
        let positions = given + wanted.saturating_sub(1);
        let mut session = Session::new(self.model, self.storage, positions, chunk)?;

        let started = Instant::now();
        prompt_ids.chunks(chunk).try_for_each(|chunk| session.feed(chunk))?;
        let mut logits = self.finite(session.logits()?)?;
        let prefill_tokens_per_s = rate(given, started.elapsed());
        let mut first_top_ids = vec![0; logits.len().min(5)];
        top_k(logits, &mut first_top_ids)?;
        let first_top_logits = first_top_ids.iter().map(|&id| logits[id as usize].into()).collect();

        let mut history = prompt_ids.clone();
        let started = Instant::now();
        for count in 1..=wanted {
            self.rules.apply(logits, &history, given)?;
            let id =
                self.sampler.sample(logits, self.rng.f32()).context("no token can be chosen")?;
            history.push(id);
            emit(id)?;
            if count == wanted || self.rules.stop_ids.contains(&id) {
                break;
            }
            session.feed(&[id])?;
            logits = self.finite(session.logits()?)?;
        }
        let ids = history.split_off(given);
        let decode_tokens_per_s = rate(ids.len().saturating_sub(1), started.elapsed());
        Ok(Report {
            prompt_ids,
            ids,
            first_top_ids,
            first_top_logits,
            prefill_tokens_per_s,
            decode_tokens_per_s,
            tier: simd_tier(),
            text: String::new(),
        })
    }

    fn finite<'l>(&self, logits: &'l mut [f32]) -> Result<&'l mut [f32]> {
        let advice = match self.storage {
            Storage::F16 => ": an f16 cache overflows above 65504, so try --kv bf16 or --kv f32",
            _ => "",
        };
        ensure!(abs_max(logits).is_finite(), "the model's output has a NaN or an infinity{advice}");
        Ok(logits)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}
