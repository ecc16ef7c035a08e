//! Merging the results of key blocks along a fixed tree.

use tilewise_simd::{Simd, dispatch};
use tilewise_tile::PANEL;

use super::rows::StripRows;
use super::state::State;
use crate::online::{merge_lanes, merge_values};
use crate::schedule::KEY_BLOCK;

/// A stack of finished subtrees, as in a binary counter over the key blocks' absolute indices.
///
/// An empty state merges without changing a bit, so it makes no difference to a row whether a key block
/// that it cannot see is skipped or is run for the sake of other rows.
pub(super) struct MergeTree<'a> {
    memory: &'a mut [f32],
    rows: usize,
    value_dim: usize,
    state_len: usize,
    /// The key block from which the tree counts.
    origin: usize,
    /// The first key block in each state on the stack.
    key_blocks: [usize; usize::BITS as usize],
    depth: usize,
}

impl<'a> MergeTree<'a> {
    pub(super) fn new(rows: &StripRows<'_>, memory: &'a mut [f32]) -> Self {
        let value_dim = rows.job.schedule.heads.value_dim;
        let origin = rows.segment.origin / KEY_BLOCK;
        let rows = rows.len();
        Self {
            memory,
            rows,
            value_dim,
            state_len: State::len(rows, value_dim),
            origin,
            key_blocks: [0; _],
            depth: 0,
        }
    }

    /// Pushes a state for key block `key_block`, which comes after all earlier ones, and returns it for
    /// the caller to fill.
    pub(super) fn push(&mut self, key_block: usize) -> &mut [f32] {
        let key_block = key_block - self.origin;
        // The highest bit in which two indices differ is the height at which their subtrees meet.
        while let [.., below, top] = self.key_blocks[..self.depth]
            && below ^ top < top ^ key_block
        {
            self.merge_top();
        }
        self.key_blocks[self.depth] = key_block;
        self.depth += 1;
        &mut self.memory[(self.depth - 1) * self.state_len..][..self.state_len]
    }

    pub(super) fn finish(mut self) -> &'a mut [f32] {
        while self.depth > 1 {
            self.merge_top();
        }
        let memory = &mut self.memory[..self.state_len];
        if self.depth == 0 {
            State::empty(memory, self.rows);
        }
        memory
    }

    fn merge_top(&mut self) {
        self.depth -= 1;
        let (below, top) =
            self.memory[(self.depth - 1) * self.state_len..].split_at_mut(self.state_len);
        let below = State::new(below, self.rows);
        let top = State::new(top, self.rows);
        dispatch!(|s| merge(s, below, &top, self.value_dim));
    }
}

#[inline(always)]
fn merge<S: Simd>(s: S, into: State<'_>, from: &State<'_>, width: usize) {
    let rows = into.max.len();
    for first in (0..rows).step_by(S::LANES) {
        let merged = merge_lanes(
            s,
            [s.load(&into.max[first..]), s.load(&from.max[first..])],
            [s.load(&into.sum[first..]), s.load(&from.sum[first..])],
        );
        s.store(&mut into.max[first..], merged.max);
        s.store(&mut into.sum[first..], merged.sum);
        let factors = [s.lanes(merged.factors[0]), s.lanes(merged.factors[1])];
        for column in (0..width).step_by(PANEL) {
            let columns = PANEL.min(width - column);
            for row in first..rows.min(first + S::LANES) {
                let keep = s.splat(factors[0][row - first]);
                let take = s.splat(factors[1][row - first]);
                let start = column * rows + row * PANEL;
                let ours = &mut into.values[start..][..PANEL];
                let theirs = &from.values[start..][..PANEL];
                for lane in (0..PANEL).step_by(S::LANES) {
                    if lane < columns {
                        let values = [s.load(&ours[lane..]), s.load(&theirs[lane..])];
                        let sum = merge_values(s, values, [keep, take]);
                        s.store(&mut ours[lane..], sum);
                    }
                }
            }
        }
    }
}
