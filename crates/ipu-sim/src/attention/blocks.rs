//! What a tile holds for its block of queries.

use std::ops::Range;

use tilewise_dtypes::f16;

use super::AttentionShape;
use super::vertices::{BlockSoftmax, MatrixProduct, OnlineMerge};
use crate::weights::SIDE;
use crate::{ComputeSet, Graph, Mapping, Result, Tensor};

pub(super) struct QueryBlock {
    pub(super) tile: usize,
    pub(super) tokens: Range<usize>,
    pub(super) queries: Tensor<f16>,
    pub(super) result: Tensor<f16>,
    window: Tensor<f16>,
    scores: Tensor<f16>,
    weights: Tensor<f16>,
    weighted: Tensor<f16>,
    accumulator: Tensor<f32>,
    /// The maximum and the sum of each row: for one block of keys, and for all so far.
    block_state: Tensor<f32>,
    state: Tensor<f32>,
}

impl QueryBlock {
    pub(super) fn new(
        graph: &mut Graph,
        shape: AttentionShape,
        tile: usize,
        tokens: Range<usize>,
    ) -> Result<Self> {
        let rows = tokens.len();
        let dim = shape.padded_dim();
        let keys = shape.key_block();
        let here = Mapping::Tile(tile);
        Ok(Self {
            queries: graph.variable("packed queries", rows * dim, here)?,
            result: graph.variable("the result", rows * dim, here)?,
            window: graph.variable("the receive window", 2 * keys * dim, here)?,
            scores: graph.variable("scores", rows * keys, here)?,
            weights: graph.variable("weights", rows * keys, here)?,
            weighted: graph.variable("weighted values", rows * dim, here)?,
            accumulator: graph.variable("the accumulator", rows * dim, here)?,
            block_state: graph.variable("the block's state", 2 * rows, here)?,
            state: graph.variable("the state", 2 * rows, here)?,
            tile,
            tokens,
        })
    }

    /// Adds the four vertices for one block of keys, and returns where that block must arrive.
    pub(super) fn add_vertices(
        &self,
        graph: &mut Graph,
        shape: AttentionShape,
        sets: [ComputeSet; 4],
        keys: Range<usize>,
    ) -> Result<Tensor<f16>> {
        let Self { tile, queries, result, weighted, accumulator, block_state, state, .. } = *self;
        let rows = self.tokens.len();
        let columns = keys.len().next_multiple_of(SIDE);
        let len = columns * shape.padded_dim();
        let scores = self.scores.slice(0..rows * columns)?;
        let weights = self.weights.slice(0..rows * columns)?;
        let scale = 1.0 / (shape.head_dim as f32).sqrt();
        let first = keys.start == 0;
        let last = keys.end == shape.tokens;
        graph.add_vertex(
            sets[0],
            tile,
            MatrixProduct { rows, left: queries, right: self.window.slice(0..len)?, out: scores },
        )?;
        graph.add_vertex(
            sets[1],
            tile,
            BlockSoftmax { rows, keys: keys.len(), scale, scores, weights, block_state },
        )?;
        graph.add_vertex(
            sets[2],
            tile,
            MatrixProduct {
                rows,
                left: weights,
                right: self.window.slice(len..2 * len)?,
                out: weighted,
            },
        )?;
        graph.add_vertex(
            sets[3],
            tile,
            OnlineMerge { rows, first, last, weighted, block_state, state, accumulator, result },
        )?;
        self.window.slice(0..2 * len)
    }
}
