//! The options of a cache and of a sequence.

/// How a cache stores keys and values. An append is refused if a finite value is too large for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// Exactly.
    F32,
    /// With 11 significant bits. It holds what rounds to at most ±65504.
    #[default]
    F16,
    /// With 8 significant bits, and the range of `f32`.
    Bf16,
    /// As integers within ±127, with one `f32` scale for each token and head. Keys are Hadamard-rotated
    /// first, which attention and `export` undo, so that a few large channels do not drown the rest.
    /// It holds magnitudes below 10^36. A row with a NaN or an infinity becomes all NaN.
    Int8,
    /// As 4-bit integers, after a Hadamard rotation that attention and `export` undo. Keys have a
    /// scale for each 32 elements, and values one for each token and head. Heads have at most 1,024
    /// elements. It holds magnitudes below 10^24. A row that is not finite becomes all NaN.
    Int4,
}

/// The shape, storage and capacity of a [`KvCache`](crate::KvCache).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct CacheConfig {
    pub(crate) layers: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) is_latent: bool,
    pub(crate) storage: Storage,
    pub(crate) capacity_bytes: usize,
}

impl CacheConfig {
    /// An f16 cache with no capacity limit, whose values have the size of its keys.
    pub const fn new(layers: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            layers,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            is_latent: false,
            storage: Storage::F16,
            capacity_bytes: usize::MAX,
        }
    }

    /// Gives values a head size of their own.
    pub const fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// Makes each value the first `value_dim` elements of its key, and stores it no second time, as
    /// DeepSeek's latent attention allows. Any storage but [`Storage::Int4`] will do.
    ///
    /// To append, pass [`keys.narrowed(2, 0..value_dim)`](crate::View::narrowed) as the values.
    pub const fn latent(self, value_dim: usize) -> Self {
        Self { value_dim, is_latent: true, ..self }
    }

    /// Sets the element type.
    pub const fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// Limits the memory in pages. Nothing is allocated until it is needed.
    pub const fn capacity_bytes(self, capacity_bytes: usize) -> Self {
        Self { capacity_bytes, ..self }
    }

    pub(crate) fn head_shape(&self) -> [usize; 3] {
        [self.kv_heads, self.head_dim, self.value_dim]
    }
}

/// How one layer differs from its cache's config. See [`KvCache::with_layers`](crate::KvCache::with_layers).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct LayerConfig {
    heads: Option<[usize; 2]>,
    value_dim: Option<usize>,
    pub(crate) window: Option<Window>,
    pub(crate) is_empty: bool,
}

impl LayerConfig {
    /// A layer with the config's shape, and no window.
    pub const fn new() -> Self {
        Self { heads: None, value_dim: None, window: None, is_empty: false }
    }

    /// A layer that holds nothing, such as a hybrid model's layer of linear attention.
    pub const fn empty() -> Self {
        Self { is_empty: true, ..Self::new() }
    }

    /// Gives it a shape of its own. Its values have the size of its keys, unless the cache is latent.
    pub const fn heads(self, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads: Some([kv_heads, head_dim]), ..self }
    }

    /// Gives its values a head size of their own.
    pub const fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim: Some(value_dim), ..self }
    }

    /// Has it free the pages behind `window` at the start of each step.
    pub const fn window(self, window: Window) -> Self {
        Self { window: Some(window), ..self }
    }

    pub(crate) fn applied_to(self, config: CacheConfig) -> CacheConfig {
        let [kv_heads, head_dim] = self.heads.unwrap_or([config.kv_heads, config.head_dim]);
        let usual =
            if self.heads.is_some() && !config.is_latent { head_dim } else { config.value_dim };
        CacheConfig { kv_heads, head_dim, value_dim: self.value_dim.unwrap_or(usual), ..config }
    }
}

/// How many past tokens a sequence or a layer with a sliding window keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Window {
    pub(crate) left: usize,
    pub(crate) margin: usize,
}

impl Window {
    /// For queries that see their own key and the `left` before it.
    ///
    /// A model whose `sliding_window` is 4096 has a `left` of 4095.
    pub const fn new(left: usize) -> Self {
        Self { left, margin: 0 }
    }

    /// Keeps enough more that `tokens` can be rolled back, besides those of the latest step.
    pub const fn margin(self, tokens: usize) -> Self {
        Self { margin: tokens, ..self }
    }

    /// The window of a layer to which both windows apply.
    pub(crate) fn within(self, other: Self) -> Self {
        Self { left: self.left.min(other.left), margin: self.margin.max(other.margin) }
    }
}
