//! Cutting a batch into strips and tasks.
//!
//! The query heads that share a KV head are rows of one strip, so decoding reads the cache once. A
//! strip takes its keys in *key blocks* of [`KEY_BLOCK`], at fixed multiples of position. Each has
//! a softmax of its own, and the results merge along a binary tree over those positions. Any
//! aligned run of 2^n key blocks is a subtree. So a strip can be split there, as in FlashDecoding,
//! and the result is bit-identical for any number of threads.

use std::ops::Range;

use tilewise_dtypes::internal::{element_count, reserve};
use tilewise_dtypes::{Result, ensure};
use tilewise_tile::floats::Floats;
use tilewise_tile::{Blocking, PANEL, Product};

use crate::batch::{Heads, Segment};
use crate::context::Origin;
use crate::plain_rows;
use crate::prefixes::{self, MAX_SHARED_ROWS, Member};
use crate::tree::{self, Node, Tree};

/// A plan is made before its product is chosen, so all products are tiled as floats are.
pub(crate) const BLOCKING: Blocking = Floats::BLOCKING;

/// The keys that share one maximum and one rescaling: FlashAttention's Bc. Changing this changes
/// the rounding of results.
pub(crate) const KEY_BLOCK: usize = 256;
pub(crate) const BLOCK_PAGES: usize = KEY_BLOCK / PANEL;

/// The most rows in a strip: FlashAttention's Br. Keys are loaded and widened once for each strip,
/// so taller is better while the strip stays in L2. At a head size of 128, 192 rows have 96 KiB of
/// queries, 192 KiB of scores and 96 KiB for each partial result.
pub(crate) const MAX_STRIP_ROWS: usize = 192;
const STRIP_ELEMENTS: usize = MAX_STRIP_ROWS * 256;
/// Below this height it is cheaper to split a strip's keys than its rows.
const MIN_STRIP_ROWS: usize = 48;
/// A batch whose sequences have at most this many queries counts as decoding.
pub(crate) const DECODE_QUERIES: usize = 64;
/// Loading a key takes about as long as multiplying this many rows by it.
const LOAD_ROWS: usize = 4;
/// No task should be more than this fraction of a worker's work, so that workers finish together.
const TASKS_PER_WORKER: usize = 8;
/// The multiply-adds that make another thread worth waking: about 8 µs.
const GRAIN: usize = 400_000;

#[derive(Clone, Debug)]
pub(crate) struct SegmentPlan {
    /// The segment's tokens among all the batch's queries, and among all its keys.
    pub(crate) queries: Range<usize>,
    pub(crate) keys: Range<usize>,
    pub(crate) first_position: i128,
    /// The key from which the tree of key blocks counts. No query sees an earlier one.
    pub(crate) origin: usize,
    /// The span of the keys that any query sees.
    pub(crate) seen: Range<usize>,
    /// Its tree among all the batch's nodes, and the first key block in which the branches differ.
    pub(crate) nodes: Range<usize>,
    pub(crate) forking_block: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct StripPlan {
    pub(crate) segment: usize,
    /// If several sequences share the strip, their place among the [`members`](Schedule::members).
    /// The strip has all their rows for its KV head, and `segment` is the first of them.
    pub(crate) members: Range<usize>,
    /// The first of its KV heads.
    pub(crate) kv_head: usize,
    /// With `n` [rows for each query](Schedule::rows_per_query), row `r` is head `r % n` of query `r / n`.
    pub(crate) rows: Range<usize>,
    pub(crate) keys: Range<usize>,
    pub(crate) tasks: Range<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct StripTask {
    pub(crate) strip: usize,
    pub(crate) keys: Range<usize>,
    /// Where the partial result goes, if the strip is split.
    pub(crate) slot: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    pub(crate) heads: Heads,
    /// Whether this is a schedule for the kernels for plain rows. Only then may a strip have several KV heads.
    pub(crate) reads_plain_rows: bool,
    heads_per_strip: usize,
    pub(crate) segments: Vec<SegmentPlan>,
    /// The keys that each query of the batch sees.
    pub(crate) ranges: Vec<Range<usize>>,
    pub(crate) nodes: Vec<Node>,
    /// The sequences that could share a strip. It is empty unless memory is reserved for that.
    pub(crate) members: Vec<Member>,
    pub(crate) strips: Vec<StripPlan>,
    pub(crate) tasks: Vec<StripTask>,
    pub(crate) slots: usize,
    pub(crate) workers: usize,
    pub(crate) threads: usize,
}

impl Default for Schedule {
    fn default() -> Self {
        let heads = Heads::new(0, 0, 0);
        Self {
            heads,
            reads_plain_rows: false,
            heads_per_strip: 1,
            segments: Vec::new(),
            ranges: Vec::new(),
            nodes: Vec::new(),
            members: Vec::new(),
            strips: Vec::new(),
            tasks: Vec::new(),
            slots: 0,
            workers: 1,
            threads: 1,
        }
    }
}

impl Schedule {
    pub(crate) fn check(heads: Heads, segments: &[Segment<'_>]) -> Result<()> {
        let Heads { query, kv, dim, value_dim } = heads;
        ensure!(
            query.is_multiple_of(kv),
            Shape,
            "there are {query} query heads, which {kv} KV heads do not divide"
        );
        let total = |count: fn(&Segment<'_>) -> usize| {
            segments.iter().map(count).fold(0, usize::saturating_add)
        };
        element_count("the batch of queries", &[total(|segment| segment.queries), query.max(1)])?;
        element_count("the batch of keys", &[total(|segment| segment.keys), 2])?;
        element_count("a head", &[dim.max(value_dim), 64 * MAX_STRIP_ROWS])?;
        segments
            .iter()
            .try_for_each(|segment| segment.visibility.check(segment.queries, segment.keys))
    }

    /// The arguments have passed `check`. If `reads_plain_rows`, the batch and every call must suit those kernels.
    pub(crate) fn rebuild(
        &mut self,
        heads: Heads,
        segments: &[Segment<'_>],
        reads_plain_rows: bool,
    ) -> Result<()> {
        self.heads = heads;
        self.threads = tilewise_tasks::threads();
        self.reads_plain_rows = reads_plain_rows;
        self.heads_per_strip = match reads_plain_rows {
            true => plain_rows::heads_per_strip(heads, segments.len(), self.threads),
            false => 1,
        };
        self.members.clear();
        self.lay_out_segments(segments)?;
        self.cut_strips()?;
        self.split_strips()
    }

    /// Whether a batch might have sequences that share a strip, now or when they have more keys.
    pub(crate) fn may_share(heads: Heads, segments: &[Segment<'_>]) -> bool {
        let is_short = |segment: &&Segment<'_>| {
            (1..=MAX_SHARED_ROWS / 2).contains(&(segment.queries * heads.group()))
        };
        segments.iter().all(|segment| segment.queries <= DECODE_QUERIES)
            && segments.iter().filter(is_short).count() > 1
    }

    /// Lists the sequences that could share a strip, so that [`join_prefixes`](Self::join_prefixes)
    /// need not allocate.
    pub(crate) fn list_members(&mut self) -> Result<()> {
        reserve(&mut self.members, self.segments.len())?;
        let segments = self.segments.iter().enumerate();
        let able = segments.filter(|(_, plan)| plan.can_share(self.heads.group()));
        self.members.extend(able.map(|(segment, _)| Member { segment, ..Member::default() }));
        Ok(())
    }

    /// Cuts the strips again if the members share pages in this context, and says whether they do.
    /// Joined strips are fewer, so this does not allocate.
    pub(crate) fn join_prefixes(&mut self, context: &Origin<'_>) -> Result<bool> {
        if !prefixes::find(context, &self.segments, &mut self.members) {
            return Ok(false);
        }
        (self.reads_plain_rows, self.heads_per_strip) = (false, 1);
        self.cut_strips()?;
        let group = self.heads.group();
        self.strips.retain(|strip| !self.segments[strip.segment].can_share(group));
        let rows_of = |member: &Member| self.segments[member.segment].queries.len() * group;
        for members in prefixes::strips(&self.members, rows_of) {
            let all = &self.members[members.clone()];
            let (segment, rows) = (all[0].segment, 0..all.iter().map(rows_of).sum());
            let keys = 0..all
                .iter()
                .map(|member| self.segments[member.segment].seen.end)
                .fold(0, usize::max);
            let members = if members.len() == 1 { 0..0 } else { members };
            let strip = StripPlan { segment, members, kv_head: 0, rows, keys, tasks: 0..0 };
            self.strips
                .extend((0..self.heads.kv).map(|kv_head| StripPlan { kv_head, ..strip.clone() }));
        }
        self.split_strips().map(|()| true)
    }

    /// The most rows that one query has in a strip.
    #[inline]
    pub(crate) fn rows_per_query(&self) -> usize {
        self.heads.group() * self.heads_per_strip
    }

    /// Plans again for fewer threads, if other calls are running and have left only this many.
    pub(crate) fn confine_to(&mut self, threads: usize) -> Result<()> {
        self.threads = threads;
        if threads < self.workers { self.split_strips() } else { Ok(()) }
    }

    /// An upper bound on the number of partial results, whatever the number of keys. Only a strip
    /// above the target cost is split, and there are fewer than `TASKS_PER_WORKER` of those for
    /// each worker. Its pieces each cost over half the target, apart from the two at its ends. So
    /// there are at most 2 + 2 pieces for each such task.
    pub(crate) fn slot_limit(&self) -> usize {
        if self.threads == 1 { 0 } else { 4 * TASKS_PER_WORKER * self.threads }
    }

    fn lay_out_segments(&mut self, segments: &[Segment<'_>]) -> Result<()> {
        self.segments.clear();
        self.ranges.clear();
        self.nodes.clear();
        reserve(&mut self.segments, segments.len())?;
        reserve(&mut self.ranges, segments.iter().map(|segment| segment.queries).sum())?;
        let mut first_key = 0;
        for &Segment { queries, keys, visibility } in segments {
            let nodes = self.nodes.len()..self.nodes.len() + visibility.parents.len();
            reserve(&mut self.nodes, nodes.end)?;
            tree::extend(&mut self.nodes, visibility.parents);
            let tree = Tree::new(&self.nodes[nodes.clone()], keys);
            let forking_block = tree.first_fork().map(|position| position / KEY_BLOCK);

            let first_query = self.ranges.len();
            let first_position = visibility.first_position(queries, keys);
            self.ranges.extend((0..queries).map(|query| {
                visibility.keys_of(query, tree.position(first_position + query as i128), keys)
            }));
            let mut seen = span(&self.ranges[first_query..]);
            if forking_block.is_some() && !seen.is_empty() {
                // The last query's own key lies beyond its position.
                seen.end = keys;
            }
            self.segments.push(SegmentPlan {
                queries: first_query..first_query + queries,
                keys: first_key..first_key + keys,
                first_position,
                origin: visibility.origin(),
                seen,
                nodes,
                forking_block,
            });
            first_key += keys;
        }
        Ok(())
    }

    fn cut_strips(&mut self) -> Result<()> {
        let heads = self.heads;
        let group = self.heads.group();
        let cached_rows = STRIP_ELEMENTS / (heads.dim + heads.value_dim).max(1);
        let shared_rows = self.ranges.len() * heads.query / (2 * self.threads);
        let tallest = cached_rows
            .min(shared_rows)
            .clamp(MIN_STRIP_ROWS, MAX_STRIP_ROWS)
            .next_multiple_of(BLOCKING.tile_rows);
        self.strips.clear();
        for (segment, plan) in
            self.segments.iter().enumerate().filter(|(_, plan)| plan.queries.len() * group > 0)
        {
            let rows = plan.queries.len() * group;
            let ranges = &self.ranges[plan.queries.clone()];
            let height = rows.div_ceil(rows.div_ceil(tallest)).next_multiple_of(BLOCKING.tile_rows);
            let total = self.strips.len() + heads.kv * rows.div_ceil(height);
            reserve(&mut self.strips, total)?;
            for kv_head in (0..heads.kv).step_by(self.heads_per_strip) {
                if self.heads_per_strip > 1 {
                    let rows = 0..self.heads_per_strip.min(heads.kv - kv_head) * group;
                    self.strips.push(StripPlan {
                        segment,
                        members: 0..0,
                        kv_head,
                        rows,
                        keys: span(ranges),
                        tasks: 0..0,
                    });
                    continue;
                }
                // The last rows come first. Under a causal mask the cheapest strips then come last,
                // so the workers finish together.
                for first in (0..rows).step_by(height).rev() {
                    let rows = first..rows.min(first + height);
                    let keys = span(&ranges[rows.start / group..rows.end.div_ceil(group)]);
                    self.strips.push(StripPlan {
                        segment,
                        members: 0..0,
                        kv_head,
                        rows,
                        keys,
                        tasks: 0..0,
                    });
                }
            }
        }
        Ok(())
    }

    fn split_strips(&mut self) -> Result<()> {
        let cost_per_key = |strip: &StripPlan| strip.rows.len() + LOAD_ROWS * self.heads_per_strip;
        let costs =
            self.strips.iter().map(|strip| cost_per_key(strip).saturating_mul(strip.keys.len()));
        let cost = costs.fold(0, usize::saturating_add);
        let work = cost.saturating_mul(self.heads.dim + self.heads.value_dim);
        self.workers = tilewise_tasks::workers(work, GRAIN).min(self.threads);
        let target = cost.div_ceil(self.workers * TASKS_PER_WORKER);

        self.tasks.clear();
        self.slots = 0;
        let most_tasks = self.strips.len() + self.slot_limit();
        reserve(&mut self.tasks, most_tasks)?;
        for (index, strip) in self.strips.iter_mut().enumerate() {
            let first_task = self.tasks.len();
            let keys = strip.keys.clone();
            let affordable = target / cost_per_key(strip);
            let split_keys = KEY_BLOCK << (affordable / KEY_BLOCK).max(1).ilog2();
            let origin = self.segments[strip.segment].origin;
            let splits = keys.start.saturating_sub(origin) / split_keys
                ..keys.end.saturating_sub(origin).div_ceil(split_keys);
            if self.workers == 1
                || keys.len() <= affordable
                || splits.len() <= 1
                || cost == usize::MAX
            {
                self.tasks.push(StripTask { strip: index, keys, slot: None });
            } else {
                for first in splits.map(|split| origin + split * split_keys) {
                    let keys = keys.start.max(first)..keys.end.min(first + split_keys);
                    self.tasks.push(StripTask { strip: index, keys, slot: Some(self.slots) });
                    self.slots += 1;
                }
            }
            strip.tasks = first_task..self.tasks.len();
        }
        Ok(())
    }
}

/// The least range that holds every key of `ranges`.
fn span(ranges: &[Range<usize>]) -> Range<usize> {
    let seen = ranges.iter().filter(|range| !range.is_empty()).cloned();
    seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}
