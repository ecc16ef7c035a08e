//! The options of a cache.

/// The shape, margin and capacity of a [`StateCache`](crate::StateCache).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct StateConfig {
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) decays_by_channel: bool,
    pub(crate) channels: usize,
    pub(crate) taps: usize,
    pub(crate) margin: usize,
    pub(crate) capacity_bytes: usize,
}

impl StateConfig {
    /// For layers of linear attention, with no convolution, no margin and no capacity limit. With 0
    /// `heads`, the layers have only a [convolution](Self::convolution).
    pub const fn new(layers: usize, heads: usize, key_dim: usize, value_dim: usize) -> Self {
        Self {
            layers,
            heads,
            key_dim,
            value_dim,
            decays_by_channel: false,
            channels: 0,
            taps: 1,
            margin: 0,
            capacity_bytes: usize::MAX,
        }
    }

    /// Allows a decay for each channel of the keys, which makes the log half as large again.
    pub const fn decay_by_channel(self) -> Self {
        Self { decays_by_channel: true, ..self }
    }

    /// Gives each layer the state of a causal convolution too.
    pub const fn convolution(self, channels: usize, taps: usize) -> Self {
        Self { channels, taps, ..self }
    }

    /// Keeps enough that the last `tokens` can be [rolled back](crate::StateCache::truncate). That
    /// takes a second copy of the state, and a log of twice that many tokens.
    pub const fn margin(self, tokens: usize) -> Self {
        Self { margin: tokens, ..self }
    }

    /// Limits the memory in states. Nothing is allocated until it is needed.
    pub const fn capacity_bytes(self, capacity_bytes: usize) -> Self {
        Self { capacity_bytes, ..self }
    }
}
