//! `tilewise generate`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;
use tilewise_flash_core::{Storage, simd_tier};
use tilewise_primitives::{Sampler, penalize_repeats, top_k};

use crate::files::ModelFiles;
use crate::linear::{Activations, Precision};
use crate::llama::{Llama, Session, Settings};
use crate::vocabulary::Vocabulary;
use crate::{note, text_of};

pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Options {
    /// The text to complete; - reads all of standard input
    #[arg(default_value = "-")]
    prompt: String,
    /// A Hugging Face model id, a folder, a GGUF file, or OWNER/REPO/FILE.gguf
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// A branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value = "64")]
    max_tokens: usize,
    /// The type of the KV cache
    #[arg(long, default_value = "f16")]
    kv: Kv,
    /// The type of the weights
    #[arg(long, default_value = "stored", ignore_case = true)]
    weights: Precision,
    /// The type of the activations in products with the weights
    #[arg(long, default_value = "auto")]
    activations: Activations,
    /// Prompt tokens a step
    #[arg(long, value_name = "N", default_value = "512")]
    chunk: NonZeroUsize,
    /// Sample at this temperature [default: 0, which is greedy; 1 with --top-k or --top-p]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Above 1, makes tokens that have occurred less likely
    #[arg(long, value_name = "R", default_value = "1")]
    repetition_penalty: f32,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print one JSON object instead of streaming text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kv {
    F32,
    F16,
    Bf16,
    Int8,
}

#[derive(Default, Serialize)]
struct Report {
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    text: String,
    first_top_ids: Vec<u32>,
    first_top_logits: Vec<f64>,
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
    tier: &'static str,
}

impl Options {
    fn storage(&self) -> Storage {
        match self.kv {
            Kv::F32 => Storage::F32,
            Kv::F16 => Storage::F16,
            Kv::Bf16 => Storage::Bf16,
            Kv::Int8 => Storage::Int8,
        }
    }

    /// A trial on one logit finds a bad option before the model is loaded.
    fn sampler(&self) -> Result<Sampler> {
        let temperature = self
            .temperature
            .unwrap_or(if self.top_k.is_some() || self.top_p.is_some() { 1.0 } else { 0.0 });
        let sampler = Sampler::new()
            .temperature(temperature)
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p.unwrap_or(1.0));
        sampler.sample(&[0.0_f32], 0.0)?;
        penalize_repeats(&mut [0.0_f32], &[], self.repetition_penalty)?;
        Ok(sampler)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let sampler = options.sampler()?;
    let prompt = text_of(&options.prompt)?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let (settings, weights) = Settings::read(&files)?;
    let vocabulary = Vocabulary::load(&files)?;
    drop(files);
    let prompt_ids = vocabulary.encode_prompt(&prompt)?;
    let given = prompt_ids.len();
    let limit = settings.max_positions;
    ensure!(given > 0, "the prompt has no tokens");
    ensure!(given <= limit, "the prompt has {given} tokens, but the model takes at most {limit}");
    if let Some(id) = prompt_ids.iter().find(|&&id| id as usize >= settings.vocabulary) {
        anyhow::bail!(
            "the tokenizer gives token {id}, but the model's vocab_size is {}",
            settings.vocabulary
        );
    }
    let model = Llama::load(settings, &weights, options.weights, options.activations)?;

    // The prompt goes through the stream too, so that the first new token keeps its leading space.
    let mut stream = vocabulary.tokenizer.decode_stream(true);
    prompt_ids.iter().try_for_each(|&id| stream.step(id).map(drop)).map_err(Error::from_boxed)?;
    let mut stdout = io::stdout().lock();
    let mut text = String::new();
    let report = complete(&model, options, sampler, prompt_ids, |id| {
        let piece = stream.step(id).map_err(Error::from_boxed)?.unwrap_or_default();
        if !options.json {
            write!(stdout, "{piece}").and_then(|()| stdout.flush())?;
        }
        text.push_str(&piece);
        Ok(())
    })?;

    let report = Report { text, ..report };
    writeln!(
        stdout,
        "{}",
        if options.json { serde_json::to_string(&report)? } else { String::new() }
    )?;
    let Report { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode, tier, ids, .. } =
        report;
    if ids.len() < options.max_tokens && given + ids.len() > limit {
        note(format_args!("stopped at the model's limit of {limit} positions"));
    }
    note(format_args!(
        "{given} prompt tokens at {prefill:.0}/s, {} new tokens at {decode:.1}/s, on {tier}",
        ids.len()
    ));
    Ok(())
}

fn complete(
    model: &Llama,
    options: &Options,
    sampler: Sampler,
    prompt_ids: Vec<u32>,
    mut emit: impl FnMut(u32) -> Result<()>,
) -> Result<Report> {
    // The last new token is never fed, so it needs no position.
    let wanted = options.max_tokens.min(model.settings.max_positions - prompt_ids.len() + 1);
    let tokens = prompt_ids.len() + wanted.saturating_sub(1);
    let chunk = options.chunk.get().min(prompt_ids.len());
    let mut session = Session::new(model, options.storage(), tokens, chunk)?;
    let mut rng = options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);

    let started = Instant::now();
    prompt_ids.chunks(chunk).try_for_each(|chunk| session.feed(chunk))?;
    let mut logits = session.logits()?;
    let prefill_tokens_per_s = rate(prompt_ids.len(), started.elapsed());
    let mut first_top_ids = vec![0; logits.len().min(5)];
    top_k(logits, &mut first_top_ids)?;
    let first_top_logits = first_top_ids.iter().map(|&id| logits[id as usize].into()).collect();

    let mut history = prompt_ids.clone();
    let started = Instant::now();
    for count in 1..=wanted {
        if options.repetition_penalty != 1.0 {
            penalize_repeats(logits, &history, options.repetition_penalty)?;
        }
        let id = sampler.sample(logits, rng.f32()).context("the model's output is not usable")?;
        history.push(id);
        emit(id)?;
        if count == wanted || model.settings.stop_ids.contains(&id) {
            break;
        }
        session.feed(&[id])?;
        logits = session.logits()?;
    }
    let ids = history.split_off(prompt_ids.len());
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

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}
