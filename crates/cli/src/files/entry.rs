//! Where a tensor lies in a file, and reading it.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::{Context, Result};
use rayon::prelude::*;
use ring::digest::{self, Digest, SHA256};
use tilewise_primitives::BlockFormat;

use super::source::Source;

/// The digest in a stored prompt cache depends on it.
const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    F32,
    F16,
    Bf16,
    Blocks(BlockFormat),
    /// The name of a type that is not implemented.
    Other(String),
}

impl Kind {
    /// safetensors and ggml spell the types that they share alike.
    pub(super) fn named(name: &str) -> Self {
        match name {
            "F32" => Self::F32,
            "F16" => Self::F16,
            "BF16" => Self::Bf16,
            _ => name.parse().map_or_else(|_| Self::Other(name.to_owned()), Self::Blocks),
        }
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) source: Arc<Source>,
    pub(super) start: u64,
    /// The outermost axis comes first.
    pub(super) shape: Vec<usize>,
    pub(super) kind: Kind,
}

impl Entry {
    /// 0 for a type that is not implemented.
    pub(super) fn size_bytes(&self) -> Result<usize> {
        let (&row_len, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let row_bytes = match self.kind {
            Kind::F32 => row_len.checked_mul(4),
            Kind::F16 | Kind::Bf16 => row_len.checked_mul(2),
            Kind::Blocks(format) => Some(format.size_bytes(row_len)?),
            Kind::Other(_) => Some(0),
        };
        let size =
            row_bytes.and_then(|row| outer.iter().try_fold(row, |size, &n| size.checked_mul(n)));
        size.with_context(|| format!("the size of the shape {:?} overflows", self.shape))
    }

    /// Fills `out` with the tensor's bytes, on every thread.
    pub(super) fn read_bytes(&self, out: &mut [u8]) -> io::Result<()> {
        let pieces = out.par_chunks_mut(PIECE_BYTES).enumerate();
        pieces.try_for_each(|(index, piece)| self.reader_at(index * PIECE_BYTES).read_exact(piece))
    }

    pub(super) fn read_values<T, const SIZE: usize>(
        &self,
        decode: impl Fn([u8; SIZE]) -> T,
    ) -> Result<Vec<T>> {
        const PIECE: usize = 1 << 15;
        let count = self.shape.iter().product();
        let mut file = self.reader_at(0);
        let mut values = Vec::new();
        let mut piece = vec![[0; SIZE]; PIECE.min(count)];
        values.try_reserve_exact(count)?;
        while values.len() < count {
            let piece = &mut piece[..PIECE.min(count - values.len())];
            file.read_exact(piece.as_flattened_mut())?;
            values.extend(piece.iter().map(|&bytes| decode(bytes)));
        }
        Ok(values)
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
