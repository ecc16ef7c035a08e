//! One run's arguments, checked against the plan.

use std::ops::Range;

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{Result, ensure};
use tilewise_kv_pack::internal::{Pages, dims};
use tilewise_strided::Raw;

use crate::context::Origin;
use crate::schedule::{Schedule, SegmentPlan};
use crate::{Context, Heads, Output, Scoring};

/// Everything that the kernel reads and writes. Once this exists, nothing can fail.
pub(crate) struct Job<'a> {
    pub(crate) schedule: &'a Schedule,
    pub(crate) queries: &'a Raw<'a>,
    pub(crate) context: &'a Origin<'a>,
    pub(crate) out: Output<'a>,
    pub(crate) scoring: Scoring<'a>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(
        schedule: &'a Schedule,
        queries: &'a Raw<'a>,
        context: &'a Context<'a>,
        out: Output<'a>,
        scoring: &Scoring<'a>,
    ) -> Result<Self> {
        let Heads { query: heads, kv: kv_heads, dim, value_dim } = schedule.heads;
        let segments = &schedule.segments[..];
        let of_queries = Tokens::new(segments, |segment| &segment.queries);
        let of_keys = Tokens::new(segments, |segment| &segment.keys);

        of_queries.check("queries", queries.shape(), [heads, dim])?;
        of_queries.check("out", out.values.shape(), [heads, value_dim])?;
        out.check_log_sum_exp(&out.values.shape()[..out.values.shape().len() - 1])?;
        match &context.0 {
            Origin::Tensors { keys, values } => {
                of_keys.check("keys", keys.shape(), [kv_heads, dim])?;
                of_keys.check("values", values.shape(), [kv_heads, value_dim])?;
                let rows = keys.shape().len() - 1;
                let paired = keys.shape()[..rows] == values.shape()[..values.shape().len() - 1];
                ensure!(
                    paired,
                    Shape,
                    "keys has shape {:?}, but values has {:?}",
                    keys.shape(),
                    values.shape()
                );
            }
            Origin::Cached { cache, layer, sequences } => {
                same_shape(
                    "a cached token's [kv_heads, head_dim, value_dim]",
                    &dims(cache),
                    &[kv_heads, dim, value_dim],
                )?;
                same_len("sequences", sequences.len(), segments.len())?;
                for (index, (&handle, SegmentPlan { keys, seen, .. })) in
                    sequences.iter().zip(segments).enumerate()
                {
                    let Range { start, end } = Pages::new(cache, handle, *layer)?.kept;
                    ensure!(
                        keys.len() <= end,
                        Shape,
                        "segment {index} has {} keys, but layer {layer} of its sequence has {end}",
                        keys.len()
                    );
                    ensure!(
                        seen.is_empty() || seen.start >= start,
                        DroppedKeys,
                        "segment {index} sees key {}, but keys before {start} are dropped",
                        seen.start
                    );
                }
            }
        }
        let scoring =
            scoring.resolve([segments.len(), heads, of_queries.longest, of_keys.longest])?;
        Ok(Self { schedule, queries, context: &context.0, out, scoring })
    }
}

/// How many queries, or keys, a batch has.
struct Tokens {
    sequences: usize,
    longest: usize,
    total: usize,
}

impl Tokens {
    fn new(segments: &[SegmentPlan], of: fn(&SegmentPlan) -> &Range<usize>) -> Self {
        let lens = segments.iter().map(|segment| of(segment).len());
        Self {
            sequences: segments.len(),
            longest: lens.clone().max().unwrap_or(0),
            total: lens.sum(),
        }
    }

    fn check(&self, argument: &str, shape: &[usize], [heads, dim]: [usize; 2]) -> Result<()> {
        match *shape {
            [_, padded, _, _] => {
                same_shape(argument, shape, &[self.sequences, padded.max(self.longest), heads, dim])
            }
            _ => same_shape(argument, shape, &[self.total, heads, dim]),
        }
    }
}
