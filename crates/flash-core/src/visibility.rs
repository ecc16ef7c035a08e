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
    /// The parent of each node, if the last keys are a tree.
    pub(crate) parents: &'a [Option<usize>],
    part: Option<ShardKeys>,
}

/// The only keys that a call attends to, of a context that is itself one shard of a sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShardKeys {
    /// The position of the context's first key.
    pub(crate) first_key: usize,
    /// The range of keys to attend to, counted from `first_key`.
    pub(crate) start: usize,
    pub(crate) end: usize,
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
        Self { rule: Rule::Window { left, right }, query_start: None, parents: &[], part: None }
    }

    /// Any range for each query, as for a prefix-LM or packed documents.
    pub const fn ranges(ranges: &'a [Range<usize>]) -> Self {
        Self { rule: Rule::Ranges(ranges), query_start: None, parents: &[], part: None }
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

    /// Leaves only `part` of the keys. A shard cannot tell where its sequence ends, so a query's
    /// position must be given wherever it counts.
    pub(crate) fn confined_to(self, part: ShardKeys, has_alibi: bool) -> Result<Self> {
        ensure!(self.parents.is_empty(), Parameter, "a shard cannot take a tree");
        ensure!(
            self.query_start.is_some() || !self.depends_on_position(has_alibi),
            Parameter,
            "a shard needs a query_start for ALiBi, or for a causal or windowed visibility"
        );
        Ok(Self { part: Some(part), ..self })
    }

    fn depends_on_position(&self, has_alibi: bool) -> bool {
        has_alibi || matches!(self.rule, Rule::Window { left, right } if left.or(right).is_some())
    }

    /// The `query_start`, if it affects the result.
    pub(crate) fn relevant_query_start(&self, has_alibi: bool) -> Option<i64> {
        self.query_start.filter(|_| self.depends_on_position(has_alibi))
    }

    /// The numbers that define the rule: the window's two sides, or 0 and each range's two ends.
    pub(crate) fn bounds(&self) -> impl Iterator<Item = usize> {
        let (first, ranges) = match self.rule {
            Rule::Window { left, right } => {
                ([left, right].map(|side| side.or(Some(usize::MAX))), &[][..])
            }
            Rule::Ranges(ranges) => ([Some(0), None], ranges),
        };
        first.into_iter().flatten().chain(ranges.iter().flat_map(|range| [range.start, range.end]))
    }

    /// The key from which the tree of key blocks counts.
    pub(crate) fn origin(&self) -> usize {
        self.part.map_or(0, |part| part.start)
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
                    range.start <= range.end && (range.end <= keys || self.part.is_some()),
                    Index,
                    "ranges[{query}] is {range:?}, but there are {keys} keys"
                );
            }
        }
        Ok(())
    }

    /// Wide enough that no start, window or length overflows.
    pub(crate) fn first_position(&self, queries: usize, keys: usize) -> i128 {
        let first_key = self.part.map_or(0, |part| part.first_key as i128);
        self.query_start.map_or(keys as i128 - queries as i128, |start| start as i128 - first_key)
    }

    /// Whether any query's range holds a key. There is no tree.
    pub(crate) fn shows_any(&self, queries: usize, keys: usize) -> bool {
        let first = self.first_position(queries, keys);
        (0..queries).any(|query| !self.keys_of(query, first + query as i128, keys).is_empty())
    }

    pub(crate) fn keys_of(&self, query: usize, position: i128, keys: usize) -> Range<usize> {
        let ShardKeys { first_key, start, end } =
            self.part.unwrap_or(ShardKeys { first_key: 0, start: 0, end: keys });
        let clamp = |key: i128| key.max(start as i128).min(end.min(keys) as i128) as usize;
        match self.rule {
            Rule::Ranges(ranges) => {
                let local = |key: usize| clamp(key as i128 - first_key as i128);
                local(ranges[query].start)..local(ranges[query].end)
            }
            Rule::Window { left, right } => {
                clamp(left.map_or(0, |left| position - left as i128))
                    ..clamp(right.map_or(i128::MAX, |right| position + right as i128 + 1))
            }
        }
    }
}
