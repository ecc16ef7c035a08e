//! The steps in which the branches of a tree differ.
//!
//! Each query takes such a step alone, with its branch's keys moved to their positions. So its sums
//! are cut, and ordered, just as if that branch were the whole sequence.

use tilewise_tile::PANEL;

use super::rows::{StripRows, with_list};
use super::source::{Branch, Source};
use super::state::State;
use super::step::{Buffers, Step};
use crate::schedule::{STEP_KEYS, STEP_PAGES};

/// A worker's memory, as a step of one query uses it.
pub(super) struct BranchScratch<'a> {
    pub(super) buffers: Buffers<'a>,
    pub(super) state: &'a mut [f32],
    pub(super) pages: &'a mut [f32],
}

/// Fills `state` with the strip's result over one step.
#[inline(never)]
pub(super) fn run_step(
    rows: &StripRows<'_>,
    step: usize,
    state: &mut [f32],
    scratch: &mut BranchScratch<'_>,
) {
    let value_dim = rows.job.schedule.heads.value_dim;
    let state = State::empty(state, rows.len());
    let first = step * STEP_KEYS;
    let mut first_row = 0;
    for own in rows.by_query() {
        let place = first_row..first_row + own.len();
        first_row = place.end;
        let part = &mut scratch.state[..State::len(own.len(), value_dim)];
        if own.first_key_from(first) >= first + STEP_KEYS {
            continue;
        }
        let branch = Branch { first, keys: rows.tree().branch(own.own_key(&own[0]), first) };
        let source = Source::new(&own, Some((&branch, &mut *scratch.pages)));
        own.load_queries(&source, scratch.buffers.queries);
        with_list(own.len(), [0; STEP_PAGES], &mut |visible| {
            let mut alone = Step::new(&own, &source, visible, scratch.buffers.reborrow());
            if !alone.select(step) {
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
