//! A model's files, in a folder or on the Hugging Face Hub.

mod config;
mod entry;
mod gguf;
mod hub;
mod safetensors;
mod tensor;
mod weights;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
pub(crate) use config::Config;
use entry::Entry;
use gguf::{Header, shard_name};
pub(crate) use tensor::{Tensor, with_values};
use tokenizers::Tokenizer;
pub(crate) use weights::Weights;

use crate::note;

pub(crate) struct ModelFiles {
    name: String,
    /// `None` if the name is a folder.
    hub: Option<hub::Repository>,
    /// For a model in GGUF, its file or first shard.
    gguf: Option<(String, Header)>,
}

impl ModelFiles {
    pub(crate) fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(name);
        ensure!(
            revision.is_none() || !path.exists(),
            "--revision is for a model on the Hub, but {name} is on this machine"
        );
        if path.is_file() {
            let file = path.file_name().and_then(|file| file.to_str()).unwrap_or_default();
            return Self::folder(&name[..name.len() - file.len()]).with_gguf(file);
        } else if path.is_dir() {
            return Ok(Self::folder(name));
        } else if !name.to_lowercase().ends_with(".gguf") {
            return Self::on_hub(name, revision);
        }
        match Vec::from_iter(name.splitn(3, '/'))[..] {
            [owner, repository, file]
                if hub::is_name(owner) && hub::is_name(repository) && hub::is_plain(file) =>
            {
                Self::on_hub(&format!("{owner}/{repository}"), revision)?.with_gguf(file)
            }
            // A repository's own name may end like a file's.
            [owner, _] if hub::is_name(owner) && !Path::new(owner).is_dir() => {
                Self::on_hub(name, revision)
            }
            _ => bail!("{name} is neither a file nor of the form owner/name/file.gguf"),
        }
    }

    fn folder(name: &str) -> Self {
        Self { name: name.to_owned(), hub: None, gguf: None }
    }

    fn on_hub(id: &str, revision: Option<&str>) -> Result<Self> {
        Ok(Self { hub: Some(hub::Repository::new(id, revision)?), ..Self::folder(id) })
    }

    /// Any shard stands for the whole model, whose metadata is in the first.
    fn with_gguf(self, file: &str) -> Result<Self> {
        let first = shard_name(file, 0).unwrap_or_else(|| file.to_owned());
        let header = Header::open(&self.require(&first)?)?;
        Ok(Self { gguf: Some((first, header)), ..self })
    }

    pub(crate) fn gguf_metadata(&self) -> Option<&Config> {
        self.gguf.as_ref().map(|(_, header)| &header.metadata)
    }

    /// The tensors of all the shards, for a model in GGUF.
    fn gguf_tensors(&self) -> Result<Option<Vec<(String, Entry)>>> {
        let Some((first, header)) = &self.gguf else { return Ok(None) };
        let count: usize = header.metadata.get("split.count")?.unwrap_or(1);
        header
            .metadata
            .only("split.no", &[0.into()])
            .context("this is not a model's first shard")?;
        let mut tensors = header.tensors.clone();
        for index in 1..count {
            let file = shard_name(first, index).with_context(|| {
                format!("{first} is one of {count} shards, but is not named like STEM-00001-of-{count:05}.gguf")
            })?;
            let shard = Header::open(&self.require(&file)?)?;
            let claimed = [shard.metadata.get("split.no")?, shard.metadata.get("split.count")?];
            ensure!(
                claimed == [Some(index), Some(count)],
                "{file} is not shard {} of {count}",
                index + 1
            );
            tensors.extend(shard.tensors);
        }
        Ok(Some(tensors))
    }

    /// Whether a file is on this machine already.
    fn has_locally(&self, file: &str) -> bool {
        match &self.hub {
            Some(hub) => hub.has_cached(file),
            // A dangling link counts, so that reading it is an error.
            None => Path::new(&self.name).join(file).symlink_metadata().is_ok(),
        }
    }

    /// A file, fetched if need be, or `None` if the model does not have it.
    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.hub {
            Some(hub) => hub.fetch(file),
            None => Ok(self.has_locally(file).then(|| Path::new(&self.name).join(file))),
        }
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| {
            let folder = if self.name.is_empty() { "this folder" } else { &self.name };
            format!("{folder} has no {file}")
        })
    }

    pub(crate) fn config(&self, file: &str) -> Result<Config> {
        ensure!(self.gguf.is_none(), "only generate and tokenize read GGUF files");
        Config::parse(file, &read_text(&self.require(file)?)?)
    }

    pub(crate) fn optional_config(&self, file: &str) -> Result<Option<Config>> {
        self.find(file)?.map(|path| Config::parse(file, &read_text(&path)?)).transpose()
    }

    /// A file that many models lack. If the Hub may not be asked, it is taken to be absent, as
    /// transformers takes it.
    pub(crate) fn nearby_config(&self, file: &str) -> Result<Option<Config>> {
        let config = self.optional_config(file);
        if config.is_err() && hub::is_offline() && !self.has_locally(file) {
            note(format_args!("{file} is not in the cache, so the model runs without it"));
            return Ok(None);
        }
        config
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
