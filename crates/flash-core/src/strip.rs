//! Looking into a plan.

use std::fmt;
use std::ops::Range;

use crate::schedule::{BLOCKING, Schedule, StripPlan};

/// Rows of one sequence and one KV head that go through the keys together.
///
/// How a plan cuts its strips is tuning, and may change in any release.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    schedule: &'a Schedule,
    plan: &'a StripPlan,
}

/// One query token under one query head.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The token's index within its segment.
    pub query: usize,
    /// The query head.
    pub head: usize,
    /// The keys that the row sees, before any mask.
    pub keys: Range<usize>,
    pub(crate) segment: usize,
}

impl<'a> Strip<'a> {
    pub(crate) fn new(schedule: &'a Schedule, plan: &'a StripPlan) -> Self {
        Self { schedule, plan }
    }

    /// The index of the segment.
    pub fn segment(&self) -> usize {
        self.plan.segment
    }

    /// The KV head that all the rows read.
    pub fn kv_head(&self) -> usize {
        self.plan.kv_head
    }

    /// The rows, token by token.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row> + use<'a> {
        self.rows_of(self.plan.segment, self.plan.rows.clone())
    }

    /// Some rows of a segment, for the strip's KV head.
    pub(crate) fn rows_of(
        &self,
        segment: usize,
        rows: Range<usize>,
    ) -> impl ExactSizeIterator<Item = Row> + use<'a> {
        let group = self.schedule.rows_per_query();
        let ranges = &self.schedule.ranges[self.schedule.segments[segment].queries.clone()];
        let first_head = self.plan.kv_head * self.schedule.heads.group();
        let mut query = rows.start / group;
        let mut member = rows.start % group;
        rows.map(move |_| {
            let row =
                Row { query, head: first_head + member, keys: ranges[query].clone(), segment };
            (query, member) =
                if member + 1 == group { (query + 1, 0) } else { (query, member + 1) };
            row
        })
    }

    /// The heights of the register tiles that the rows are cut into.
    pub fn tile_heights(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        BLOCKING.row_tiles(self.plan.rows.len()).map(|tile| tile.len())
    }

    /// The ranges of keys that run as separate tasks. An unsplit strip has one.
    pub fn splits(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<'a> {
        self.schedule.tasks[self.plan.tasks.clone()].iter().map(|task| task.keys.clone())
    }
}

impl fmt::Debug for Strip<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles: Vec<_> = self.tile_heights().collect();
        let splits: Vec<_> = self.splits().collect();
        let StripPlan { segment, kv_head, rows, .. } = self.plan;
        write!(
            f,
            "segment {segment}, KV head {kv_head}, rows {rows:?}: tiles {tiles:?}, keys {splits:?}"
        )
    }
}
