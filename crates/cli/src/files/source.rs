//! A model's file, opened once, so that replacing it cannot mix two models.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

pub(super) struct Source {
    pub(super) path: PathBuf,
    file: File,
    stamp: Stamp,
}

/// Tells one version of a file from another.
#[derive(PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode: u64,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: std::os::unix::fs::MetadataExt::ino(&metadata),
        }
    }
}

impl Source {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.into(), file)));
        let (stamp, file) = opened.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path, file, stamp })
    }

    pub(super) fn len(&self) -> u64 {
        self.stamp.len
    }

    /// Any number of threads may have one.
    pub(super) fn reader_at(&self, offset: u64) -> impl Read {
        Cursor { file: &self.file, offset }
    }

    /// Fails if the file has been written to since it was opened.
    pub(super) fn check_unmodified(&self) -> Result<()> {
        self.check_is(self.file.metadata())
    }

    /// Also fails if its path now leads to another file, or to none.
    pub(super) fn check_unreplaced(&self) -> Result<()> {
        self.check_is(fs::metadata(&self.path))
    }

    fn check_is(&self, now: io::Result<Metadata>) -> Result<()> {
        ensure!(
            now.is_ok_and(|now| self.stamp == now.into()),
            "{} changed while the model was being loaded: try again",
            self.path.display()
        );
        Ok(())
    }
}

struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let len = std::os::unix::fs::FileExt::read_at(self.file, out, self.offset)?;
        #[cfg(windows)]
        let len = std::os::windows::fs::FileExt::seek_read(self.file, out, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}
