//! One sequence's state in the layers of linear attention.

use std::io::{Read, Write};

use anyhow::Result;
use tilewise_recurrent::{State, StateCache, StateConfig, StateId};

use super::settings::DeltaSizes;

/// How far the state can be rolled back. Stored prompt caches depend on it.
pub(crate) const ROLLBACK_TOKENS: usize = 32;

pub(super) struct States {
    pub(super) sizes: DeltaSizes,
    cache: StateCache,
    sequence: StateId,
    /// A fork of an earlier state, for a rollback that goes further than the margin.
    checkpoint: Option<StateId>,
}

impl States {
    pub(super) fn new(sizes: DeltaSizes, layers: usize) -> Result<Self> {
        let config = StateConfig::new(layers, sizes.heads, sizes.key_dim, sizes.value_dim);
        let mut cache = StateCache::new(
            config.convolution(sizes.channels(), sizes.taps).margin(ROLLBACK_TOKENS),
        )?;
        Ok(Self { sizes, sequence: cache.create()?, cache, checkpoint: None })
    }

    pub(super) fn steps(&self, tokens: usize) -> [(StateId, usize); 1] {
        [(self.sequence, tokens)]
    }

    pub(super) fn layer<'a>(
        &'a mut self,
        layer: usize,
        steps: &'a [(StateId, usize)],
    ) -> State<'a> {
        State::cached(&mut self.cache, layer, steps)
    }

    pub(super) fn save(&self, writer: impl Write) -> Result<()> {
        Ok(self.cache.save(self.sequence, writer)?)
    }

    /// Replaces the sequence by a saved one, and returns its length.
    pub(super) fn restore(&mut self, reader: impl Read) -> Result<usize> {
        let restored = self.cache.restore(reader)?;
        self.cache.free(std::mem::replace(&mut self.sequence, restored))?;
        Ok(self.cache.len(restored)?)
    }

    pub(super) fn set_checkpoint(&mut self) -> Result<()> {
        let old = self.checkpoint.replace(self.cache.fork(self.sequence)?);
        Ok(old.map_or(Ok(()), |old| self.cache.free(old))?)
    }

    /// Keeps as many of the first `len` tokens as it can, and says how many.
    pub(super) fn roll_back(&mut self, mut len: usize) -> Result<usize> {
        if let Some(checkpoint) = self.checkpoint {
            let (is_too_far, held) =
                (len < self.cache.least_len(self.sequence)?, self.cache.len(checkpoint)?);
            if is_too_far || len < held {
                self.checkpoint = None;
                let unused = if is_too_far {
                    std::mem::replace(&mut self.sequence, checkpoint)
                } else {
                    checkpoint
                };
                self.cache.free(unused)?;
                len = len.min(held);
            }
        }
        let len = if len < self.cache.least_len(self.sequence)? { 0 } else { len };
        self.cache.truncate(self.sequence, len)?;
        Ok(len)
    }
}
