//! A model's files, in a folder or on the Hugging Face Hub.

mod config;
mod entry;
mod gguf;
mod hub;
mod safetensors;
mod tensor;
mod weights;

use std::cell::OnceCell;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
pub(crate) use config::Config;
use entry::Entry;
use gguf::{Header, shard_name};
use ring::digest::{Digest, SHA256, digest};
pub(crate) use tensor::{Tensor, with_values, zeroed};
use tokenizers::Tokenizer;
pub(crate) use weights::Weights;

use crate::{note, text};

pub(crate) struct ModelFiles {
    name: String,
    /// `None` if the name is a folder.
    hub: Option<Rc<hub::Repository>>,
    /// Goes before each file's name: nothing, or a subfolder and a slash.
    prefix: String,
    /// For a model in GGUF, its file or first shard.
    gguf: Option<(String, Header)>,
    weights: OnceCell<Weights>,
}

impl ModelFiles {
    pub(crate) fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(name);
        ensure!(
            revision.is_none() || !path.exists(),
            "--revision is for a model on the Hub, but {name} is on this machine"
        );
        if path.is_dir() {
            return Ok(Self::folder(name));
        }
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            extension != "safetensors" && extension != "json",
            "{name} is only one file of a model: give its folder, or its id on the Hub"
        );
        if path.is_file() {
            let file = path.file_name().and_then(|file| file.to_str()).unwrap_or_default();
            return Self::folder(&name[..name.len() - file.len()]).with_gguf(file);
        } else if extension != "gguf" {
            return Self::on_hub(name, revision);
        }
        let is_in_a_folder = path.parent().is_some_and(Path::is_dir);
        match Vec::from_iter(name.splitn(3, '/'))[..] {
            [owner, repository, file]
                if !is_in_a_folder
                    && hub::is_name(owner)
                    && hub::is_name(repository)
                    && hub::is_plain(file) =>
            {
                Self::on_hub(&format!("{owner}/{repository}"), revision)?.with_gguf(file)
            }
            _ => bail!("{name} is neither a file nor of the form owner/name/file.gguf"),
        }
    }

    fn folder(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            hub: None,
            prefix: String::new(),
            gguf: None,
            weights: OnceCell::new(),
        }
    }

    fn on_hub(id: &str, revision: Option<&str>) -> Result<Self> {
        Ok(Self { hub: Some(hub::Repository::new(id, revision)?.into()), ..Self::folder(id) })
    }

    /// The files in a folder of the model, from the same commit.
    pub(crate) fn subfolder(&self, path: &str) -> Result<Self> {
        let mut prefix = String::new();
        for part in path.split('/').filter(|part| !["", "."].contains(part)) {
            ensure!(hub::is_plain(part), "{path:?} is not a folder within {}", self.name);
            prefix.extend([part, "/"]);
        }
        Ok(Self { prefix, hub: self.hub.clone(), ..Self::folder(&self.name) })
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

    /// A hash of what the model's settings are read from, however that is spaced or ordered.
    pub(crate) fn settings_digest(&self) -> Result<String> {
        let mut settings: serde_json::Value = match self.gguf_metadata() {
            Some(metadata) => metadata.whole()?,
            None => self.config("config.json")?.whole()?,
        };
        settings.sort_all_objects();
        Ok(hex(digest(&SHA256, settings.to_string().as_bytes())))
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

    /// The model's tensors, whose files are fetched on the first call.
    pub(crate) fn weights(&self) -> Result<&Weights> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights);
        }
        let weights = Weights::open(self)?;
        Ok(self.weights.get_or_init(|| weights))
    }

    /// Refuses a model that transformers would not run on the plain safetensors files.
    pub(crate) fn refuse_other_weights(&self, config: &Config) -> Result<()> {
        const ADAPTER: &str = "adapter_config.json";
        ensure!(!self.has_locally(ADAPTER), "{ADAPTER} adds an adapter, which is not implemented");
        config.only("quantization_config", &[])?;
        config.only("transformers_weights", &safetensors::USUAL_FILES.map(Into::into))
    }

    /// Whether a file is on this machine already.
    fn has_locally(&self, file: &str) -> bool {
        let file = self.prefix.clone() + file;
        let path = Path::new(&self.name).join(&file);
        match &self.hub {
            Some(hub) => hub.has_cached(&file),
            // A dangling link counts, to it or to its folder, so that reading it is an error.
            None => path.exists() || path.ancestors().any(|at| at.is_symlink() && !at.exists()),
        }
    }

    /// A file, fetched if need be, or `None` if the model does not have it.
    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let within = self.prefix.clone() + file;
        match &self.hub {
            Some(hub) => hub.fetch(&within),
            None => Ok(self.has_locally(file).then(|| Path::new(&self.name).join(within))),
        }
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| {
            let folder = if self.name.is_empty() { "this folder" } else { &self.name };
            format!("{folder} has no {}{file}", self.prefix)
        })
    }

    pub(crate) fn config(&self, file: &str) -> Result<Config> {
        self.parse(file, &read_text(&self.require(file)?)?)
    }

    pub(crate) fn optional_config(&self, file: &str) -> Result<Option<Config>> {
        self.find(file)?.map(|path| self.parse(file, &read_text(&path)?)).transpose()
    }

    fn parse(&self, file: &str, text: &str) -> Result<Config> {
        Config::parse(&(self.prefix.clone() + file), text)
    }

    /// A file that many models lack. If the Hub may not be asked, it is taken to be absent, as
    /// transformers takes it.
    pub(crate) fn nearby_text(&self, file: &str) -> Result<Option<String>> {
        let path = self.find(file);
        if path.is_err() && hub::is_offline() && !self.has_locally(file) {
            note(format_args!(
                "{}{file} is not in the cache, so the model runs without it",
                self.prefix
            ));
            return Ok(None);
        }
        path?.map(|path| read_text(&path)).transpose()
    }

    pub(crate) fn nearby_config(&self, file: &str) -> Result<Option<Config>> {
        self.nearby_text(file)?.map(|text| self.parse(file, &text)).transpose()
    }

    /// The tokenizer, which does not pad, and what `tokenizer_config.json` says.
    pub(crate) fn tokenizer(&self) -> Result<(Tokenizer, Config)> {
        let path = self.require("tokenizer.json")?;
        let mut tokenizer = Tokenizer::from_str(&read_text(&path)?)
            .map_err(|error| anyhow!("{} is not a tokenizer: {error}", path.display()))?;
        let config = self.nearby_config("tokenizer_config.json")?.unwrap_or_default();
        tokenizer.with_padding(None);
        tokenizer.set_encode_special_tokens(config.get("split_special_tokens")? == Some(true));
        Ok((tokenizer, config))
    }
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_text(path: &Path) -> Result<String> {
    let text = File::open(path).map_err(Into::into).and_then(text::read);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself: run `git lfs pull`",
        path.display()
    );
    Ok(())
}
