//! Text from arguments, standard input and files.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::note;

/// The argument that stands for all of standard input.
pub(crate) const STDIN: &str = "-";
pub(crate) const END_KEY: &str = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };
const MAX_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: usize = 1 << 26;

/// An argument, or standard input.
pub(crate) fn of_argument(argument: &str) -> Result<String> {
    if argument != STDIN {
        return Ok(argument.to_owned());
    }
    if io::stdin().is_terminal() {
        note(format_args!("reading the text from standard input: end it with {END_KEY}"));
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

/// Like [`read`], a line at a time and without its ending.
pub(crate) fn lines(source: impl Read) -> impl Iterator<Item = Result<String>> {
    // Looking for a mark waits for three bytes, which a typed line may not have.
    let may_be_marked = !io::stdin().is_terminal();
    let mut decoder = DecodeReaderBytesBuilder::new();
    let decoded = decoder
        .bom_sniffing(may_be_marked)
        .strip_bom(may_be_marked)
        .utf8_passthru(true)
        .build(source);
    let mut source = BufReader::new(decoded);
    (1..).map_while(move |number: u64| {
        next_line(&mut source).with_context(|| format!("cannot read line {number}")).transpose()
    })
}

fn next_line(source: impl BufRead) -> Result<Option<String>> {
    let mut line = String::new();
    let bytes = source.take(MAX_LINE_BYTES as u64 + 1).read_line(&mut line)?;
    ensure!(bytes <= MAX_LINE_BYTES, "it is over the limit of {MAX_LINE_BYTES} bytes");
    line.truncate(line.trim_end_matches(['\r', '\n']).len());
    Ok((bytes > 0).then_some(line))
}
