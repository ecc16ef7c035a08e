//! What a plan is made for.

use crate::visibility::Visibility;

/// The counts and sizes of a layer's heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Heads {
    pub(crate) query: usize,
    pub(crate) kv: usize,
    pub(crate) dim: usize,
    pub(crate) value_dim: usize,
}

impl Heads {
    /// Query head `h` reads KV head `h / (query_heads / kv_heads)`.
    pub const fn new(query_heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { query: query_heads, kv: kv_heads, dim: head_dim, value_dim: head_dim }
    }

    /// Gives values, and so the output, a head size of their own.
    pub const fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// The query heads that share a KV head.
    pub(crate) fn group(&self) -> usize {
        self.query.checked_div(self.kv).unwrap_or(0)
    }
}

/// One sequence's part in a batch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Segment<'a> {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) visibility: Visibility<'a>,
}

impl<'a> Segment<'a> {
    /// `queries` tokens that attend to the sequence's first `keys` keys, their own included.
    pub const fn new(queries: usize, keys: usize, visibility: Visibility<'a>) -> Self {
        Self { queries, keys, visibility }
    }
}
