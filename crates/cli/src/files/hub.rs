//! Fetching into the Hugging Face cache.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

pub(super) struct Repository {
    id: String,
    inner: HFRepositorySync<RepoTypeModel>,
}

/// Whether this can be an owner, or a repository.
pub(super) fn is_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Repository {
    pub(super) fn new(id: &str) -> Result<Self> {
        let Some((owner, name)) =
            id.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))
        else {
            bail!("{id} is neither a folder nor a model id of the form owner/name");
        };
        let client = HFClientSync::new().context("cannot set up the Hugging Face client")?;
        Ok(Self { id: id.to_owned(), inner: client.model(owner, name) })
    }

    pub(super) fn cached(&self, file: &str) -> Option<PathBuf> {
        self.inner.download_file().filename(file).local_files_only(true).send().ok()
    }

    /// The cache is asked first, so that a model that has run once runs offline.
    pub(super) fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.inner.download_file().filename(file).local_files_only(true).send() {
            Ok(path) => return Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(_) => {}
        }
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()));
        ensure!(!offline, "{file} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.id);

        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        let result = self
            .inner
            .download_file()
            .filename(file)
            .progress(Progress::new(Bar(bar.clone())))
            .send();
        bar.finish_and_clear();
        match result {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => {
                let error = anyhow::Error::from(error);
                bail!(
                    "cannot fetch {file} of {}, which is no folder and is not in the cache: {}",
                    self.id,
                    error.root_cause()
                )
            }
        }
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
