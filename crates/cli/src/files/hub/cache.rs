//! One model's folder in the cache, laid out as Python's `huggingface_hub` does.
//!
//! ```text
//! refs/REVISION              a commit
//! refs/REVISION@FILE         our own: the commit of a GGUF file that was fetched later
//! blobs/DIGEST               a file
//! snapshots/COMMIT/FILE      a link to its blob
//! .no_exist/COMMIT/FILE      says that the commit has no such file
//! .verified/DIGEST           our own: the size and time of a blob when its hash was last right
//! ```
//!
//! Everything appears by a rename, so runs that fetch at once need no lock.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use tempfile::{Builder, NamedTempFile};

use super::digest::Digest;
use super::environment::cache_folder;
use crate::interrupt;

pub(super) struct Cache(PathBuf);

pub(super) enum Cached {
    Sound(PathBuf),
    Damaged(PathBuf),
    Absent,
    Unknown,
}

impl Cache {
    pub(super) fn new(id: &str) -> Result<Self> {
        Ok(Self(cache_folder()?.join(format!("models--{}", id.replace('/', "--")))))
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    pub(super) fn note_commit(&self, revision: &str, commit: &str) -> Result<()> {
        write(&self.0.join("refs").join(revision), commit)
    }

    pub(super) fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(file)
    }

    pub(super) fn look_up(&self, commit: &str, file: &str) -> Result<Cached> {
        let path = self.snapshot(commit, file);
        if !path.exists() {
            let is_absent = self.absence(commit, file).exists();
            return Ok(if is_absent { Cached::Absent } else { Cached::Unknown });
        }
        // Where links cannot be made, a file does not tell its hash.
        let blob = fs::read_link(&path).ok();
        let digest = blob.and_then(|blob| Digest::parse(blob.file_name()?.to_str()?));
        let is_sound = digest.map_or(Ok(true), |digest| self.is_sound(&path, &digest))?;
        Ok(if is_sound { Cached::Sound(path) } else { Cached::Damaged(path) })
    }

    /// A cache that cannot be written only costs the next run a request.
    pub(super) fn note_absent(&self, commit: &str, file: &str) {
        let _ = write(&self.absence(commit, file), "");
    }

    pub(super) fn has_sound_blob(&self, digest: &Digest) -> Result<bool> {
        Ok(self.blob(digest).exists() && self.is_sound(&self.blob(digest), digest)?)
    }

    /// A file that is deleted unless it is kept.
    pub(super) fn new_blob(&self) -> Result<NamedTempFile> {
        temporary_in(&self.0.join("blobs"))
    }

    /// `blob` has been found to have this digest.
    pub(super) fn keep_blob(&self, blob: NamedTempFile, digest: &Digest) -> Result<()> {
        blob.as_file().sync_all()?;
        self.note_verified(&blob.persist(self.blob(digest))?, digest)
    }

    pub(super) fn link(&self, commit: &str, file: &str, digest: &Digest) -> Result<PathBuf> {
        let path = self.snapshot(commit, file);
        let folder = path.parent().context("a file lies in a folder")?;
        fs::create_dir_all(folder)?;
        #[cfg(unix)]
        let make = |link: &Path| {
            let up = "../".repeat(1 + file.split('/').count());
            std::os::unix::fs::symlink(format!("{up}blobs/{}", digest.hex()), link)
        };
        #[cfg(not(unix))]
        let make = |link: &Path| fs::hard_link(self.blob(digest), link);
        let link = Builder::new().make_in(folder, make);
        link.with_context(|| format!("cannot make a link in {}", folder.display()))?
            .persist(&path)?;
        Ok(path)
    }

    /// Hashes a file, unless it has not changed since it was last hashed.
    fn is_sound(&self, path: &Path, digest: &Digest) -> Result<bool> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        if fs::read_to_string(self.verified(digest)).ok() == Some(stamp(&file)?) {
            return Ok(true);
        }
        let is_sound = digest.matches(&file)?;
        if is_sound {
            self.note_verified(&file, digest)?;
        }
        Ok(is_sound)
    }

    /// A cache that cannot be written only costs the next run a hash.
    fn note_verified(&self, file: &File, digest: &Digest) -> Result<()> {
        let _ = write(&self.verified(digest), &stamp(file)?);
        Ok(())
    }

    fn blob(&self, digest: &Digest) -> PathBuf {
        self.0.join("blobs").join(digest.hex())
    }

    fn verified(&self, digest: &Digest) -> PathBuf {
        self.0.join(".verified").join(digest.hex())
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }
}

fn stamp(file: &File) -> Result<String> {
    let metadata = file.metadata()?;
    let time = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(format!("{} {}", metadata.len(), time.as_nanos()))
}

/// Unlike most temporary files, it can be read by whoever shares the cache.
fn temporary_in(folder: &Path) -> Result<NamedTempFile> {
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
    let made = fs::create_dir_all(folder).and_then(|()| Builder::new().make_in(folder, create));
    made.with_context(|| format!("cannot write in {}", folder.display()))
}

fn write(path: &Path, text: &str) -> Result<()> {
    interrupt::deferring(|| {
        let mut file = temporary_in(path.parent().context("a file lies in a folder")?)?;
        file.write_all(text.as_bytes())?;
        Ok(file.persist(path).map(drop)?)
    })
}
