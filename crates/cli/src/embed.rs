//! `tilewise embed`.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use tilewise_primitives::{View, simd_tier};

use crate::bert::Pipeline;
use crate::files::ModelFiles;
use crate::{note, text};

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
        options.texts.iter().filter(|argument| *argument == text::STDIN).count() <= 1,
        "standard input can be read only once"
    );
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let pipeline = Pipeline::load(&files)?;
    drop(files);
    let model = &pipeline.encoder;
    let mut texts = Vec::new();
    for (number, argument) in (1..).zip(&options.texts) {
        let mut text = text::of_argument(argument)?;
        if argument == text::STDIN {
            // Some tokenizers would make a token of the last line's end.
            text.truncate(text.trim_end_matches(['\r', '\n']).len());
        }
        let (ids, is_cut) =
            pipeline.tokens(text).with_context(|| format!("cannot embed text {number}"))?;
        if is_cut {
            note(format_args!("text {number} is cut to the model's {} tokens", ids.len()));
        }
        texts.push(ids);
    }

    let texts = Vec::from_iter(texts.iter().map(Vec::as_slice));
    let started = Instant::now();
    let mut embeddings = Vec::new();
    for batch in batches(&texts) {
        let states = model.encode(batch)?;
        let mut done = 0;
        let states = View::new(&states, &[states.len() / model.hidden, model.hidden])?;
        for text in batch {
            embeddings.push(pipeline.embedding(states.narrowed(0, done..done + text.len())?)?);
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
