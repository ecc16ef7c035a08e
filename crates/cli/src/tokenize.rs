//! `tilewise tokenize`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use crate::files::ModelFiles;
use crate::generate::DEFAULT_MODEL;
use crate::text;
use crate::vocabulary::Vocabulary;

/// Tokenising takes over a hundred times a text's size.
const MAX_BYTES: usize = 1 << 24;

#[derive(Args)]
pub(crate) struct Options {
    /// The text; - reads all of standard input
    #[arg(default_value = "-")]
    text: String,
    /// A Hugging Face model id, a folder, a GGUF file, or OWNER/REPO/FILE.gguf
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// A branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Print one JSON object instead of the ids alone
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let text = text::of_argument(&options.text)?;
    ensure!(
        text.len() <= MAX_BYTES,
        "the text has {} bytes, but the limit is {MAX_BYTES}",
        text.len()
    );
    let ids = Vocabulary::load(&ModelFiles::open(&options.model, options.revision.as_deref())?)?
        .encode(&text)?;
    let line = if options.json {
        json!({ "ids": ids }).to_string()
    } else {
        Vec::from_iter(ids.iter().map(u32::to_string)).join(" ")
    };
    text::note_unread_input(std::slice::from_ref(&options.text));
    Ok(writeln!(io::stdout(), "{line}")?)
}
