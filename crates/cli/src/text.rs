//! Text from arguments, standard input and files.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, ensure};

use crate::note;

/// The argument that stands for all of standard input.
pub(crate) const STDIN: &str = "-";
const MAX_BYTES: u64 = 1 << 30;

/// An argument, or standard input.
pub(crate) fn of_argument(argument: &str) -> Result<String> {
    if argument != STDIN {
        return Ok(argument.to_owned());
    }
    if io::stdin().is_terminal() {
        let key = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };
        note(format_args!("reading the text from standard input: end it with {key}"));
    }
    read(io::stdin()).context("cannot read standard input")
}

/// UTF-8, or what a byte-order mark says.
pub(crate) fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not valid {}: save it as UTF-8", encoding.name());
    Ok(text.into_owned())
}
