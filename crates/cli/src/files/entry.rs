//! Where a tensor lies in a file, and reading it.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use ring::digest::{self, Digest, SHA256};
use tilewise_primitives::WeightType;

use super::source::Source;

/// The digest in a stored prompt cache depends on it.
const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) source: Arc<Source>,
    pub(super) start: u64,
    /// The outermost axis comes first.
    pub(super) shape: Vec<usize>,
    /// Or the name of a type that is not implemented.
    pub(super) kind: Result<WeightType, String>,
}

impl Entry {
    /// 0 for a type that is not implemented.
    pub(super) fn size_bytes(&self) -> Result<usize> {
        Ok(self.kind.as_ref().map_or(Ok(0), |kind| kind.size_bytes(&self.shape))?)
    }

    /// Fills `out` with the tensor's bytes, on every thread.
    pub(super) fn read_bytes(&self, out: &mut [u8]) -> io::Result<()> {
        let pieces = out.par_chunks_mut(PIECE_BYTES).enumerate();
        pieces.try_for_each(|(index, piece)| self.reader_at(index * PIECE_BYTES).read_exact(piece))
    }

    /// The SHA-256 of each piece of the tensor's bytes, taken on every thread.
    pub(super) fn digests(&self) -> Result<Vec<Digest>> {
        let size = self.size_bytes()?;
        let starts = (0..size).into_par_iter().step_by(PIECE_BYTES);
        let digests = starts.map_init(Vec::new, |piece, start| {
            piece.resize(PIECE_BYTES.min(size - start), 0);
            self.reader_at(start).read_exact(piece)?;
            Ok(digest::digest(&SHA256, piece))
        });
        digests.collect()
    }

    pub(super) fn is_same_as(&self, other: &Self) -> Result<bool> {
        if self.kind != other.kind || self.shape != other.shape {
            return Ok(false);
        }
        let size = self.size_bytes()?;
        let mut pieces = [vec![0; PIECE_BYTES], vec![0; PIECE_BYTES]];
        for start in (0..size).step_by(PIECE_BYTES) {
            for (entry, piece) in [self, other].iter().zip(&mut pieces) {
                piece.truncate(size - start);
                entry.reader_at(start).read_exact(piece)?;
            }
            if pieces[0] != pieces[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn reader_at(&self, offset: usize) -> impl Read {
        self.source.reader_at(self.start + offset as u64)
    }
}
