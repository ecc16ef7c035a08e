//! Receiving a file's bytes, and going on where a connection broke off.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::Body;

use super::client::{ATTEMPTS, Client, Content};
use crate::interrupt;

type Pieces = Receiver<io::Result<Vec<u8>>>;

/// Fills `file`, and succeeds only if it then has the content's digest.
pub(super) fn receive(
    client: &Client,
    mut content: Content,
    name: &str,
    file: &mut File,
) -> Result<()> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::new(content.size.unwrap_or(0)).with_style(style);
    let bar = bar.with_message(name.to_owned()).with_finish(ProgressFinish::AndClear);
    let digest = content.digest.clone();
    let mut furthest = 0;
    let mut fruitless = 0;
    loop {
        ensure!(content.start <= file.metadata()?.len(), "the server leaves out part of the file");
        file.set_len(content.start)?;
        bar.set_position(file.seek(SeekFrom::End(0))?);
        let pieces = in_background(content.body);
        let failure = loop {
            match next_piece(&pieces, client.patience)? {
                Ok(piece) if piece.is_empty() => {
                    ensure!(
                        digest.matches(file)?,
                        "what arrived does not have the hash {}",
                        digest.hex()
                    );
                    return Ok(());
                }
                Ok(piece) => {
                    bar.wrap_write(&mut *file).write_all(&piece).context("cannot write it")?
                }
                Err(failure) => break failure,
            }
        };
        let received = file.stream_position()?;
        fruitless = if received > furthest { 1 } else { fruitless + 1 };
        furthest = furthest.max(received);
        ensure!(fruitless < ATTEMPTS, "the connection keeps breaking off: {failure}");
        content = client.get(received)?.content.context("the file is gone")?;
        ensure!(content.digest == digest, "the file changed while it was fetched");
    }
}

/// Waits in short spells, so that Ctrl-C is noticed while the connection is silent.
fn next_piece(pieces: &Pieces, patience: Duration) -> Result<io::Result<Vec<u8>>> {
    const SPELL: Duration = Duration::from_millis(100);
    for _ in 0..=patience.as_millis() / SPELL.as_millis() {
        interrupt::check()?;
        if let Ok(piece) = pieces.recv_timeout(SPELL) {
            return Ok(piece);
        }
    }
    Ok(Err(io::ErrorKind::TimedOut.into()))
}

/// The pieces of a body, and then an empty one. The client can limit only the time of a whole body,
/// so a stall is noticed by waiting for another thread.
fn in_background(body: Body) -> Pieces {
    let (sender, receiver) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut reader = body.into_reader();
        let mut buffer = vec![0; 1 << 17];
        loop {
            let piece = reader.read(&mut buffer).map(|len| buffer[..len].to_vec());
            let is_last = !piece.as_ref().is_ok_and(|piece| !piece.is_empty());
            if sender.send(piece).is_err() || is_last {
                return;
            }
        }
    });
    receiver
}
