//! Which keys each query sees.

use std::ops::Range;

use tilewise_dtypes::internal::same_len;
use tilewise_dtypes::{Result, ensure};

use crate::tree;

/// Gives each query of a sequence one range of keys. Keys outside it cost nothing.
///
/// Key `j` stands at position `j`. The queries are the last positions of their sequence, unless
/// [`query_start`](Self::query_start) says otherwise.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Visibility<'a> {
    rule: Rule<'a>,
    query_start: Option<i64>,
    /// Those of a tree's nodes.
    pub(crate) parents: &'a [Option<usize>],
}

#[derive(Clone, Copy, Debug)]
enum Rule<'a> {
    Window { left: Option<usize>, right: Option<usize> },
    Ranges(&'a [Range<usize>]),
}

impl<'a> Visibility<'a> {
    /// Every key.
    pub const fn all() -> Self {
        Self::window(None, None)
    }

    /// The keys up to and including the query's position.
    pub const fn causal() -> Self {
        Self::window(None, Some(0))
    }

    /// The keys from `left` before the query's position to `right` after it. `None` is no limit.
    ///
    /// A causal `sliding_window` of 4096 is `window(Some(4095), Some(0))`.
    pub const fn window(left: Option<usize>, right: Option<usize>) -> Self {
        Self { rule: Rule::Window { left, right }, query_start: None, parents: &[] }
    }

    /// Any range for each query, as for a prefix-LM or packed documents.
    pub const fn ranges(ranges: &'a [Range<usize>]) -> Self {
        Self { rule: Rule::Ranges(ranges), query_start: None, parents: &[] }
    }

    /// Puts the first query at `position`, which may be negative or past the last key.
    pub const fn query_start(self, position: i64) -> Self {
        Self { query_start: Some(position), ..self }
    }

    /// Makes the last keys the nodes of a tree of speculative tokens, given each one's parent among
    /// them. `None` is the key before the tree. It goes with [`causal`](Self::causal), or with a
    /// causal [`window`](Self::window).
    ///
    /// A query gets the bits that it would if its own branch had been appended alone. Its position
    /// is the tree's first plus its depth, and a window, ALiBi, a mask and a bias all go by positions.
    pub const fn tree(self, parents: &'a [Option<usize>]) -> Self {
        Self { parents, ..self }
    }

    pub(crate) fn check(&self, queries: usize, keys: usize) -> Result<()> {
        let is_causal = matches!(self.rule, Rule::Window { right: Some(0), .. });
        ensure!(
            self.parents.is_empty() || (is_causal && self.query_start.is_none()),
            Parameter,
            "a tree needs a causal visibility, with no query_start"
        );
        tree::check(self.parents, keys)?;
        if let Rule::Ranges(ranges) = self.rule {
            same_len("ranges", ranges.len(), queries)?;
            for (query, range) in ranges.iter().enumerate() {
                ensure!(
                    range.start <= range.end && range.end <= keys,
                    Index,
                    "ranges[{query}] is {range:?}, but there are {keys} keys"
                );
            }
        }
        Ok(())
    }

    /// Wide enough that no start, window or length overflows.
    pub(crate) fn first_position(&self, queries: usize, keys: usize) -> i128 {
        self.query_start.map_or(keys as i128 - queries as i128, i128::from)
    }

    pub(crate) fn keys_of(&self, query: usize, position: i128, keys: usize) -> Range<usize> {
        match self.rule {
            Rule::Ranges(ranges) => ranges[query].clone(),
            Rule::Window { left, right } => {
                let clamp = |key: i128| key.clamp(0, keys as i128) as usize;
                left.map_or(0, |left| clamp(position - left as i128))
                    ..right.map_or(keys, |right| clamp(position + right as i128 + 1))
            }
        }
    }
}
