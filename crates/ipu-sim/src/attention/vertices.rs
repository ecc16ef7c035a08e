//! The vertices of one block of keys. In all three, workers take rows in turn.

use tilewise_dtypes::f16;
use tilewise_kv_pack::ipu::logical_to_channel;

use crate::weights::{PANEL, SIDE};
use crate::{Field, Result, Tensor, Vertex, Worker, Workers, cost};

/// Where an element lies in panels of `rows` rows.
fn element_index(rows: usize, row: usize, column: usize) -> usize {
    (column / SIDE * rows + row) * SIDE + column % SIDE
}

/// Two neighbouring columns of the AMP unit's output, which permutes each 16 but keeps pairs together.
#[inline(always)]
fn load_pair(
    worker: &mut Worker<'_>,
    tensor: Tensor<f16>,
    rows: usize,
    row: usize,
    column: usize,
) -> Result<[f32; 2]> {
    let [first, second] =
        worker.load_wide(tensor, element_index(rows, row, logical_to_channel(column)))?;
    Ok([worker.read(first)?.to_f32(), worker.read(second)?.to_f32()])
}

#[inline(always)]
fn load_floats(worker: &mut Worker<'_>, tensor: Tensor<f32>, index: usize) -> Result<[f32; 2]> {
    let [first, second] = worker.load_wide(tensor, index)?;
    Ok([worker.read(first)?, worker.read(second)?])
}

/// The issues so far are those of ideal assembly, which compiled code does not reach.
fn slow_down(worker: &mut Worker<'_>) {
    worker.issues = (worker.issues as f64 * cost::SOFTMAX_SLOWDOWN).round() as u64;
}

macro_rules! on_all_workers {
    ($name:ident, $($access:ident $field:ident),+) => {
        impl Vertex for $name {
            fn name(&self) -> &str {
                stringify!($name)
            }

            fn fields(&self) -> Vec<Field> {
                vec![$(Field::$access(stringify!($field), self.$field)),+]
            }

            fn workers(&self) -> Workers {
                Workers::All
            }

            fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
                self.run(worker)
            }
        }
    };
}

/// Panels times weight panels. Partial sums are rounded to `f16` after every 16 terms.
pub(super) struct MatrixProduct {
    pub(super) rows: usize,
    pub(super) left: Tensor<f16>,
    pub(super) right: Tensor<f16>,
    pub(super) out: Tensor<f16>,
}

on_all_workers!(MatrixProduct, input left, input right, output out);

impl MatrixProduct {
    fn run(&self, worker: &mut Worker<'_>) -> Result<()> {
        let nth = |tensor: Tensor<f16>, index: usize, len: usize| {
            tensor.slice(index * len..(index + 1) * len)
        };
        let len = self.rows * SIDE;
        let inner_groups = self.left.len() / len;
        (0..self.right.len() / PANEL).try_for_each(|panel| {
            let output = panel / inner_groups;
            let inner = panel % inner_groups;
            worker.amp(
                nth(self.right, panel, PANEL)?,
                nth(self.left, inner, len)?,
                nth(self.out, output, len)?,
                inner > 0,
            )
        })
    }
}

/// Weights relative to the block's own maximum, in plain order. Padding keys get none.
pub(super) struct BlockSoftmax {
    pub(super) rows: usize,
    pub(super) keys: usize,
    pub(super) scale: f32,
    pub(super) scores: Tensor<f16>,
    pub(super) weights: Tensor<f16>,
    pub(super) block_state: Tensor<f32>,
}

on_all_workers!(BlockSoftmax, input scores, output weights, output block_state);

impl BlockSoftmax {
    fn run(&self, worker: &mut Worker<'_>) -> Result<()> {
        let pairs = (0..self.scores.len() / self.rows).step_by(2);
        for row in worker.share(self.rows) {
            let scaled = |worker: &mut Worker<'_>, key: usize| -> Result<[f32; 2]> {
                let pair = load_pair(worker, self.scores, self.rows, row, key)?;
                worker.charge(cost::PAIR_ISSUES);
                Ok([0, 1].map(|i| {
                    if key + i < self.keys { pair[i] * self.scale } else { f32::NEG_INFINITY }
                }))
            };
            let mut max = f32::NEG_INFINITY;
            let mut sum = 0.0;
            for key in pairs.clone() {
                max = scaled(worker, key)?.into_iter().fold(max, f32::max);
                worker.charge(cost::PAIR_ISSUES);
            }
            for key in pairs.clone() {
                let weights = scaled(worker, key)?.map(|score| f16::from_f32((score - max).exp()));
                sum += weights[0].to_f32() + weights[1].to_f32();
                worker.charge(2 * cost::PAIR_ISSUES + cost::PAIR_EXP_ISSUES);
                worker.store_wide(self.weights, element_index(self.rows, row, key), weights)?;
            }
            worker.store_wide(self.block_state, 2 * row, [max, sum])?;
        }
        slow_down(worker);
        Ok(())
    }
}

/// Folds a block into the `f32` accumulator. The last block divides, and writes plain rows.
pub(super) struct OnlineMerge {
    pub(super) rows: usize,
    pub(super) first: bool,
    pub(super) last: bool,
    pub(super) weighted: Tensor<f16>,
    pub(super) block_state: Tensor<f32>,
    pub(super) state: Tensor<f32>,
    pub(super) accumulator: Tensor<f32>,
    pub(super) result: Tensor<f16>,
}

on_all_workers!(OnlineMerge, input weighted, input block_state, in_out state, in_out accumulator, output result);

impl OnlineMerge {
    fn run(&self, worker: &mut Worker<'_>) -> Result<()> {
        let dim = self.weighted.len() / self.rows;
        for row in worker.share(self.rows) {
            let [block_max, block_sum] = load_floats(worker, self.block_state, 2 * row)?;
            let [old_max, old_sum] = if self.first {
                [f32::NEG_INFINITY, 0.0]
            } else {
                load_floats(worker, self.state, 2 * row)?
            };
            let max = old_max.max(block_max);
            let keep = (old_max - max).exp();
            let take = (block_max - max).exp();
            let sum = old_sum * keep + block_sum * take;
            worker.charge(
                4 * cost::PAIR_ISSUES + (2 + u64::from(self.last)) * cost::EXP_OR_DIVIDE_ISSUES,
            );
            worker.store_wide(self.state, 2 * row, [max, sum])?;
            for column in (0..dim).step_by(2) {
                let index = row * dim + column;
                let new = load_pair(worker, self.weighted, self.rows, row, column)?;
                let old = if self.first {
                    [0.0; 2]
                } else {
                    load_floats(worker, self.accumulator, index)?
                };
                let merged = [0, 1].map(|i| old[i] * keep + new[i] * take);
                worker.charge((4 + 2 * u64::from(self.last)) * cost::PAIR_ISSUES);
                if self.last {
                    worker.store_wide(
                        self.result,
                        index,
                        merged.map(|x| f16::from_f32(x / sum)),
                    )?;
                } else {
                    worker.store_wide(self.accumulator, index, merged)?;
                }
            }
        }
        slow_down(worker);
        Ok(())
    }
}
