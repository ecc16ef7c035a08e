//! How `tilewise-flash-core` reads the cache. **Internal**: it changes in any release.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_strided::MatRef;

use crate::layers::Home;
pub use crate::page::{Half, PAGE_TOKENS};
use crate::table::Table;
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
    table: &'a Table,
    home: Home,
    /// The positions that the layer holds.
    pub kept: Range<usize>,
}

impl<'a> Pages<'a> {
    /// Checks the handle and the layer.
    pub fn new(cache: &'a KvCache, sequence: SequenceId, layer: usize) -> Result<Self> {
        let sequence = cache.sequence(sequence)?;
        let home = cache.layers.home(layer)?;
        let table = &sequence.tables[home.table];
        Ok(Self { cache, table, home, kept: sequence.kept(layer, home) })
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
        &self.cache.pool.bytes(self.table.page(page))[self.cache.layout.record(self.home, head)]
    }
}
