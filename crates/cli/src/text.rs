//! Text from arguments, standard input and files.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::note;

/// The argument that stands for all of standard input.
pub(crate) const STDIN: &str = "-";
const END_KEY: &str = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };
const MAX_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: usize = 1 << 26;
/// How long a pipe that was not asked for may stay silent. One that a parent process merely left
/// open would never end.
const PIPE_PATIENCE: Duration = Duration::from_secs(1);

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

/// Whether standard input has been given text, though no argument asks for it. `None` if it stays
/// silent, and has not ended either.
pub(crate) fn is_piped() -> Option<bool> {
    if io::stdin().is_terminal() {
        return Some(false);
    }
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let has_text = io::stdin().lock().fill_buf().is_ok_and(|bytes| !bytes.is_empty());
        sender.send(has_text)
    });
    receiver.recv_timeout(PIPE_PATIENCE).ok()
}

/// For a command that took its texts from `arguments`. It neither waits nor takes any input.
pub(crate) fn note_unread_input(arguments: &[String]) {
    #[cfg(unix)]
    use std::os::unix::fs::FileTypeExt;
    let is_redirected = std::fs::metadata("/dev/stdin").is_ok_and(|input| {
        #[cfg(unix)]
        if input.file_type().is_fifo() {
            return true;
        }
        input.is_file() && input.len() > 0
    });
    if is_redirected && !arguments.iter().any(|argument| argument == STDIN) {
        note(format_args!("standard input was not read: give - to read it"));
    }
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
pub(crate) struct Lines<'a> {
    source: BufReader<Box<dyn Read + 'a>>,
    count: u64,
}

impl<'a> Lines<'a> {
    /// Waits for the first byte.
    pub(crate) fn new(source: impl Read + 'a) -> Result<Self> {
        let mut source = BufReader::new(source);
        // The decoder waits for more than three bytes, which a first line may not have.
        let may_be_marked = matches!(source.fill_buf()?, [0xEF | 0xFE | 0xFF, ..]);
        let source: Box<dyn Read> = if may_be_marked {
            Box::new(
                DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(source),
            )
        } else {
            Box::new(source)
        };
        Ok(Self { source: BufReader::with_capacity(1 << 16, source), count: 0 })
    }

    /// Whether the next line has been read already, so that asking for it cannot wait.
    pub(crate) fn has_arrived(&self) -> bool {
        self.source.buffer().contains(&b'\n')
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        let bytes = self.source.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_line(&mut line)?;
        ensure!(bytes <= MAX_LINE_BYTES, "it is over the limit of {MAX_LINE_BYTES} bytes");
        line.truncate(line.trim_end_matches(['\r', '\n']).len());
        Ok((bytes > 0).then_some(line))
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.count += 1;
        self.next_line().with_context(|| format!("cannot read line {}", self.count)).transpose()
    }
}
