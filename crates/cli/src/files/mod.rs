//! A model's files, in a folder or on the Hugging Face Hub.

mod config;
mod entry;
mod gguf;
mod hub;
mod safetensors;
mod source;
mod tensor;
mod tokenizer;
mod weights;

use std::cell::{OnceCell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use config::Config;
use gguf::FirstFile;
use ring::digest::{Digest, SHA256, digest};
use source::Source;
pub(crate) use tensor::{Tensor, zeroed};
use tilewise_gguf::first_shard;
pub(crate) use tokenizer::{SPECIAL_TOKENS_MAP, check_runs, named_tokens};
pub(crate) use weights::Tensors;

use crate::{note, text};

pub(crate) struct ModelFiles {
    name: String,
    /// `None` if the name is a folder.
    hub: Option<Rc<hub::Repository>>,
    /// Goes before each file's name: nothing, or a subfolder and a slash.
    prefix: String,
    /// For a model in GGUF, its file or first shard.
    gguf: Option<FirstFile>,
    weights: OnceCell<Tensors>,
    /// Every file so far, those of subfolders included.
    opened: Rc<RefCell<Vec<Arc<Source>>>>,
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
            return Ok(Self::on_hub(name, hub::Repository::new(name, revision)?));
        }
        let is_in_a_folder = path.parent().is_some_and(Path::is_dir);
        match Vec::from_iter(name.splitn(3, '/'))[..] {
            [owner, repository, file]
                if !is_in_a_folder
                    && hub::is_name(owner)
                    && hub::is_name(repository)
                    && hub::is_plain(file) =>
            {
                let id = format!("{owner}/{repository}");
                let repository = hub::Repository::new(&id, revision)?.for_file(&first_shard(file));
                Self::on_hub(&id, repository).with_gguf(file)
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
            opened: Rc::default(),
        }
    }

    fn on_hub(id: &str, repository: hub::Repository) -> Self {
        Self { hub: Some(repository.into()), ..Self::folder(id) }
    }

    /// The files in a folder of the model, from the same commit.
    pub(crate) fn subfolder(&self, path: &str) -> Result<Self> {
        let mut prefix = String::new();
        for part in path.split('/').filter(|part| !["", "."].contains(part)) {
            ensure!(hub::is_plain(part), "{path:?} is not a folder within {}", self.name);
            prefix.extend([part, "/"]);
        }
        Ok(Self {
            prefix,
            hub: self.hub.clone(),
            opened: self.opened.clone(),
            ..Self::folder(&self.name)
        })
    }

    fn with_gguf(self, file: &str) -> Result<Self> {
        let first = first_shard(file);
        let source = self.require(&first)?;
        Ok(Self { gguf: Some(FirstFile::new(first, source)?), ..self })
    }

    pub(crate) fn gguf_metadata(&self) -> Option<&Config> {
        self.gguf.as_ref().map(|file| &file.metadata)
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

    /// The model's tensors, whose files are fetched on the first call.
    pub(crate) fn weights(&self) -> Result<&Tensors> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights);
        }
        let weights = Tensors::open(self)?;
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

    /// Opens a file, fetched if need be, or gives `None` if the model does not have it.
    fn find(&self, file: &str) -> Result<Option<Arc<Source>>> {
        let within = self.prefix.clone() + file;
        let path = match &self.hub {
            Some(hub) => hub.fetch(&within)?,
            None => self.has_locally(file).then(|| Path::new(&self.name).join(within)),
        };
        let Some(source) = path.map(Source::open).transpose()?.map(Arc::new) else {
            return Ok(None);
        };
        // Otherwise the model may have been replaced between two of its files. A commit cannot be.
        if self.hub.is_none() {
            self.opened.borrow().iter().try_for_each(|earlier| earlier.check_unreplaced())?;
            self.opened.borrow_mut().push(source.clone());
        }
        Ok(Some(source))
    }

    /// Fails if a file has been overwritten since it was opened. One that was replaced is still whole.
    pub(crate) fn check_unmodified(&self) -> Result<()> {
        self.opened.borrow().iter().try_for_each(|source| source.check_unmodified())
    }

    /// Tries to bring a file into the Hub's cache, for a later run.
    pub(crate) fn prefetch(&self, file: &str) {
        self.hub.iter().for_each(|hub| drop(hub.fetch(&(self.prefix.clone() + file))));
    }

    fn require(&self, file: &str) -> Result<Arc<Source>> {
        self.find(file)?.with_context(|| {
            let folder = if self.name.is_empty() { "this folder" } else { &self.name };
            format!("{folder} has no {}{file}", self.prefix)
        })
    }

    pub(crate) fn config(&self, file: &str) -> Result<Config> {
        self.parse(file, &read_text(self.require(file)?.as_ref())?)
    }

    pub(crate) fn optional_config(&self, file: &str) -> Result<Option<Config>> {
        self.find(file)?.map(|source| self.parse(file, &read_text(&source)?)).transpose()
    }

    fn parse(&self, file: &str, text: &str) -> Result<Config> {
        Config::parse(&(self.prefix.clone() + file), text)
    }

    /// A file that many models lack. If the Hub may not be asked, it is taken to be absent, as
    /// transformers takes it.
    pub(crate) fn nearby_text(&self, file: &str) -> Result<Option<String>> {
        self.text_or_absent(file, hub::is_offline())
    }

    pub(crate) fn nearby_config(&self, file: &str) -> Result<Option<Config>> {
        self.nearby_text(file)?.map(|text| self.parse(file, &text)).transpose()
    }

    /// A file that seldom matters. A model that was cached without it runs while the Hub is out of reach.
    pub(crate) fn config_if_reachable(&self, file: &str) -> Result<Config> {
        let text = self.text_or_absent(file, true)?;
        text.map_or(Ok(Config::default()), |text| self.parse(file, &text))
    }

    fn text_or_absent(&self, file: &str, may_go_without: bool) -> Result<Option<String>> {
        let source = self.find(file);
        if source.is_err() && may_go_without && self.hub.is_some() && !self.has_locally(file) {
            note(format_args!(
                "{}{file} is not in the cache, so the model runs without it",
                self.prefix
            ));
            return Ok(None);
        }
        source?.map(|source| read_text(&source)).transpose()
    }
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_text(source: &Source) -> Result<String> {
    let text = text::read(source.reader_at(0));
    let text = text.with_context(|| format!("cannot read {}", source.path.display()))?;
    refuse_lfs_pointer(&source.path, text.as_bytes())?;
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
