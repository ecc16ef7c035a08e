//! Attention in one call.

use std::cell::Cell;

use tilewise_dtypes::internal::{reserve, same_len};
use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_kv_pack::internal::Pages;
use tilewise_strided::{Buffer, Raw};
use tilewise_tasks::WorkerScratch;

use crate::context::Origin;
use crate::job::Job;
use crate::kernel::{self, ScratchSizes};
use crate::schedule::Schedule;
use crate::shapes::{BatchSizes, Tokens};
use crate::{Context, Heads, Output, Scoring, Segment, Visibility, plain_rows};

/// Attention for one sequence, or for a batch with the same number of queries in each.
///
/// `queries` is `[tokens, heads, head_dim]` or `[sequences, tokens, heads, head_dim]`, with any
/// strides. Every key of the context counts, and cached or paged sequences may differ in length. For a
/// ragged batch, or to check and allocate only once for all layers, use a [`Plan`](crate::Plan).
///
/// # Errors
///
/// As [`Plan::new`](crate::Plan::new) and [`Plan::run`](crate::Plan::run).
pub fn attention<'o, T: AnyFloat>(
    queries: View<'_, T>,
    context: Context<'_>,
    out: impl Into<Output<'o>>,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<()> {
    plan_and_run(&Raw::new(queries), &context, out.into(), visibility, scoring)
}

pub(crate) fn plan_and_run(
    queries: &Raw<'_>,
    context: &Context<'_>,
    out: Output<'_>,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<()> {
    thread_local! {
        static SCHEDULE: Cell<Schedule> = Cell::default();
        static OWN_SCRATCH: Cell<Buffer> = Cell::default();
    }
    static SCRATCH: WorkerScratch<Buffer> = WorkerScratch::new(&OWN_SCRATCH);

    let [sequences, tokens, query_heads, head_dim] = batch_shape("queries", queries.shape())?;
    let [kv_heads, value_dim, most_keys] = context_shape(&context.0, sequences)?;
    let heads = Heads::new(query_heads, kv_heads, head_dim).value_dim(value_dim);
    let longest = Segment::new(tokens, most_keys, visibility);
    // With an empty output there is nothing to compute, and another axis may be broadcast to a
    // length that is too great to plan for. So the arguments are only checked.
    if out.is_empty() {
        Schedule::check(heads, &[longest][..sequences.min(1)])?;
        let [queries_of_all, keys] = [tokens, most_keys].map(|len| Tokens::alike(sequences, len));
        let sizes = BatchSizes { heads, sequences, queries: queries_of_all, keys };
        sizes.check_tensors(queries, &context.0, &out)?;
        return sizes.resolve(scoring).map(drop);
    }

    let mut segments = Vec::new();
    reserve(&mut segments, sequences)?;
    segments.resize(sequences, longest);
    for (index, segment) in segments.iter_mut().enumerate() {
        segment.keys = match context.0 {
            Origin::Tensors(_) => most_keys,
            Origin::Paged(ref paged) => paged.lens[index],
            Origin::Cached { cache, layer, sequences } => {
                Pages::new(cache, sequences[index], layer)?.kept.end
            }
        };
    }
    Schedule::check(heads, &segments)?;
    tilewise_tasks::with_spare(&SCHEDULE, |schedule| {
        let reads_plain_rows = plain_rows::suits_call(&context.0, scoring)
            && plain_rows::suits_batch(heads, &segments);
        schedule.rebuild(heads, &segments, reads_plain_rows)?;
        let checked = Job::check(schedule, queries, context, &out, scoring)?;
        let shares = Schedule::may_share(heads, &segments) && {
            schedule.list_members()?;
            schedule.join_prefixes(&context.0)?
        };
        SCRATCH.lend(schedule.workers, |scratch, workers| {
            schedule.confine_to(workers)?;
            let sizes = ScratchSizes::new(schedule, shares)?;
            let job = Job::new(schedule, queries, context, out, checked);
            kernel::run(job, &sizes, scratch.at_least(sizes.total_bytes)?);
            Ok(())
        })
    })
}

/// The KV heads, the head size of values, and the most keys in a sequence.
pub(crate) fn context_shape(context: &Origin<'_>, sequences: usize) -> Result<[usize; 3]> {
    match *context {
        Origin::Tensors([ref keys, ref values]) => {
            let [key_sequences, keys, kv_heads, _] = batch_shape("keys", keys.shape())?;
            ensure!(
                key_sequences == sequences,
                Shape,
                "keys has {key_sequences} sequences, but queries has {sequences}"
            );
            Ok([kv_heads, batch_shape("values", values.shape())?[3], keys])
        }
        Origin::Paged(ref paged) => {
            same_len("lens", paged.lens.len(), sequences)?;
            let [kv_heads, value_dim] = paged.head_shape()?;
            Ok([kv_heads, value_dim, paged.lens.iter().copied().max().unwrap_or(0)])
        }
        Origin::Cached { cache, layer, sequences: handles } => {
            same_len("sequences", handles.len(), sequences)?;
            let mut most_keys = 0;
            for &handle in handles {
                most_keys = most_keys.max(Pages::new(cache, handle, layer)?.kept.end);
            }
            let [kv_heads, _, value_dim] = cache.layer_shape(layer)?;
            Ok([kv_heads, value_dim, most_keys])
        }
    }
}

pub(crate) fn batch_shape(argument: &str, shape: &[usize]) -> Result<[usize; 4]> {
    ensure!(
        matches!(shape.len(), 3 | 4),
        Shape,
        "{argument} has {} axes, but 3 or 4 are expected",
        shape.len()
    );
    let mut batch = [1; 4];
    batch[4 - shape.len()..].copy_from_slice(shape);
    Ok(batch)
}
