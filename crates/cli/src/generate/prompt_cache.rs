//! `--prompt-cache`: a prompt's keys and values, kept in a file from one run to the next.
//!
//! The file is a line with the signature, a line of JSON, a line with that JSON's SHA-256, and the
//! saved sequence. For a hybrid model, the saved state follows.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tilewise_primitives::{bf16_instructions, simd_tier};

use super::Options;
use crate::decoder::Session;
use crate::files::{ModelFiles, hex};
use crate::loader::Activations;
use crate::{interrupt, note};

const SIGNATURE: &str = "tilewise prompt cache, version ";
const VERSION: &str = "1";
/// The part of the origin that files from the first release lack.
const EXTENSION: &str = "CPU extension";
/// Room for the ids of tens of millions of tokens.
const MAX_LINE_BYTES: u64 = 1 << 28;

#[derive(Serialize, Deserialize)]
struct Header {
    /// All that the keys and values depend on, besides the tokens.
    origin: BTreeMap<String, String>,
    ids: Vec<u32>,
}

pub(super) struct PromptCache {
    path: PathBuf,
    /// What the file holds, or will.
    header: Header,
    /// The file at its sequence, until that is restored.
    rest: Option<BufReader<File>>,
}

impl PromptCache {
    /// A file that is not this model's cache is an error, so that it is never overwritten.
    pub(super) fn open(path: &Path, options: &Options, files: &ModelFiles) -> Result<Self> {
        let digests =
            [("weights", files.weights()?.digest()?), ("config", files.settings_digest()?)];
        let settings = options.arithmetic().into_iter().chain([("tier", simd_tier().into())]);
        // The integer extensions change no result.
        let extension = bf16_instructions().unwrap_or("none");
        let is_bf16 = options.quantization.activations == Activations::Bf16;
        let settings = settings.chain(is_bf16.then(|| (EXTENSION, extension.into())));
        let origin = digests.into_iter().chain(settings).map(|(name, value)| (name.into(), value));
        let header = Header { origin: origin.collect(), ids: Vec::new() };
        let mut cache = Self { path: path.into(), header, rest: None };
        cache.read_header().with_context(|| cannot_use(path))?;
        Ok(cache)
    }

    fn read_header(&mut self) -> Result<()> {
        let metadata = match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound && !self.path.is_symlink() => {
                ensure!(self.folder()?.is_dir(), "its folder does not exist");
                return Ok(());
            }
            metadata => metadata?,
        };
        ensure!(metadata.is_file(), "it is not a plain file");
        // So that a link to the file stays a link.
        self.path = self.path.canonicalize()?;
        if metadata.len() == 0 {
            return Ok(());
        }
        let mut file = BufReader::new(File::open(&self.path)?);
        let Some(version) = line(&mut file, 100)?.strip_prefix(SIGNATURE.as_bytes()).map(Vec::from)
        else {
            bail!("it is some other kind of file");
        };
        let version = String::from_utf8_lossy(&version);
        ensure!(version == VERSION, "it has version {version:?}, but only {VERSION} is known");
        let json = line(&mut file, MAX_LINE_BYTES)?;
        ensure!(line(&mut file, 100)? == checksum(&json).as_bytes(), "it is cut short or damaged");

        let stored: Header = serde_json::from_slice(&json)?;
        for (name, now) in &self.header.origin {
            let unstated = if name == EXTENSION { now } else { "nothing" };
            let then = stored.origin.get(name).map_or(unstated, String::as_str);
            ensure!(then == now, "it was made with other {name}: {then}, and not {now}");
        }
        self.header.ids = stored.ids;
        self.rest = Some(file);
        Ok(())
    }

    pub(super) fn restore(&mut self, session: &mut Session<'_>) -> Result<()> {
        let Some(file) = self.rest.take() else { return Ok(()) };
        session.restore(&self.header.ids, file).with_context(|| cannot_use(&self.path))
    }

    /// Replaces the file, unless it has all of the session's tokens already. A failure leaves the old
    /// file, and costs only the next run some time, so this run goes on.
    pub(super) fn save(mut self, session: &Session<'_>) {
        if self.header.ids.starts_with(session.fed()) {
            return;
        }
        self.header.ids = session.fed().into();
        if let Err(error) = interrupt::deferring(|| self.write(session)) {
            note(format_args!("cannot write the prompt cache {}: {error:#}", self.path.display()));
        }
    }

    fn write(&self, session: &Session<'_>) -> Result<()> {
        let json = serde_json::to_string(&self.header)?;
        let file = NamedTempFile::new_in(self.folder()?)?;
        let mut writer = BufWriter::new(file.as_file());
        writeln!(writer, "{SIGNATURE}{VERSION}\n{json}\n{}", checksum(json.as_bytes()))?;
        session.save(writer)?;
        file.as_file().sync_all()?;
        Ok(file.persist(&self.path).map(drop)?)
    }

    fn folder(&self) -> Result<PathBuf> {
        let mut path = std::path::absolute(&self.path)?;
        path.pop();
        Ok(path)
    }
}

fn line(file: &mut impl BufRead, limit: u64) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    file.take(limit).read_until(b'\n', &mut line)?;
    line.pop_if(|last| *last == b'\n');
    Ok(line)
}

fn checksum(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes))
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {} as the prompt cache (delete it, or name another file)", path.display())
}
