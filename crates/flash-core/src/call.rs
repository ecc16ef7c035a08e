//! Attention in one call.

use std::cell::Cell;

use tilewise_dtypes::internal::{reserve, same_len};
use tilewise_dtypes::{Float, Result, View, ensure};
use tilewise_kv_pack::internal::{Pages, dims};
use tilewise_strided::Raw;

use crate::context::Origin;
use crate::{Context, Heads, Output, Plan, Scoring, Segment, Visibility};

/// Attention for one sequence, or for a batch with the same number of queries in each.
///
/// `queries` is `[tokens, heads, head_dim]` or `[sequences, tokens, heads, head_dim]`, with any
/// strides. Every key of the context counts, and cached sequences may differ in length. For a
/// ragged batch, or to check and allocate only once for all layers, use a [`Plan`].
///
/// # Errors
///
/// As [`Plan::new`] and [`Plan::run`].
pub fn attention<'o, T: Float>(
    queries: View<'_, T>,
    context: Context<'_>,
    out: impl Into<Output<'o>>,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<()> {
    plan_and_run(&Raw::new(queries), &context, out.into(), visibility, scoring)
}

fn plan_and_run(
    queries: &Raw<'_>,
    context: &Context<'_>,
    out: Output<'_>,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<()> {
    thread_local!(static PLAN: Cell<Plan> = Cell::default());

    let [sequences, tokens, query_heads, head_dim] = batch_shape("queries", queries.shape())?;
    let mut segments = Vec::new();
    reserve(&mut segments, sequences)?;
    let (kv_heads, value_dim) = match &context.0 {
        Origin::Tensors { keys, values } => {
            let [key_sequences, keys, kv_heads, _] = batch_shape("keys", keys.shape())?;
            ensure!(
                key_sequences == sequences,
                Shape,
                "keys has {key_sequences} sequences, but queries has {sequences}"
            );
            segments.resize(sequences, Segment::new(tokens, keys, visibility));
            (kv_heads, batch_shape("values", values.shape())?[3])
        }
        Origin::Cached { cache, layer, sequences: handles } => {
            same_len("sequences", handles.len(), sequences)?;
            for &handle in *handles {
                segments.push(Segment::new(
                    tokens,
                    Pages::new(cache, handle, *layer)?.kept.end,
                    visibility,
                ));
            }
            let [kv_heads, _, value_dim] = dims(cache);
            (kv_heads, value_dim)
        }
    };
    tilewise_tasks::with_spare(&PLAN, |plan| {
        plan.rebuild(Heads::new(query_heads, kv_heads, head_dim).value_dim(value_dim), &segments)?;
        plan.run_raw(queries, context, out, scoring)
    })
}

fn batch_shape(argument: &str, shape: &[usize]) -> Result<[usize; 4]> {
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
