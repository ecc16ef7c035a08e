//! A model's files, in a folder or on the Hugging Face Hub.

mod config;
mod hub;
mod weights;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
pub(crate) use config::Config;
use tokenizers::Tokenizer;
pub(crate) use weights::{Tensor, Weights, with_values};

pub(crate) struct ModelFiles {
    name: String,
    /// `None` if the name is a folder.
    hub: Option<hub::Repository>,
}

impl ModelFiles {
    pub(crate) fn open(name: &str) -> Result<Self> {
        let hub = if Path::new(name).is_dir() { None } else { Some(hub::Repository::new(name)?) };
        Ok(Self { name: name.to_owned(), hub })
    }

    /// A file that is on this machine already.
    fn local(&self, file: &str) -> Option<PathBuf> {
        match &self.hub {
            Some(hub) => hub.cached(file),
            None => Some(Path::new(&self.name).join(file)).filter(|path| path.exists()),
        }
    }

    /// A file, fetched if need be, or `None` if the model does not have it.
    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        self.hub.as_ref().map_or_else(|| Ok(self.local(file)), |hub| hub.fetch(file))
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("{} has no {file}", self.name))
    }

    pub(crate) fn config(&self, file: &str) -> Result<Config> {
        Config::parse(file, &read_text(&self.require(file)?)?)
    }

    pub(crate) fn optional_config(&self, file: &str) -> Result<Option<Config>> {
        self.find(file)?.map(|path| Config::parse(file, &read_text(&path)?)).transpose()
    }

    /// A file that the model can run without, and so is no error if it cannot be fetched.
    pub(crate) fn nearby_config(&self, file: &str) -> Result<Option<Config>> {
        if matches!(self.find(file), Ok(Some(_))) { self.optional_config(file) } else { Ok(None) }
    }

    /// The tokenizer, with its own cutting and padding turned off.
    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.require("tokenizer.json")?;
        let mut tokenizer = Tokenizer::from_str(&read_text(&path)?)
            .map_err(|error| anyhow!("{} is not a tokenizer: {error}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        Ok(tokenizer)
    }
}

fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text.strip_prefix('\u{FEFF}').unwrap_or(&text).to_owned())
}

fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself: run `git lfs pull`",
        path.display()
    );
    Ok(())
}
