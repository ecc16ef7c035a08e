//! `tilewise embed`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tilewise_primitives::{View, simd_tier};

use crate::bert::Pipeline;
use crate::files::ModelFiles;
use crate::loader::Quantization;
use crate::{note, text};

/// Enough tokens to keep the products busy, and few enough that activations stay in cache.
const BATCH_TOKENS: usize = 512;

#[derive(Args)]
pub(crate) struct Options {
    /// The texts, or with --lines the files; - reads standard input
    #[arg(value_name = "TEXT", default_value = "-")]
    texts: Vec<String>,
    /// A Hugging Face model id, or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// A branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    #[command(flatten)]
    quantization: Quantization,
    /// Embed each line of the files, and print the embeddings as they come
    #[arg(long)]
    lines: bool,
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
    for file in options.texts.iter().filter(|&file| options.lines && file != text::STDIN) {
        fs::metadata(file)
            .with_context(|| format!("--lines takes files, and cannot read {file:?}"))?;
    }
    let files = ModelFiles::open(&options.model, options.revision.as_deref())?;
    let pipeline = Pipeline::load(&files, options.quantization)?;
    drop(files);
    let mut embedder = Embedder::new(&pipeline);
    if options.lines {
        options
            .texts
            .iter()
            .try_for_each(|input| embed_lines(&mut embedder, input, options.json))?;
    } else {
        // Nothing is printed unless every text is sound.
        for argument in &options.texts {
            let mut text = text::of_argument(argument)?;
            if argument == text::STDIN {
                // Some tokenizers would make a token of the last line's end.
                text.truncate(text.trim_end_matches(['\r', '\n']).len());
            }
            if let Some(len) = embedder.push(text)? {
                note(format_args!("text {} is cut to the model's {len} tokens", embedder.texts));
            }
        }
        embedder.run_batch()?;
        embedder.print(options.json)?;
    }
    let Embedder { tokens, time, cut, texts, .. } = embedder;
    if options.lines && cut > 0 {
        note(format_args!(
            "{cut} of {texts} lines are cut to the most tokens that the model takes"
        ));
    }
    text::note_unread_input(&options.texts);
    let rate = tokens as f64 / time.as_secs_f64().max(1e-9);
    note(format_args!("{tokens} tokens at {rate:.0}/s, on {}", simd_tier()));
    Ok(())
}

/// Prints an embedding for each line, blank ones too, up to any that is bad.
fn embed_lines(embedder: &mut Embedder<'_>, input: &str, as_json: bool) -> Result<()> {
    let (source, path): (Box<dyn io::Read>, _) = match input {
        text::STDIN => (Box::new(io::stdin()), "/dev/stdin"),
        path => (Box::new(File::open(path).with_context(|| format!("cannot read {path}"))?), path),
    };
    // That of a pipe is 0.
    let size = fs::metadata(path).map_or(0, |file| file.len());
    let template =
        if size > 0 { "{wide_bar} {msg} lines, {eta} left" } else { "{spinner} {msg} lines" };
    let bar = ProgressBar::new(size).with_style(ProgressStyle::with_template(template)?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    let embed = || -> Result<()> {
        let mut lines = text::Lines::new(bar.wrap_read(source))?;
        while let Some(line) = lines.next() {
            embedder.push(line?)?;
            // Whoever writes the lines may be waiting for this one's embedding.
            if !lines.has_arrived() {
                embedder.run_batch()?;
            }
            if !embedder.done.is_empty() {
                bar.set_message(embedder.texts.to_string());
                bar.suspend(|| embedder.print(as_json))?;
            }
        }
        Ok(())
    };
    let outcome = match input {
        text::STDIN => embed(),
        path => embed().with_context(|| format!("in {path}")),
    };
    bar.finish_and_clear();
    embedder.run_batch()?;
    embedder.print(as_json).and(outcome)
}

/// Takes texts one by one, and embeds them in batches.
struct Embedder<'a> {
    pipeline: &'a Pipeline,
    batch: Vec<Vec<u32>>,
    /// Embeddings that are not printed yet.
    done: Vec<Vec<f32>>,
    texts: usize,
    cut: usize,
    tokens: usize,
    time: Duration,
}

impl<'a> Embedder<'a> {
    fn new(pipeline: &'a Pipeline) -> Self {
        let time = Duration::ZERO;
        Self { pipeline, batch: Vec::new(), done: Vec::new(), texts: 0, cut: 0, tokens: 0, time }
    }

    /// Returns the tokens that are left of a text, if it had to be cut.
    fn push(&mut self, text: String) -> Result<Option<usize>> {
        self.texts += 1;
        let (ids, is_cut) = self
            .pipeline
            .tokens(text)
            .with_context(|| format!("cannot embed text {}", self.texts))?;
        let len = ids.len();
        self.cut += usize::from(is_cut);
        self.batch.push(ids);
        if self.batch.iter().map(Vec::len).sum::<usize>() >= BATCH_TOKENS {
            self.run_batch()?;
        }
        Ok(is_cut.then_some(len))
    }

    fn run_batch(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        if batch.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let model = &self.pipeline.encoder;
        let states = model.encode(&Vec::from_iter(batch.iter().map(Vec::as_slice)))?;
        let states = View::new(&states, &[states.len() / model.hidden, model.hidden])?;
        let mut first = 0;
        for text in batch {
            let embedding =
                self.pipeline.embedding(states.narrowed(0, first..first + text.len())?)?;
            ensure!(embedding.iter().all(|x| x.is_finite()), "the model's output is not finite");
            self.done.push(embedding);
            first += text.len();
        }
        self.tokens += first;
        self.time += started.elapsed();
        Ok(())
    }

    fn print(&mut self, as_json: bool) -> Result<()> {
        let mut stdout = BufWriter::new(io::stdout().lock());
        for embedding in self.done.drain(..) {
            let line = if as_json {
                serde_json::to_string(&Line { embedding })?
            } else {
                Vec::from_iter(embedding.iter().map(f32::to_string)).join(" ")
            };
            writeln!(stdout, "{line}")?;
        }
        Ok(stdout.flush()?)
    }
}
