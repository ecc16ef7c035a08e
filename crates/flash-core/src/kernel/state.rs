//! A strip's result over some of its keys.

use tilewise_tile::{COLUMN_GROUP, PANEL};

/// The online softmax state of each row of a strip, with its weighted values in panels.
pub(super) struct State<'a> {
    pub(super) max: &'a mut [f32],
    pub(super) sum: &'a mut [f32],
    pub(super) values: &'a mut [f32],
}

impl<'a> State<'a> {
    pub(super) fn len(rows: usize, value_dim: usize) -> usize {
        2 * rows.next_multiple_of(COLUMN_GROUP) + rows * value_dim.next_multiple_of(PANEL)
    }

    #[inline]
    pub(super) fn new(memory: &'a mut [f32], rows: usize) -> Self {
        let (max, memory) = memory.split_at_mut(rows.next_multiple_of(COLUMN_GROUP));
        let (sum, values) = memory.split_at_mut(max.len());
        Self { max: &mut max[..rows], sum: &mut sum[..rows], values }
    }

    /// The result over no keys.
    pub(super) fn empty(memory: &'a mut [f32], rows: usize) -> Self {
        memory.fill(0.0);
        let state = Self::new(memory, rows);
        state.max.fill(f32::NEG_INFINITY);
        state
    }
}
