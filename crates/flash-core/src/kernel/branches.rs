//! The key blocks in which a strip's rows read different keys.
//!
//! In a tree, each query takes such a key block alone, with its branch's keys moved to their
//! positions. So it accumulates in the same order as if that branch were the whole sequence. In a
//! strip of several sequences, those that still share the block's pages take it together.

use tilewise_tile::PANEL;

use super::key_block::{Buffers, KeyBlock};
use super::rows::{StripRows, with_list};
use super::source::{Branch, KvSource};
use super::state::State;
use crate::schedule::{BLOCK_PAGES, KEY_BLOCK};

/// A worker's memory, as a key block of one branch uses it.
pub(super) struct BranchScratch<'a> {
    pub(super) buffers: Buffers<'a>,
    pub(super) state: &'a mut [f32],
    pub(super) pages: &'a mut [f32],
}

/// Fills `state` with the strip's result over one key block.
#[inline(never)]
pub(super) fn run_key_block(
    rows: &StripRows<'_>,
    key_block: usize,
    state: &mut [f32],
    scratch: &mut BranchScratch<'_>,
) {
    let value_dim = rows.job.schedule.heads.value_dim;
    let state = State::empty(state, rows.len());
    let first = key_block * KEY_BLOCK;
    let mut first_row = 0;
    for own in rows.branches(key_block) {
        let place = first_row..first_row + own.len();
        first_row = place.end;
        let part = &mut scratch.state[..State::len(own.len(), value_dim)];
        if own.first_key_from(first) >= first + KEY_BLOCK {
            continue;
        }
        let branch = rows
            .segment
            .forking_block
            .map(|_| Branch { first, keys: rows.tree().branch(own.own_key(&own[0]), first) });
        let source =
            KvSource::new(&own, branch.as_ref().map(|branch| (branch, &mut *scratch.pages)));
        own.load_queries(&source, scratch.buffers.queries);
        with_list(own.len(), [0; BLOCK_PAGES], &mut |visible| {
            let mut alone = KeyBlock::new(&own, &source, visible, scratch.buffers.reborrow());
            if !alone.select(key_block) {
                return;
            }
            alone.run(part, false);
            let part = State::new(part, own.len());
            state.max[place.clone()].copy_from_slice(part.max);
            state.sum[place.clone()].copy_from_slice(part.sum);
            let panels = state.values.chunks_exact_mut(rows.len() * PANEL);
            for (panel, part) in panels.zip(part.values.chunks_exact(own.len() * PANEL)) {
                panel[place.start * PANEL..place.end * PANEL].copy_from_slice(part);
            }
        });
    }
}
