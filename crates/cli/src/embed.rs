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

#[derive(Args)]
pub(crate) struct Options {
    /// The texts; - reads all of standard input as one
    #[arg(value_name = "TEXT", default_value = "-")]
    texts: Vec<String>,
    /// A Hugging Face model id, or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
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
    let files = ModelFiles::open(&options.model)?;
    let (model, pipeline, tokenizer) =
        (Bert::load(&files)?, Pipeline::read(&files)?, files.tokenizer()?);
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
    let (states, mut tokens) = (model.encode(&texts)?, 0);
    let states = View::new(&states, &[states.len() / model.hidden, model.hidden])?;
    let mut embeddings = Vec::new();
    for text in &texts {
        embeddings.push(pipeline.pool(states.narrowed(0, tokens..tokens + text.len())?)?);
        tokens += text.len();
    }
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
