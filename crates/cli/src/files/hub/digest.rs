//! The hashes by which the Hub names files: SHA-256 for large ones, and git's SHA-1 for the rest.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::files::hex;

/// Lower-case hex, and so also a plain file name.
#[derive(Clone, PartialEq)]
pub(super) struct Digest(String);

impl Digest {
    /// From an `ETag`, or a blob's name.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let hex = text.trim_start_matches("W/").trim_matches('"');
        let is_hash =
            matches!(hex.len(), 40 | 64) && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| Self(hex.to_lowercase()))
    }

    pub(super) fn hex(&self) -> &str {
        &self.0
    }

    pub(super) fn matches(&self, mut file: &File) -> io::Result<bool> {
        let mut hash = Context::new(&SHA256);
        if self.0.len() == 40 {
            hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hash.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        file.rewind()?;
        let mut reader = BufReader::with_capacity(1 << 18, file);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            let len = bytes.len();
            hash.update(bytes);
            reader.consume(len);
        }
        Ok(hex(hash.finish()) == self.0)
    }
}
