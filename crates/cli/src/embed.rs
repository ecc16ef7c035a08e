//! `tilewise embed`.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use clap::Args;
use serde::Serialize;
use tilewise_primitives::{View, simd_tier};
use tokenizers::{PostProcessor, TruncationDirection};

use crate::bert::{Bert, Pipeline};
use crate::files::ModelFiles;
use crate::{note, text_of};

/// Enough tokens to keep the products busy, and few enough that activations stay in cache.
const BATCH_TOKENS: usize = 512;

#[derive(Args)]
pub(crate) struct Options {
    /// The texts; - reads all of standard input as one
    #[arg(value_name = "TEXT", default_value = "-")]
    texts: Vec<String>,
    /// A Hugging Face model id, or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// A branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Print a JSON object a line instead of plain numbers
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line {
    embedding: Vec<f32>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(
        options.texts.iter().filter(|text| *text == "-").count() <= 1,
        "standard input can be read only once"
    );
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let model = Bert::load(&files)?;
    let pipeline = Pipeline::read(&files)?;
    let tokenizer = files.tokenizer()?;
    let limit = pipeline.max_tokens.unwrap_or(usize::MAX).min(model.max_positions);
    let special =
        tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
    ensure!(
        limit > special,
        "max_seq_length is {limit}, which leaves no room beside {special} special tokens"
    );

    let mut encodings = Vec::new();
    for (number, argument) in (1..).zip(&options.texts) {
        let text = text_of(argument)?;
        let text = if pipeline.lower_case { text.to_lowercase() } else { text };
        let mut encoding = tokenizer.encode_fast(text.trim(), false).map_err(Error::from_boxed)?;
        if encoding.len() + special > limit {
            note(format_args!(
                "text {number} has {} tokens, and is cut to the model's {limit}",
                encoding.len() + special
            ));
            encoding.truncate(limit - special, 0, TruncationDirection::Right);
            encoding.take_overflowing();
        }
        let encoding = tokenizer.post_process(encoding, None, true).map_err(Error::from_boxed)?;
        ensure!(!encoding.is_empty(), "text {number} has no tokens");
        encodings.push(encoding);
    }

    let texts: Vec<&[u32]> = encodings.iter().map(|encoding| encoding.get_ids()).collect();
    let started = Instant::now();
    let mut embeddings = Vec::new();
    for batch in batches(&texts) {
        let states = model.encode(batch)?;
        let mut done = 0;
        let states = View::new(&states, &[states.len() / model.hidden, model.hidden])?;
        for text in batch {
            embeddings.push(pipeline.pool(states.narrowed(0, done..done + text.len())?)?);
            done += text.len();
        }
    }
    let tokens: usize = texts.iter().map(|text| text.len()).sum();
    let rate = tokens as f64 / started.elapsed().as_secs_f64();
    ensure!(embeddings.iter().flatten().all(|x| x.is_finite()), "the model's output is not finite");

    let mut stdout = io::stdout().lock();
    for embedding in embeddings {
        let line = if options.json {
            serde_json::to_string(&Line { embedding })?
        } else {
            embedding.iter().map(f32::to_string).collect::<Vec<_>>().join(" ")
        };
        writeln!(stdout, "{line}")?;
    }
    note(format_args!("{tokens} tokens at {rate:.0}/s, on {}", simd_tier()));
    Ok(())
}

/// Runs of texts with at least [`BATCH_TOKENS`] between them, and then the rest.
fn batches<'a>(texts: &'a [&'a [u32]]) -> impl Iterator<Item = &'a [&'a [u32]]> {
    let mut tokens = 0;
    texts.chunk_by(move |text, _| {
        tokens += text.len();
        let has_room = tokens < BATCH_TOKENS;
        tokens = if has_room { tokens } else { 0 };
        has_room
    })
}
