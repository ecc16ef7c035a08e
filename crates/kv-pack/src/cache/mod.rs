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
use tilewise_strided::{Buffer, Handles, Placement};

use crate::layers::Layers;
use crate::page::PAGE_TOKENS;
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::{CacheConfig, LayerConfig, SequenceId, Storage, Window};

/// The keys and values of many sequences, in pages of 64 tokens.
///
/// A call that fails leaves the cache as it was. Every call that takes a [`SequenceId`] fails with
/// [`StaleHandle`](crate::ErrorKind::StaleHandle) if the handle was freed or belongs to another cache.
pub struct KvCache {
    pub(crate) layers: Layers,
    pub(crate) pool: Pool,
    pub(crate) sequences: Handles<Sequence>,
    /// For a token that is being moved.
    scratch: Buffer,
}

// Programs rely on these, and a private field could take one away unnoticed.
const _: () = {
    const fn is_shareable<T: Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    is_shareable::<KvCache>();
};

impl KvCache {
    /// An empty cache.
    ///
    /// # Errors
    ///
    /// If there are no layers, the size of a page overflows, or the storage does not suit the heads.
    pub fn new(config: CacheConfig) -> Result<Self> {
        Layers::alike(config).map(Self::of_layers)
    }

    /// An empty cache with a window, or none, for each layer, as Gemma and gpt-oss need. In every
    /// sequence, a layer with a window frees the pages behind it at the start of each step.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and unless there are as many `windows` as layers.
    pub fn with_layer_windows(config: CacheConfig, windows: &[Option<Window>]) -> Result<Self> {
        let layer = |window: &Option<Window>| {
            window.map_or(LayerConfig::new(), |window| LayerConfig::new().window(window))
        };
        Layers::new(config, "windows", windows.iter().map(layer)).map(Self::of_layers)
    }

    /// An empty cache whose layers differ in their heads and their windows, as Gemma 4's do, or hold
    /// nothing, as a hybrid model's do. A step leaves out the empty ones.
    ///
    /// ```
    /// use tilewise_kv_pack::{CacheConfig, KvCache, LayerConfig, Window};
    ///
    /// let local = LayerConfig::new().window(Window::new(1023));
    /// let layers = [LayerConfig::empty(), local, local, LayerConfig::new().heads(2, 512)];
    /// let cache = KvCache::with_layers(CacheConfig::new(4, 8, 256), &layers)?;
    /// assert_eq!([0, 3].map(|layer| cache.layer_shape(layer).ok()), [None, Some([2, 512, 512])]);
    /// # Ok::<(), tilewise_kv_pack::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), unless `layers` has an entry for each layer, and if all are empty.
    pub fn with_layers(config: CacheConfig, layers: &[LayerConfig]) -> Result<Self> {
        Layers::new(config, "layers", layers.iter().copied()).map(Self::of_layers)
    }

    fn of_layers(layers: Layers) -> Self {
        let pool = Pool::new(layers.page_bytes, layers.config.capacity_bytes);
        Self { layers, pool, sequences: Handles::default(), scratch: Buffer::default() }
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

    fn tokens_in(config: &CacheConfig, keys: &[usize], values: &[usize]) -> Result<usize> {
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
        Ok(self.sequences.get(sequence)?.kept(self.layers.slot(layer)?))
    }

    /// The tokens in a page. Memory is taken, shared and freed a page at a time.
    pub fn page_tokens(&self) -> usize {
        PAGE_TOKENS
    }

    /// The bytes in a page. It spans all the layers, unless they differ in their windows or shapes.
    pub fn page_bytes(&self) -> usize {
        self.layers.page_bytes
    }

    /// What the cache was made with, apart from how its layers differ.
    pub fn config(&self) -> CacheConfig {
        self.layers.config
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers.config.layers
    }

    /// The number of KV heads, in a layer with no [shape of its own](Self::layer_shape).
    pub fn kv_heads(&self) -> usize {
        self.layers.config.kv_heads
    }

    /// The elements in one head's key.
    pub fn head_dim(&self) -> usize {
        self.layers.config.head_dim
    }

    /// The elements in one head's value.
    pub fn value_dim(&self) -> usize {
        self.layers.config.value_dim
    }

    /// The element type.
    pub fn storage(&self) -> Storage {
        self.layers.config.storage
    }

    /// The limit on the memory in pages, or `usize::MAX`.
    pub fn capacity_bytes(&self) -> usize {
        self.layers.config.capacity_bytes
    }

    /// A layer's [own window](Self::with_layer_windows), if there is such a layer and it has one.
    pub fn layer_window(&self, layer: usize) -> Option<Window> {
        self.layers.tables[self.layers.find(layer)?.table].window
    }

    /// A layer's KV heads, and the sizes of its keys and of its values.
    ///
    /// # Errors
    ///
    /// If there is no such layer, or it holds nothing.
    pub fn layer_shape(&self, layer: usize) -> Result<[usize; 3]> {
        Ok(self.layers.layout(self.layers.slot(layer)?).config.head_shape())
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
            .field("config", &self.layers.config)
            .field("used_bytes", &self.used_bytes())
            .finish_non_exhaustive()
    }
}
