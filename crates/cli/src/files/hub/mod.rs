//! Fetching into the Hugging Face cache, with all of a model's files from one commit.

mod cache;
mod client;
mod digest;
mod download;
mod environment;

use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use cache::{Cache, Cached};
use client::{Answer, Client};
pub(super) use environment::is_offline;

use crate::interrupt;

pub(super) struct Repository {
    id: String,
    revision: String,
    /// The name under which the cache records the commit.
    reference: String,
    /// What the revision stands for, once the cache or the Hub has said.
    commit: OnceCell<String>,
    /// Files that were found absent while the commit was unknown.
    absent: RefCell<Vec<String>>,
    cache: Cache,
}

/// Whether this can be an owner, or a repository.
pub(super) fn is_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether a path stays below the folder that it is joined to.
pub(super) fn is_plain(path: &str) -> bool {
    path.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part) && !part.contains(':'))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Repository {
    pub(super) fn new(id: &str, revision: Option<&str>) -> Result<Self> {
        if !id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)) {
            bail!("{id} is neither a folder nor a model id of the form owner/name");
        }
        let revision = revision.unwrap_or("main").to_owned();
        ensure!(is_plain(&revision), "{revision:?} is not a branch, a tag or a commit");
        let cache = Cache::new(id)?;
        let commit =
            if is_commit(&revision) { Some(revision.clone()) } else { cache.commit(&revision) };
        let commit =
            commit.filter(|commit| is_commit(commit)).map_or_else(OnceCell::new, OnceCell::from);
        let reference = revision.clone();
        Ok(Self {
            id: id.to_owned(),
            revision,
            reference,
            commit,
            absent: RefCell::default(),
            cache,
        })
    }

    /// For a file that is a whole model. If it is not cached at the recorded commit, it may be newer
    /// than that. It then has a commit of its own, so that the older files stay usable offline.
    pub(super) fn for_file(self, file: &str) -> Self {
        let reference = format!("{}@{file}", self.revision);
        let own = self.cache.commit(&reference).filter(|commit| is_commit(commit));
        let is_settled = self.commit.get().is_none() || self.has_cached(file);
        if is_commit(&self.revision) || (own.is_none() && is_settled) {
            return self;
        }
        Self { reference, commit: own.map_or_else(OnceCell::new, OnceCell::from), ..self }
    }

    /// Whether the cache holds a file, sound or not.
    pub(super) fn has_cached(&self, file: &str) -> bool {
        self.commit.get().is_some_and(|commit| self.cache.snapshot(commit, file).exists())
    }

    /// `None` if the model has no such file. The cache is asked first, so that a model that has run
    /// once runs offline.
    pub(super) fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        ensure!(is_plain(file), "{file:?} is not a file of {}", self.id);
        let cached = self.commit.get().map(|commit| self.cache.look_up(commit, file));
        let why = match cached.transpose()?.unwrap_or(Cached::Unknown) {
            Cached::Sound(path) => return Ok(Some(path)),
            Cached::Absent => return Ok(None),
            Cached::Damaged(path) => format!("whose copy at {} is damaged", path.display()),
            Cached::Unknown => "which is no folder and is not in the cache".to_owned(),
        };
        self.download(file).with_context(|| format!("cannot fetch {file} of {}, {why}", self.id))
    }

    fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        ensure!(!is_offline(), "HF_HUB_OFFLINE is set");
        let client = Client::new(&self.id, self.commit.get().unwrap_or(&self.revision), file)?;
        let Answer { commit, content } = client.get(0)?;
        // A model that is not there yet may be in a later commit.
        if let Some(commit) = commit.filter(|_| content.is_some() || self.commit.get().is_some()) {
            self.pin(commit)?;
        }
        self.absent.borrow_mut().extend(content.is_none().then(|| file.to_owned()));
        if let Some(commit) = self.commit.get() {
            self.absent.take().iter().for_each(|file| self.cache.note_absent(commit, file));
        }
        let Some(content) = content else { return Ok(None) };
        let commit = self.commit.get().context("the server does not say which commit it serves")?;
        let digest = content.digest.clone();
        if !self.cache.has_sound_blob(&digest)? {
            interrupt::deferring(|| {
                let mut blob = self.cache.new_blob()?;
                download::receive(&client, content, file, blob.as_file_mut())?;
                self.cache.keep_blob(blob, &digest)
            })?;
        }
        interrupt::deferring(|| self.cache.link(commit, file, &digest)).map(Some)
    }

    fn pin(&self, commit: String) -> Result<()> {
        ensure!(is_commit(&commit), "the server names {commit:?} as its commit");
        if let Some(pinned) = self.commit.get() {
            ensure!(
                pinned.eq_ignore_ascii_case(&commit),
                "the server has {commit} in place of {pinned}"
            );
            return Ok(());
        }
        self.cache.note_commit(&self.reference, self.commit.get_or_init(|| commit))
    }
}
