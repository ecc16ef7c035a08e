//! Where keys and values come from.

use tilewise_dtypes::{Float, View};
use tilewise_kv_pack::{KvCache, SequenceId};
use tilewise_strided::Raw;

/// The keys and values that queries attend to.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a>(pub(crate) Origin<'a>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would allocate in every call")]
pub(crate) enum Origin<'a> {
    Tensors { keys: Raw<'a>, values: Raw<'a> },
    Cached { cache: &'a KvCache, layer: usize, sequences: &'a [SequenceId] },
}

impl<'a> Context<'a> {
    /// The caller's own tensors, with any strides.
    ///
    /// Each is `[tokens, kv_heads, dim]` with the sequences end to end, or
    /// `[sequences, tokens, kv_heads, dim]` with each sequence padded to the same length.
    pub fn tensors<K: Float, V: Float>(keys: View<'a, K>, values: View<'a, V>) -> Self {
        Self(Origin::Tensors { keys: Raw::new(keys), values: Raw::new(values) })
    }

    /// One layer of a paged cache, with one handle for each sequence of the batch.
    pub fn cached(cache: &'a KvCache, layer: usize, sequences: &'a [SequenceId]) -> Self {
        Self(Origin::Cached { cache, layer, sequences })
    }
}
