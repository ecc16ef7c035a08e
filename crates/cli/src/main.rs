//! Real models on the public API of the Tilewise crates. It shows how to use them; it is not a
//! serving engine.
#![forbid(unsafe_code)]

mod bert;
mod embed;
mod files;
mod generate;
mod ipu;
mod linear;
mod llama;
mod tokenize;
mod vocabulary;

use std::io::{self, ErrorKind, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

/// Transformer inference on the Tilewise CPU kernels.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Threads to compute on [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    /// Complete plain text with a Llama-architecture model
    Generate(generate::Options),
    /// Print the tokens of a text, with no special tokens added
    Tokenize(tokenize::Options),
    /// Embed texts with a BERT encoder, as sentence-transformers does
    Embed(embed::Options),
    /// Run attention on a simulated IPU, and print where the cycles go
    Ipu(ipu::Options),
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let tier = std::env::var("TILEWISE_TIER").unwrap_or_default();
    ensure!(
        ["", "portable", "avx2", "avx512"].contains(&&*tier),
        "TILEWISE_TIER is {tier:?}, but portable, avx2 or avx512 is expected"
    );
    let extensions = std::env::var("TILEWISE_EXTENSIONS").unwrap_or_default();
    ensure!(
        ["", "off"].contains(&&*extensions),
        "TILEWISE_EXTENSIONS is {extensions:?}, but off is expected"
    );
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(arguments.threads.map_or(0, NonZeroUsize::get));
    // Staying inside the pool saves entering it for every kernel.
    pool.build().context("cannot start the threads")?.install(|| match &arguments.command {
        Command::Generate(options) => generate::run(options),
        Command::Tokenize(options) => tokenize::run(options),
        Command::Embed(options) => embed::run(options),
        Command::Ipu(options) => ipu::run(options),
    })
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// An argument, or all of standard input for `-`.
fn text_of(argument: &str) -> Result<String> {
    if argument != "-" {
        return Ok(argument.to_owned());
    }
    let text = io::read_to_string(io::stdin()).context("cannot read standard input")?;
    Ok(text.strip_prefix('\u{FEFF}').unwrap_or(&text).to_owned())
}
