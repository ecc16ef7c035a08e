//! One task: taking some columns of one head through a sequence's tokens.

use std::ops::Range;

use tilewise_dtypes::internal::Layout;
use tilewise_strided::{MatMut, Placement, Raw, RawMut};

use super::block::{BLOCK_TOKENS, Inputs, Origin, TokenBlock};
use super::strip::{self, Update};
use super::{LinearAttention, Tokens};
use crate::cache::{CachedLayer, Log, Progress};
use crate::state::{Sequence, Storage};
use crate::work::pieces;

pub(super) struct HeadTask<'a> {
    pub(super) rule: &'a LinearAttention,
    pub(super) inputs: &'a Tokens<'a>,
    pub(super) out: &'a RawMut<'a>,
    pub(super) head: usize,
    pub(super) columns: Range<usize>,
    pub(super) block: TokenBlock<'a>,
}

impl<'a> HeadTask<'a> {
    /// # Safety
    ///
    /// Nothing else touches the task's columns of the sequence's state, log and output meanwhile.
    pub(super) unsafe fn run(&mut self, storage: &Storage<'_>, sequence: &Sequence) {
        // SAFETY: these have the same safety condition as this method.
        unsafe {
            match storage {
                Storage::Caller(states) => {
                    let (initial, state) =
                        states.matrix(sequence.slot, self.head, self.columns.clone());
                    self.advance(
                        sequence.tokens.clone(),
                        initial.map_or(Origin::Same, Origin::Other),
                        state,
                        None,
                    );
                }
                Storage::Cached(_) if sequence.tokens.is_empty() => {}
                Storage::Cached(layer) => self.run_cached(layer, sequence),
            }
        }
    }

    /// Follows the plan that [`Progress::after`] has for the snapshot and the log.
    ///
    /// # Safety
    ///
    /// As [`run`](Self::run).
    unsafe fn run_cached(&mut self, layer: &CachedLayer<'_>, sequence: &Sequence) {
        let (before, tokens) = (sequence.progress, sequence.tokens.clone());
        let Progress { len, snapshot: moved, .. } = before.after(tokens.len(), layer.margin());
        let slot = layer.slot(sequence.slot);
        // SAFETY: the task has these columns to itself, by this method's safety condition.
        let (mut current, mut snapshot, mut log) =
            unsafe { layer.head(&slot, self.head, self.columns.clone()) };
        if before.is_stale && before.len > 0 {
            let origin = zeros_or(before.snapshot, Origin::Other(snapshot.as_ref()));
            self.replay(before.snapshot..before.len, origin, current.reborrow(), &log);
        }
        let origin = zeros_or(before.len, Origin::Same);
        // SAFETY: the task has its columns of the output to itself, by this method's safety condition.
        unsafe {
            if layer.margin() == 0 {
                self.advance(tokens, origin, current, None);
            } else if moved > before.len {
                let logged = tokens.end - (len - moved)..tokens.end;
                let origin = zeros_or(before.len, Origin::Other(current.as_ref()));
                self.advance(tokens.start..logged.start, origin, snapshot.reborrow(), None);
                self.advance(
                    logged,
                    Origin::Other(snapshot.as_ref()),
                    current,
                    Some((&mut log, moved)),
                );
            } else {
                if moved > before.snapshot {
                    self.replay(
                        before.snapshot..moved,
                        zeros_or(before.snapshot, Origin::Same),
                        snapshot,
                        &log,
                    );
                }
                self.advance(tokens, origin, current, Some((&mut log, before.len)));
            }
        }
    }

    /// Computes some of the call's `tokens`, and logs them from a position on if there is a `log`.
    ///
    /// # Safety
    ///
    /// Nothing else touches the task's columns of the output for those tokens meanwhile.
    unsafe fn advance(
        &mut self,
        tokens: Range<usize>,
        mut origin: Origin<'_>,
        mut state: MatMut<'_>,
        mut log: Option<(&mut Log<'_>, usize)>,
    ) {
        if tokens.is_empty() {
            return origin.copy_to(state);
        }
        let update = if self.inputs.is_delta_rule { Update::Delta } else { Update::Plain };
        for block in pieces(tokens.clone(), BLOCK_TOKENS) {
            let next = self.inputs_of(block.end..tokens.end.min(block.end + BLOCK_TOKENS));
            self.block.load(self.rule, &self.inputs_of(block.clone()), update);
            let placement = rows_of(self.out.layout(), block.clone(), self.head);
            // SAFETY: the task has these elements to itself, by this method's safety condition, and
            // `ViewMut` checked that the output does not overlap itself.
            let out =
                unsafe { self.out.matrix(placement.part(0..block.len(), self.columns.clone())) };
            let upcoming = [out.as_ref(), next.queries, next.values, next.keys];
            strip::run_all(&mut self.block, update, origin, state.reborrow(), &upcoming);
            origin = Origin::Same;
            self.block.store(out);
            if let Some((log, position)) = &mut log {
                self.block.write_log(log, *position + block.start - tokens.start);
            }
        }
    }

    /// Applies the logged updates of some `positions` again.
    fn replay(
        &mut self,
        positions: Range<usize>,
        mut origin: Origin<'_>,
        mut state: MatMut<'_>,
        log: &Log<'_>,
    ) {
        if positions.is_empty() {
            return origin.copy_to(state);
        }
        for block in pieces(positions, BLOCK_TOKENS) {
            self.block.read_log(log, block);
            strip::run_all(&mut self.block, Update::Replay, origin, state.reborrow(), &[]);
            origin = Origin::Same;
        }
    }

    fn inputs_of(&self, tokens: Range<usize>) -> Inputs<'a> {
        let Tokens { queries, keys, values, log_decay, factors, .. } = self.inputs;
        let (heads, key_heads) = (values.shape()[1], keys.shape()[1]);
        let key_head = if self.rule.has_tiled_heads {
            self.head % key_heads
        } else {
            self.head / (heads / key_heads)
        };
        let rows =
            |view: &Raw<'a>, head: usize| view.matrix(rows_of(&view.layout, tokens.clone(), head));
        Inputs {
            queries: rows(queries, key_head),
            keys: rows(keys, key_head),
            values: rows(values, self.head).part(0..tokens.len(), self.columns.clone()),
            log_decay: rows(log_decay, self.head),
            factors: factors.as_ref().map(|factors| rows(factors, self.head)),
        }
    }
}

/// At position 0 the state is zeros, whatever its memory holds.
fn zeros_or(position: usize, origin: Origin<'_>) -> Origin<'_> {
    if position == 0 { Origin::Zeros } else { origin }
}

/// One head of some tokens, in a tensor of `[tokens, heads, dim]` or `[tokens, heads]`.
fn rows_of(layout: &Layout, tokens: Range<usize>, head: usize) -> Placement {
    let strides = layout.strides();
    let (dim, stride) = layout.axes().nth(2).unwrap_or((1, 1));
    Placement {
        offset: tokens.start.wrapping_mul(strides[0]).wrapping_add(head.wrapping_mul(strides[1])),
        shape: [tokens.len(), dim],
        strides: [strides[0], stride],
    }
}
