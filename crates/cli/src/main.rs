//! Real models on the public API of the Tilewise crates. It shows how to use them; it is not a
//! serving engine.
#![forbid(unsafe_code)]

mod bert;
mod chat;
mod conversation;
mod decoder;
mod embed;
mod files;
mod generate;
mod interrupt;
mod ipu;
mod loader;
mod rows;
mod text;
mod tokenize;
mod vocabulary;

use std::io::{self, ErrorKind, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use tilewise_primitives::{Team, with_executor};

/// Above any machine's cores. Far more threads take minutes to start.
const MAX_THREADS: usize = 1024;

/// Transformer inference on the Tilewise CPU kernels.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Threads to compute on, at most 1024 [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    /// Complete a text, or answer it with --chat
    Generate(generate::Arguments),
    /// Hold a conversation in the terminal, or take each line of piped input as a turn
    Chat(generate::Options),
    /// Print the tokens of a text, with no special tokens added
    Tokenize(tokenize::Options),
    /// Embed texts with a BERT encoder, as sentence-transformers does
    Embed(embed::Options),
    /// Run attention on a simulated IPU, and print where the cycles go
    Ipu(ipu::Options),
    #[command(name = conversation::sandbox::SUBCOMMAND, hide = true)]
    RenderTemplate,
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
    if let Command::RenderTemplate = arguments.command {
        return conversation::sandbox::serve();
    }
    let tier = std::env::var("TILEWISE_TIER").unwrap_or_default();
    ensure!(
        ["", "portable", "neon", "avx2", "avx512"].contains(&&*tier),
        "TILEWISE_TIER is {tier:?}, but portable, neon, avx2 or avx512 is expected"
    );
    let extensions = std::env::var("TILEWISE_EXTENSIONS").unwrap_or_default();
    ensure!(
        ["", "off", "emulated"].contains(&&*extensions),
        "TILEWISE_EXTENSIONS is {extensions:?}, but off or emulated is expected"
    );
    let from_rayon = || std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok();
    let threads = arguments.threads.map(NonZeroUsize::get).or_else(from_rayon).unwrap_or(0);
    ensure!(
        threads <= MAX_THREADS,
        "{threads} threads are asked for, but the limit is {MAX_THREADS}"
    );
    // Kernels run on the team. The pool reads files, and sleeps after that.
    let team = Team::new(threads).context("cannot start the threads")?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
    pool.use_current_thread().build_global().context("cannot start the threads")?;
    with_executor(&team, || match &arguments.command {
        Command::Generate(arguments) => generate::run(arguments),
        Command::Chat(options) => chat::run(options),
        Command::Tokenize(options) => tokenize::run(options),
        Command::Embed(options) => embed::run(options),
        Command::Ipu(options) => ipu::run(options),
        Command::RenderTemplate => unreachable!("it needs no threads, and has returned"),
    })
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}
