//! The loop that feeds a prompt, and then chooses tokens.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tilewise_flash_core::simd_tier;
use tilewise_primitives::{abs_max, top_k};

use super::Options;
use super::drafts::Drafter;
use super::prompt_cache::PromptCache;
use super::rules::Rules;
use crate::decoder::Session;
use crate::interrupt;

pub(super) struct Completion<'a> {
    pub(super) options: &'a Options,
    pub(super) rules: &'a Rules,
    pub(super) rng: &'a mut fastrand::Rng,
    pub(super) prompt_cache: Option<PromptCache>,
    pub(super) max_tokens: usize,
    pub(super) is_chat: bool,
}

#[derive(Serialize)]
pub(crate) struct Report {
    prompt_ids: Vec<u32>,
    /// How many of those were in the cache already.
    cached_tokens: usize,
    pub(super) ids: Vec<u32>,
    /// How many of those `--draft` guessed, and so took no pass of their own.
    drafted_tokens: usize,
    pub(crate) text: String,
    pub(super) finish_reason: Finish,
    first_top_ids: Vec<u32>,
    first_top_logits: Vec<f64>,
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
    tier: &'static str,
}

/// Why a text ended, in the words of OpenAI's API.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Finish {
    /// At an end token, or at a stop text.
    Stop,
    /// At the most tokens, or at the model's last position.
    Length,
    /// At Ctrl-C in a chat.
    Interrupted,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode, tier, .. } = self;
        let fed = self.prompt_ids.len() - self.cached_tokens;
        let new = self.ids.len();
        write!(
            f,
            "{fed} prompt tokens at {prefill:.0}/s, {new} new tokens at {decode:.1}/s, on {tier}"
        )
    }
}

impl Completion<'_> {
    /// Hands each new token to `emit`, which says whether to stop. The report has no text yet.
    pub(super) fn run(
        mut self,
        session: &mut Session<'_>,
        prompt_ids: Vec<u32>,
        mut emit: impl FnMut(u32) -> Result<bool>,
    ) -> Result<Report> {
        let given = prompt_ids.len();
        // The last new token is never fed, so it needs no position.
        let wanted = self.max_tokens.min(session.model.settings.max_positions - given + 1);
        let unfed = session.rewind(&prompt_ids)?;
        let mut report = Report {
            cached_tokens: given - unfed.len(),
            prompt_ids: prompt_ids.clone(),
            ids: Vec::new(),
            drafted_tokens: 0,
            text: String::new(),
            finish_reason: Finish::Interrupted,
            first_top_ids: Vec::new(),
            first_top_logits: Vec::new(),
            prefill_tokens_per_s: 0.0,
            decode_tokens_per_s: 0.0,
            tier: simd_tier(),
        };

        let chunk_len = self.options.chunk.map_or(session.model.default_chunk(), usize::from);
        let started = Instant::now();
        for chunk in unfed.chunks(chunk_len) {
            if interrupt::is_pending() {
                return Ok(report);
            }
            session.feed(chunk)?;
        }
        // A chat's next prompt may spell this reply otherwise, or leave its thinking out.
        if self.is_chat {
            session.set_checkpoint()?;
        }
        let mut logits = finite(session.logits()?)?;
        report.prefill_tokens_per_s = rate(unfed.len(), started.elapsed());
        // Only now is the prompt known to have left no NaN behind.
        if let Some(cache) = self.prompt_cache.take() {
            cache.save(session);
            logits = session.logits()?;
        }
        report.first_top_ids = vec![0; logits.len().min(5)];
        top_k(logits, &mut report.first_top_ids)?;
        report
            .first_top_logits
            .extend(report.first_top_ids.iter().map(|&id| f64::from(logits[id as usize])));

        let sampler = self.options.sampler();
        let mut history = prompt_ids;
        report.finish_reason = Finish::Length;
        let started = Instant::now();
        // The guesses that have been fed and not yet checked, and the logits after each of them.
        let (mut drafter, mut guesses, mut later_logits) =
            (Drafter::default(), VecDeque::new(), &mut [][..]);
        let vocabulary = logits.len();
        for count in 1..=wanted {
            self.rules.apply(logits, &history, given)?;
            self.options.adjust(logits, &history[given..])?;
            let id = sampler.sample(logits, self.rng.f32()).context("no token can be chosen")?;
            history.push(id);
            if emit(id)? || self.rules.stop_ids.contains(&id) {
                report.finish_reason = Finish::Stop;
                break;
            }
            if interrupt::is_pending() {
                report.finish_reason = Finish::Interrupted;
                break;
            }
            if count == wanted {
                break;
            }
            if guesses.pop_front() == Some(id) {
                report.drafted_tokens += 1;
            } else {
                let guess = drafter.guess(&history, self.options.draft.min(wanted - count - 1));
                guesses = feed_with_guess(session, &history, guess)?.iter().copied().collect();
                later_logits = session.logits()?;
            }
            logits = finite(
                later_logits.split_off_mut(..vocabulary).expect("each token has its logits"),
            )?;
        }
        report.ids = history.split_off(given);
        report.decode_tokens_per_s = rate(report.ids.len().saturating_sub(1), started.elapsed());
        Ok(report)
    }
}

/// Drops any wrong guesses from the session, and feeds it the last token of `history` and then `guess`.
/// Returns the guesses that were fed. A row's bits do not depend on the other rows, so each token's
/// logits are those of plain decoding.
fn feed_with_guess<'g>(
    session: &mut Session<'_>,
    history: &[u32],
    guess: &'g [u32],
) -> Result<&'g [u32]> {
    let unfed = session.rewind(history)?;
    match session.feed_keeping(&[unfed, guess].concat(), 1 + guess.len()) {
        // A wrong guess may overflow the cache where the right token would not.
        Err(_) if !guess.is_empty() => feed_with_guess(session, history, &[]),
        outcome => outcome.map(|()| guess),
    }
}

fn finite(logits: &mut [f32]) -> Result<&mut [f32]> {
    ensure!(abs_max(logits).is_finite(), "the model's output has a NaN or an infinity");
    Ok(logits)
}

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}
