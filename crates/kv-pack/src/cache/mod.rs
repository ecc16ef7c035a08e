//! The paged cache.

mod append;
mod branch;
mod export;
mod range;
mod reservation;

use std::fmt;
use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Layout, same_shape};
use tilewise_strided::{Buffer, Placement};

use crate::handles::{SequenceId, Sequences};
use crate::layers::Layers;
use crate::page::{PAGE_TOKENS, PageLayout};
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::{CacheConfig, Storage, Window};

/// The keys and values of many sequences, in pages of 64 tokens.
///
/// A call that fails leaves the cache as it was. Every call that takes a [`SequenceId`] fails with
/// [`StaleHandle`](crate::ErrorKind::StaleHandle) if the handle was freed or belongs to another cache.
pub struct KvCache {
    pub(crate) layers: Layers,
    pub(crate) layout: PageLayout,
    pub(crate) pool: Pool,
    pub(crate) sequences: Sequences,
    /// For a token that is being moved.
    scratch: Buffer,
}

impl KvCache {
    /// An empty cache.
    ///
    /// # Errors
    ///
    /// If there are no layers, the size of a page overflows, or the storage does not suit the heads.
    pub fn new(config: CacheConfig) -> Result<Self> {
        Self::of_layers(config, Layers::new(config.layers, None)?)
    }

    /// An empty cache with a window, or none, for each layer, as Gemma and gpt-oss need. In every
    /// sequence, a layer with a window frees the pages behind it at the start of each step.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and unless there are as many `windows` as layers.
    pub fn with_layer_windows(config: CacheConfig, windows: &[Option<Window>]) -> Result<Self> {
        Self::of_layers(config, Layers::new(config.layers, Some(windows))?)
    }

    fn of_layers(config: CacheConfig, layers: Layers) -> Result<Self> {
        let layout = PageLayout::new(config, layers.per_page)?;
        let pool = Pool::new(layout.page_bytes, config.capacity_bytes);
        Ok(Self {
            layers,
            layout,
            pool,
            sequences: Sequences::default(),
            scratch: Buffer::default(),
        })
    }

    /// Starts a sequence that keeps all of its tokens, in the layers that have no window.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create(&mut self) -> Result<SequenceId> {
        self.start(None)
    }

    /// Starts a sequence that frees the pages behind `window` at the start of each step. A layer
    /// with a window of its own takes the narrower of the two, and the greater margin.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create_windowed(&mut self, window: Window) -> Result<SequenceId> {
        self.start(Some(window))
    }

    fn start(&mut self, window: Option<Window>) -> Result<SequenceId> {
        let start = |_: &mut Pool, owner| Sequence::new(&self.layers, window, owner);
        self.sequences.insert(|_| self.pool.with_new_owner(start))
    }

    /// Starts a sequence with the same tokens and window. The two share pages until one writes.
    ///
    /// # Errors
    ///
    /// In the middle of a step, when the layers have different lengths.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.sequences.insert(|sequences| {
            self.pool.with_new_owner(|pool, owner| sequences.get(sequence)?.fork(pool, owner))
        })
    }

    /// Ends a sequence. Its pages are kept for reuse.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        let mut sequence = self.sequences.remove(sequence)?;
        sequence.truncate(0, &mut self.pool);
        self.pool.close(sequence.owner);
        Ok(())
    }

    /// Rolls every layer back to `len` tokens.
    ///
    /// Every page past them is given up, [reserved](Self::reserve) ones too, even if `len` is the
    /// sequence's length. Reserve again before the next step.
    ///
    /// # Errors
    ///
    /// If the sequence is shorter, or if the window of a query at `len` would reach a dropped key.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(sequence)?;
        sequence.check_rollback(len)?;
        sequence.truncate(len, &mut self.pool);
        Ok(())
    }

    fn tokens_in(&self, keys: &[usize], values: &[usize]) -> Result<usize> {
        let config = &self.layout.config;
        let tokens = keys.first().copied().unwrap_or(0);
        same_shape("keys", keys, &[tokens, config.kv_heads, config.head_dim])?;
        same_shape("values", values, &[tokens, config.kv_heads, config.value_dim])?;
        Ok(tokens)
    }

    /// The positions that every layer holds. The end is the sequence's length, and the start is 0
    /// until a window drops a page.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn positions(&self, sequence: SequenceId) -> Result<Range<usize>> {
        self.sequences.get(sequence).map(Sequence::positions)
    }

    /// The positions that one layer holds. In the middle of a step, the layers differ.
    ///
    /// # Errors
    ///
    /// If the handle is stale, or there is no such layer.
    pub fn layer_positions(&self, sequence: SequenceId, layer: usize) -> Result<Range<usize>> {
        Ok(self.sequences.get(sequence)?.kept(layer, self.layers.slot(layer)?))
    }

    /// The tokens in a page. Memory is taken, shared and freed a page at a time.
    pub fn page_tokens(&self) -> usize {
        PAGE_TOKENS
    }

    /// The bytes in a page. It spans all the layers, unless they differ in their windows.
    pub fn page_bytes(&self) -> usize {
        self.layout.page_bytes
    }

    /// What the cache was made with, apart from its layers' windows.
    pub fn config(&self) -> CacheConfig {
        self.layout.config
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers.count
    }

    /// The number of KV heads.
    pub fn kv_heads(&self) -> usize {
        self.layout.config.kv_heads
    }

    /// The elements in one head's key.
    pub fn head_dim(&self) -> usize {
        self.layout.config.head_dim
    }

    /// The elements in one head's value.
    pub fn value_dim(&self) -> usize {
        self.layout.config.value_dim
    }

    /// The element type.
    pub fn storage(&self) -> Storage {
        self.layout.config.storage
    }

    /// The limit on the memory in pages, or `usize::MAX`.
    pub fn capacity_bytes(&self) -> usize {
        self.layout.config.capacity_bytes
    }

    /// A layer's [own window](Self::with_layer_windows), if there is such a layer and it has one.
    pub fn layer_window(&self, layer: usize) -> Option<Window> {
        self.layers.windows[self.layers.slot(layer).ok()?.table]
    }
}

/// Some tokens of one head, in a tensor of `[tokens, kv_heads, dim]`.
fn rows_of(layout: &Layout, tokens: Range<usize>, head: usize) -> Placement {
    let strides = layout.strides();
    Placement {
        offset: tokens.start * strides[0] + head * strides[1],
        shape: [tokens.len(), layout.shape()[2]],
        strides: [strides[0], strides[2]],
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("config", &self.layout.config)
            .field("used_bytes", &self.used_bytes())
            .finish_non_exhaustive()
    }
}
