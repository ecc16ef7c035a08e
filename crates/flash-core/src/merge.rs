//! Combining results that were computed over different keys.

use tilewise_dtypes::internal::{parts, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, Placement, Raw, copy};
use tilewise_tile::{PANEL, panel_range};

use crate::{OnlineSoftmax, Output};

/// The result of attention over one shard of the keys.
#[derive(Clone, Copy, Debug)]
pub struct Partial<'a> {
    values: Raw<'a>,
    log_sum_exp: View<'a, f32>,
}

impl<'a> Partial<'a> {
    /// The two buffers of an [`Output`], as attention left them.
    pub fn new<T: AnyFloat>(values: View<'a, T>, log_sum_exp: View<'a, f32>) -> Self {
        Self { values: Raw::new(values), log_sum_exp }
    }

    fn state(&self, row: usize) -> OnlineSoftmax {
        let (data, layout) = parts(&self.log_sum_exp);
        OnlineSoftmax::of_score(data[layout.offset_of(layout.shape().len(), row)])
    }
}

/// Combines shards into the result for all of their keys, equal to rounding. For the same bits as one
/// call, use [`ShardState`](crate::ShardState).
///
/// Run the shards without sinks and give `sinks` here, so that each counts once. A row whose
/// log-sum-exp is -inf is empty, and its values are not read. There may be no shards at all.
///
/// # Errors
///
/// Unless all values have one shape `[.., heads, value_dim]`, and there is a sink for each head.
pub fn merge<'o>(
    shards: &[Partial<'_>],
    sinks: Option<&[f32]>,
    out: impl Into<Output<'o>>,
) -> Result<()> {
    merge_into(shards, sinks, out.into())
}

fn merge_into(shards: &[Partial<'_>], sinks: Option<&[f32]>, mut out: Output<'_>) -> Result<()> {
    let layout = *out.values.layout();
    ensure!(
        layout.shape().len() >= 2,
        Shape,
        "out has shape {:?}, but [.., heads, value_dim] is expected",
        layout.shape()
    );
    let last = layout.shape().len() - 1;
    let rows = &layout.shape()[..last];
    let dim = layout.shape()[last];
    let heads = layout.shape()[last - 1];
    out.check_log_sum_exp(rows)?;
    same_len("sinks", sinks.map_or(heads, <[f32]>::len), heads)?;
    for shard in shards {
        same_shape("a shard's values", shard.values.shape(), layout.shape())?;
        same_shape("a shard's log_sum_exp", shard.log_sum_exp.shape(), rows)?;
    }
    if dim == 0 && out.log_sum_exp.is_none() {
        return Ok(());
    }

    for row in 0..rows.iter().product() {
        let mut total =
            sinks.map_or(OnlineSoftmax::new(), |sinks| OnlineSoftmax::of_score(sinks[row % heads]));
        for shard in shards {
            total.merge(shard.state(row));
        }
        out.write_log_sum_exp(row, &total);
        let mut result = out.values.own_matrix(Placement::row_of(&layout, row));
        for dims in (0..dim.div_ceil(PANEL)).map(|panel| panel_range(panel, dim)) {
            // A NaN sink must show even where every shard is empty.
            let mut sum = [0.0 * total.sum; PANEL];
            let mut part = [0.0_f32; PANEL];
            for shard in shards.iter().filter(|shard| shard.state(row).sum != 0.0) {
                let weight = (shard.state(row).max - total.max).exp() * total.normaliser();
                let from = &shard.values.layout;
                let values = shard.values.matrix(Placement::row_of(from, row));
                copy(values.part(0..1, dims.clone()), MatMut::row(&mut part[..dims.len()]));
                dispatch!(|_s| {
                    for i in 0..PANEL {
                        sum[i] += weight * part[i];
                    }
                });
            }
            copy(MatRef::row(&sum[..dims.len()]), result.part(0..1, dims));
        }
    }
    Ok(())
}
