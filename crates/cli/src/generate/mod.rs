//! `tilewise generate`.

mod completion;
mod rules;

use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use completion::{Completion, Report};
use rules::Rules;
use tilewise_flash_core::Storage;
use tilewise_primitives::{Sampler, penalize_repeats};

use crate::files::ModelFiles;
use crate::linear::{Activations, Precision};
use crate::llama::{Llama, Settings};
use crate::vocabulary::{TextStream, Vocabulary};
use crate::{note, text};

pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const DEFAULT_MAX_TOKENS: usize = 64;
/// Eight times what prose takes. A prompt far too long is refused before it is tokenised.
const PROMPT_BYTES_A_POSITION: usize = 32;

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
    /// The most new tokens [default: 64, or the model's own limit if that is lower]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The type of the KV cache [default: f16, or bf16 with --activations bf16]
    #[arg(long)]
    kv: Option<Kv>,
    /// The type of the weights
    #[arg(long, default_value = "stored", ignore_case = true)]
    weights: Precision,
    /// The type of the activations in products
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
    /// Above 1, makes tokens that have occurred less likely [default: the model's, or 1]
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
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

impl Options {
    fn storage(&self) -> Storage {
        let default = if self.activations == Activations::Bf16 { Kv::Bf16 } else { Kv::F16 };
        match self.kv.unwrap_or(default) {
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
        penalize_repeats(&mut [0.0_f32], &[], self.repetition_penalty.unwrap_or(1.0))?;
        Ok(sampler)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let sampler = options.sampler()?;
    let prompt = text::of_argument(&options.prompt)?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let settings = Settings::read(&files)?;
    let mut rules = Rules::read(&files)?;
    rules.repetition_penalty = options.repetition_penalty.or(rules.repetition_penalty);
    let vocabulary = Vocabulary::load(&files)?;
    let prompt_ids = tokens_of(&prompt, &vocabulary, &settings)?;
    let given = prompt_ids.len();
    let limit = settings.max_positions;
    let max_tokens = match options.max_tokens {
        Some(max_tokens) => max_tokens,
        None => rules.max_tokens(given)?.unwrap_or(usize::MAX).min(DEFAULT_MAX_TOKENS),
    };
    let model = Llama::load(settings, files.weights()?, options.weights, options.activations)?;
    drop(files);
    if !rules.not_applied.is_empty() {
        let settings = rules.not_applied.join(", ");
        note(format_args!("not applying the model's {settings}: only flags turn sampling on"));
    }

    let mut stream = TextStream::after(&vocabulary.tokenizer, &prompt_ids)?;
    let mut stdout = io::stdout().lock();
    let mut text = String::new();
    let mut show = |piece: String| {
        if !options.json {
            write!(stdout, "{piece}").and_then(|()| stdout.flush())?;
        }
        text.push_str(&piece);
        Ok(())
    };
    let completion = Completion {
        model: &model,
        storage: options.storage(),
        chunk: options.chunk.get(),
        rng: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        rules,
        sampler,
        max_tokens,
    };
    let report = completion.run(prompt_ids, |id| show(stream.push(id)?))?;
    show(stream.flush()?)?;

    let report = Report { text, ..report };
    let last_line = if options.json { serde_json::to_string(&report)? } else { String::new() };
    writeln!(stdout, "{last_line}")?;
    let Report { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode, tier, ids, .. } =
        report;
    if ids.len() < max_tokens && given + ids.len() > limit {
        note(format_args!("stopped at the model's limit of {limit} positions"));
    }
    note(format_args!(
        "{given} prompt tokens at {prefill:.0}/s, {} new tokens at {decode:.1}/s, on {tier}",
        ids.len()
    ));
    Ok(())
}

/// A prompt's tokens, if the model can take them.
fn tokens_of(prompt: &str, vocabulary: &Vocabulary, settings: &Settings) -> Result<Vec<u32>> {
    let limit = settings.max_positions;
    let max_bytes = limit.saturating_mul(PROMPT_BYTES_A_POSITION).max(1 << 20);
    ensure!(
        prompt.len() <= max_bytes,
        "the prompt has {} bytes, but the limit is {max_bytes}, as the model takes at most {limit} tokens",
        prompt.len()
    );
    let ids = vocabulary.encode_prompt(prompt)?;
    let given = ids.len();
    ensure!(given > 0, "the prompt has no tokens");
    ensure!(given <= limit, "the prompt has {given} tokens, but the model takes at most {limit}");
    if let Some(id) = ids.iter().find(|&&id| id as usize >= settings.vocabulary) {
        bail!(
            "the tokenizer gives token {id}, but the model's vocab_size is {}",
            settings.vocabulary
        );
    }
    Ok(ids)
}
