//! Attention over part of a sequence's keys, in a form that merges exactly.

mod subtree;
mod terms;
mod wire;

use std::fmt;
use std::ops::Range;

use subtree::{ResultShape, Subtree};
use terms::Terms;
use tilewise_dtypes::internal::{element_count, reserve, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_strided::{MatRef, Placement, Raw, copy};
use tilewise_tile::rotation::unrotate;
use wire::Maker;

use crate::call::{batch_shape, context_shape, plan_and_run};
use crate::schedule::KEY_BLOCK;
use crate::visibility::ShardKeys;
use crate::{Context, OnlineSoftmax, Output, Scoring, Visibility};

/// Unfinished attention over one shard of the keys. However the keys are cut into shards, their
/// states merge to the bits of one call over them all.
///
/// It holds `value_dim + 2` floats for each query and head, once for each aligned power of two of
/// [`KEY_MULTIPLE`](Self::KEY_MULTIPLE) keys that makes up the shard, and that a query sees.
///
/// ```
/// use tilewise_flash_core::*;
///
/// let data: Vec<f32> = (0..1000 * 8).map(|i| (i as f32).sin()).collect();
/// let keys = View::new(&data, &[1000, 1, 8])?;
/// let query = keys.narrowed(0, 999..1000)?;
/// let visibility = Visibility::causal().query_start(999);
/// let state = |range: std::ops::Range<usize>| {
///     let shard = keys.narrowed(0, range.clone())?;
///     let context = Context::tensors(shard, shard);
///     ShardState::new(query, context, range.start, visibility, &Scoring::new())
/// };
///
/// let sent = state(256..1000)?.to_bytes()?;
/// let mut merged = state(0..256)?;
/// merged.append(ShardState::from_bytes(&sent)?)?;
/// let (mut sharded, mut whole) = ([0.0_f32; 8], [0.0_f32; 8]);
/// merged.finish(None, ViewMut::new(&mut sharded, &[1, 1, 8])?)?;
///
/// let out = ViewMut::new(&mut whole, &[1, 1, 8])?;
/// attention(query, Context::tensors(keys, keys), out, visibility, &Scoring::new())?;
/// assert_eq!(sharded, whole);
/// # Ok::<(), Error>(())
/// ```
pub struct ShardState {
    maker: Maker,
    terms: Terms,
    rows: ResultShape,
    keys: Range<usize>,
    /// In order. Those that no query sees are left out.
    subtrees: Vec<Subtree>,
}

impl ShardState {
    /// A shard starts at a multiple of this many keys.
    pub const KEY_MULTIPLE: usize = KEY_BLOCK;

    /// Attends to a `context` that holds a sequence's keys from `first_key` on.
    ///
    /// The arguments are as for [`attention`](crate::attention). `visibility` counts positions in
    /// the whole sequence, but a mask or a bias has only the shard's own keys.
    ///
    /// # Errors
    ///
    /// As `attention`, and if a shard with keys does not start at a multiple of 256. Unless there is
    /// a [`query_start`](Visibility::query_start) wherever a query's position counts. If there is a
    /// tree, or there are sinks: those go to [`finish`](Self::finish).
    pub fn new<T: AnyFloat>(
        queries: View<'_, T>,
        context: Context<'_>,
        first_key: usize,
        visibility: Visibility<'_>,
        scoring: &Scoring<'_>,
    ) -> Result<Self> {
        Self::attend(&Raw::new(queries), &context, first_key, visibility, scoring)
    }

    fn attend(
        queries: &Raw<'_>,
        context: &Context<'_>,
        first_key: usize,
        visibility: Visibility<'_>,
        scoring: &Scoring<'_>,
    ) -> Result<Self> {
        ensure!(scoring.sinks.is_none(), Parameter, "a shard takes no sinks: give them to finish");
        let [sequences, tokens, ..] = batch_shape("queries", queries.shape())?;
        let [_, value_dim, len] = context_shape(&context.0, sequences)?;
        let mut state = Self {
            maker: Maker::current(scoring.activations, context.0.is_rotated()),
            terms: Terms::default(),
            rows: ResultShape::new(&queries.shape()[..queries.shape().len() - 1], value_dim)?,
            keys: shard_keys(first_key, len)?,
            subtrees: Vec::new(),
        };
        let confined = |keys: Range<usize>| {
            let part = ShardKeys { first_key, start: keys.start, end: keys.end };
            visibility.confined_to(part, scoring.slopes.is_some())
        };
        let attend = |key_block: usize, visibility: Visibility<'_>| -> Result<Subtree> {
            let mut subtree = Subtree::new(key_block, &state.rows)?;
            plan_and_run(queries, context, subtree.output(&state.rows)?, visibility, scoring)?;
            Ok(subtree)
        };

        confined(0..len)?.check(tokens, len)?;
        for key_blocks in subtree::cover(steps_of(&state.keys)).filter(|_| state.rows.count() > 0) {
            let local = |key_block: usize| key_block * KEY_BLOCK - first_key;
            let visibility = confined(local(key_blocks.start)..local(key_blocks.end))?;
            if visibility.shows_any(tokens, len) {
                let count = state.subtrees.len() + 1;
                reserve(&mut state.subtrees, count)?;
                state.subtrees.push(attend(key_blocks.start, visibility)?);
            }
        }
        if state.subtrees.is_empty() {
            // Even a shard with no keys checks its arguments, so that all shards fail alike.
            attend(0, confined(0..0)?)?;
        }
        state.terms = Terms::new(queries, visibility, scoring);
        Ok(state)
    }

    /// The positions of the keys that the state covers.
    pub fn keys(&self) -> Range<usize> {
        self.keys.clone()
    }

    /// Takes in the state of the same queries over the keys that come next.
    ///
    /// # Errors
    ///
    /// Unless `later` starts where this state ends, and has its shape and its arithmetic. Unless the
    /// two were made with the same queries, visibility and scoring, apart from their masks and biases.
    pub fn append(&mut self, mut later: Self) -> Result<()> {
        self.maker.check_same(&later.maker)?;
        same_shape("the later state", later.rows.value_shape(), self.rows.value_shape())?;
        self.terms.check_same(&later.terms)?;
        ensure!(
            later.keys.start == self.keys.end,
            Index,
            "the later state has keys {:?}, which do not follow {:?}",
            later.keys,
            self.keys
        );
        let count = self.subtrees.len() + later.subtrees.len();
        reserve(&mut self.subtrees, count)?;
        self.subtrees.append(&mut later.subtrees);
        self.keys.end = later.keys.end;
        subtree::fold(&mut self.subtrees, steps_of(&self.keys), &self.rows);
        Ok(())
    }

    /// Writes the result over the state's keys, with one of the `sinks` for each query head.
    ///
    /// # Errors
    ///
    /// If `out` or `sinks` does not have the shape that attention would need.
    pub fn finish<'o>(self, sinks: Option<&[f32]>, out: impl Into<Output<'o>>) -> Result<()> {
        self.finish_into(sinks, out.into())
    }

    fn finish_into(mut self, sinks: Option<&[f32]>, mut out: Output<'_>) -> Result<()> {
        let rows = &self.rows;
        let heads = rows.shape()[rows.shape().len() - 1];
        same_shape("out", out.values.shape(), rows.value_shape())?;
        out.check_log_sum_exp(rows.shape())?;
        same_len("sinks", sinks.map_or(heads, <[f32]>::len), heads)?;
        if out.is_empty() {
            return Ok(());
        }

        subtree::fold(&mut self.subtrees, 0..usize::MAX, rows);
        let mut root = self.subtrees.pop().map_or_else(|| Subtree::empty(rows), Ok)?;
        let [maxima, sums, values] = root.parts_mut(rows);
        let layout = *out.values.layout();
        for row in 0..rows.count() {
            let mut softmax = OnlineSoftmax { max: maxima[row], sum: sums[row] };
            let factor = softmax.close(sinks.map(|sinks| sinks[row % heads]));
            out.write_log_sum_exp(row, &softmax);
            let values = &mut values[row * rows.value_dim()..][..rows.value_dim()];
            if self.maker.is_rotated() {
                unrotate(values);
            }
            // As in the kernel, adding zero makes -0 positive.
            values.iter_mut().for_each(|value| *value = *value * factor + 0.0);
            copy(MatRef::row(values), out.values.own_matrix(Placement::row_of(&layout, row)));
        }
        Ok(())
    }
}

impl fmt::Debug for ShardState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardState")
            .field("shape", &self.rows.value_shape())
            .field("keys", &self.keys)
            .finish_non_exhaustive()
    }
}

fn shard_keys(first_key: usize, len: usize) -> Result<Range<usize>> {
    ensure!(
        len == 0 || first_key.is_multiple_of(KEY_BLOCK),
        Index,
        "a shard starts at key {first_key}, which is not a multiple of {KEY_BLOCK}"
    );
    element_count("the sequence's keys", &[first_key.saturating_add(len), 2])?;
    Ok(first_key..first_key + len)
}

fn steps_of(keys: &Range<usize>) -> Range<usize> {
    keys.start.div_ceil(KEY_BLOCK)..keys.end.div_ceil(KEY_BLOCK)
}
