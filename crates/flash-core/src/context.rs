//! Where keys and values come from.

use tilewise_dtypes::{AnyFloat, View};
use tilewise_kv_pack::{KvCache, SequenceId, Storage};
use tilewise_strided::Raw;

use crate::paged::Paged;

/// The keys and values that queries attend to.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a>(pub(crate) Origin<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin<'a> {
    /// Keys and values.
    Tensors([Raw<'a>; 2]),
    Paged(Paged<'a>),
    Cached {
        cache: &'a KvCache,
        layer: usize,
        sequences: &'a [SequenceId],
    },
}

impl Origin<'_> {
    /// Whether whole keys and values are stored Hadamard-rotated, as 4-bit ones are.
    #[inline]
    pub(crate) fn is_rotated(&self) -> bool {
        matches!(self, Self::Cached { cache, .. } if cache.storage() == Storage::Int4)
    }
}

impl<'a> Context<'a> {
    /// The caller's own tensors, with any strides.
    ///
    /// Each is `[tokens, kv_heads, dim]` with the sequences end to end, or
    /// `[sequences, tokens, kv_heads, dim]` with each sequence padded to the same length.
    pub fn tensors<K: AnyFloat, V: AnyFloat>(keys: View<'a, K>, values: View<'a, V>) -> Self {
        Self(Origin::Tensors([Raw::new(keys), Raw::new(values)]))
    }

    /// The caller's own pages, laid out as in vLLM's GPU back ends: each is `[pages, page_tokens,
    /// kv_heads, dim]`, with any strides. The result is bit-identical to that of a [`KvCache`] with
    /// the same values.
    ///
    /// `block_table` is `[sequences, entries]`, and lists each sequence's pages in order. `lens` has
    /// each sequence's tokens. Entries before the first key that a query of the sequence sees, and
    /// after the last, may be anything.
    pub fn paged<K: AnyFloat, V: AnyFloat>(
        keys: View<'a, K>,
        values: View<'a, V>,
        block_table: View<'a, i32>,
        lens: &'a [usize],
    ) -> Self {
        let tensors = [Raw::new(keys), Raw::new(values)];
        Self(Origin::Paged(Paged { tensors, block_table: Raw::new(block_table), lens }))
    }

    /// One layer of our own cache, with one handle for each sequence of the batch.
    pub fn cached(cache: &'a KvCache, layer: usize, sequences: &'a [SequenceId]) -> Self {
        Self(Origin::Cached { cache, layer, sequences })
    }
}
