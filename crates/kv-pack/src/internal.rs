//! How `tilewise-flash-core` reads the cache. **Internal**: it changes in any release.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_strided::MatRef;

pub use crate::page::{Half, PAGE_TOKENS};
use crate::sequence::Sequence;
use crate::{KvCache, SequenceId};

/// The KV heads, the head size of keys and that of values.
pub fn dims(cache: &KvCache) -> [usize; 3] {
    let config = &cache.layout.config;
    [config.kv_heads, config.head_dim, config.value_dim]
}

/// One layer of one sequence.
#[derive(Clone, Debug)]
pub struct Pages<'a> {
    cache: &'a KvCache,
    sequence: &'a Sequence,
    layer: usize,
    /// The positions that the layer holds.
    pub kept: Range<usize>,
}

impl<'a> Pages<'a> {
    /// Checks the handle and the layer.
    pub fn new(cache: &'a KvCache, sequence: SequenceId, layer: usize) -> Result<Self> {
        let sequence = cache.sequence(sequence)?;
        Ok(Self { cache, sequence, layer, kept: sequence.kept(layer)? })
    }

    /// One panel of a page as `[tokens, dims]`, with unused tokens and padding.
    #[inline(always)]
    pub fn panel(&self, head: usize, page: usize, half: Half, panel: usize) -> MatRef<'a> {
        self.cache.layout.panel(self.record(head, page), half, panel)
    }

    /// A page's scales, if the cache is quantised.
    #[inline]
    pub fn scales(&self, head: usize, page: usize, half: Half) -> Option<&'a [f32]> {
        self.cache.layout.scales(self.record(head, page), half)
    }

    #[inline]
    fn record(&self, head: usize, page: usize) -> &'a [u8] {
        &self.cache.pool.bytes(self.sequence.page(page))[self.cache.layout.record(self.layer, head)]
    }
}
