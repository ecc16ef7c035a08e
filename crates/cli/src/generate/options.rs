//! The flags that `generate` and `chat` share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use tilewise_flash_core::Storage;
use tilewise_primitives::{Sampler, bias_logits, penalize_counts, penalize_repeats};

use super::DEFAULT_MODEL;
use crate::decoder::ROLLBACK_TOKENS;
use crate::files::ModelFiles;
use crate::loader::{Activations, Quantization};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Options {
    /// A Hugging Face model id, a folder, a GGUF file, or OWNER/REPO/FILE.gguf
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// A branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// The system message of a chat. It implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) system: Option<String>,
    /// The most tokens to generate [default: 64, or 1024 in a chat, or the model's own limit if
    /// that is lower]
    #[arg(long, value_name = "N")]
    pub(super) max_tokens: Option<usize>,
    /// Stop before this text. It may be given several times
    #[arg(long = "stop", value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) stops: Vec<String>,
    /// The type of the KV cache [default: f16, or bf16 with --activations bf16]
    #[arg(long)]
    kv: Option<Kv>,
    /// Keep the prompt's keys and values in this file, so that a later prompt with the same start
    /// is faster
    #[arg(long, value_name = "FILE")]
    pub(super) prompt_cache: Option<PathBuf>,
    #[command(flatten)]
    pub(super) quantization: Quantization,
    /// How many prompt tokens are processed at once. It changes speed and memory, but not the
    /// result [default: 256, or 512 for a mixture of experts]
    #[arg(long, value_name = "N")]
    pub(super) chunk: Option<NonZeroUsize>,
    /// Guess up to N tokens at a time from the text so far, and check them in one pass. It speeds up
    /// text that repeats the prompt or itself, and does not change the result
    #[arg(long, value_name = "N", default_value = "0")]
    pub(super) draft: usize,
    /// Sample at this temperature [default: 0, which is greedy; 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// A value above 1 makes the tokens of the prompt and the output less likely [default: the
    /// model's, or 1]
    #[arg(long, value_name = "R")]
    pub(super) repetition_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that it has been generated
    #[arg(long, value_name = "F", default_value = "0")]
    frequency_penalty: f32,
    /// Subtract this from the logit of every token that has been generated
    #[arg(long, value_name = "P", default_value = "0")]
    presence_penalty: f32,
    /// Add BIAS to the logit of token ID; -inf forbids the token. It may be given several times
    #[arg(long = "logit-bias", value_name = "ID=BIAS", value_parser = parse_bias)]
    logit_biases: Vec<(u32, f32)>,
    /// The seed for sampling [default: random]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u64>,
    /// Print one JSON object for each completion instead of streaming text
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kv {
    F32,
    F16,
    Bf16,
    Int8,
    Int4,
}

fn parse_bias(text: &str) -> Result<(u32, f32)> {
    let (id, bias) = text.split_once('=').context("a token's id, = and a number are expected")?;
    Ok((id.parse()?, bias.parse()?))
}

impl Options {
    pub(super) fn files(&self) -> Result<ModelFiles> {
        ModelFiles::open(&self.model, self.revision.as_deref())
    }

    fn kv(&self) -> Kv {
        let is_bf16 = self.quantization.activations == Activations::Bf16;
        self.kv.unwrap_or(if is_bf16 { Kv::Bf16 } else { Kv::F16 })
    }

    /// The flags that change keys and values, as they would be typed.
    pub(super) fn arithmetic(&self) -> [(&'static str, String); 3] {
        [
            ("--kv", self.kv().to_possible_value()),
            ("--weights", self.quantization.weights.to_possible_value()),
            ("--activations", self.quantization.activations.to_possible_value()),
        ]
        .map(|(flag, value)| (flag, value.expect("none is hidden").get_name().into()))
    }

    pub(super) fn storage(&self) -> Storage {
        match self.kv() {
            Kv::F32 => Storage::F32,
            Kv::F16 => Storage::F16,
            Kv::Bf16 => Storage::Bf16,
            Kv::Int8 => Storage::Int8,
            Kv::Int4 => Storage::Int4,
        }
    }

    pub(super) fn sampler(&self) -> Sampler {
        let is_cut = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        Sampler::new()
            .temperature(self.temperature.unwrap_or(if is_cut { 1.0 } else { 0.0 }))
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0))
    }

    /// A trial on one logit finds a bad option before the model is loaded.
    pub(super) fn check(&self) -> Result<()> {
        let logits = &mut [0.0_f32];
        self.sampler().sample(logits, 0.0)?;
        penalize_repeats(logits, &[], self.repetition_penalty.unwrap_or(1.0))?;
        penalize_counts(logits, &[], self.frequency_penalty, self.presence_penalty)?;
        ensure!(
            self.draft <= ROLLBACK_TOKENS,
            "--draft is {}, but the limit is {ROLLBACK_TOKENS}",
            self.draft
        );
        ensure!(self.stops.iter().all(|stop| !stop.is_empty()), "--stop is empty");
        Ok(())
    }

    /// Applies the biases, and the penalties for the tokens that were `generated`.
    pub(super) fn adjust(&self, logits: &mut [f32], generated: &[u32]) -> Result<()> {
        if self.frequency_penalty != 0.0 || self.presence_penalty != 0.0 {
            penalize_counts(logits, generated, self.frequency_penalty, self.presence_penalty)?;
        }
        bias_logits(logits, &self.logit_biases).context("--logit-bias does not fit the model")
    }
}
