//! From row shards to packed blocks.

use std::ops::Range;

use tilewise_dtypes::{View, f16};
use tilewise_kv_pack::ipu::Layout;

use super::AttentionShape;
use crate::vertices::{PackCall, PackKey, PackQuery, PackValue};
use crate::weights::SIDE;
use crate::{ComputeSet, Graph, Mapping, Program, Result, Simulator, Stream, Tensor, Transfer};

pub(super) const QUERIES: usize = 0;
pub(super) const KEYS: usize = 1;
pub(super) const VALUES: usize = 2;

/// Shards of about 32 KiB spread evenly over the tiles.
const SHARD_ELEMENTS: usize = 16 * 1024;
const MAX_SHARD_ROWS: usize = 64;

/// Q, K and V as an earlier layer would leave them: a few tokens of all heads on each tile.
#[derive(Debug)]
pub(super) struct Shards {
    shape: AttentionShape,
    head_stride: usize,
    height: usize,
    /// For each operand, the shards of each sequence in turn.
    tensors: [Vec<Tensor<f16>>; 3],
    stream: Stream<f16>,
    gathers: [Vec<Transfer>; 3],
    /// Calls on one block cannot run at once, so its `i`th call is in set `i`.
    sets: [Vec<ComputeSet>; 3],
}

impl Shards {
    /// The host pads each head to a multiple of 4, which the Q and K vertices need.
    fn head_stride(shape: AttentionShape) -> usize {
        shape.head_dim.next_multiple_of(4)
    }

    fn width(shape: AttentionShape) -> usize {
        (shape.heads * Self::head_stride(shape)).next_multiple_of(SIDE)
    }

    /// The tokens in a shard.
    pub(super) fn height(shape: AttentionShape) -> usize {
        (SHARD_ELEMENTS / Self::width(shape)).clamp(1, MAX_SHARD_ROWS)
    }

    pub(super) fn new(graph: &mut Graph, shape: AttentionShape) -> Result<Self> {
        let head_stride = Self::head_stride(shape);
        let width = Self::width(shape);
        let height = Self::height(shape);
        // From the last tile down, since the last tiles are the ones without queries.
        let mut tensors = [const { Vec::new() }; 3];
        let mut tiles = (0..graph.target.tiles).rev().cycle();
        for shards in &mut tensors {
            for (tokens, tile) in (0..shape.batch).flat_map(|_| shape.cut(height)).zip(&mut tiles) {
                shards.push(graph.variable(
                    "a row shard",
                    tokens.len() * width,
                    Mapping::Tile(tile),
                )?);
            }
        }
        Ok(Self {
            shape,
            head_stride,
            height,
            tensors,
            stream: graph.stream("shards"),
            gathers: Default::default(),
            sets: Default::default(),
        })
    }

    /// Arranges for `tokens` of one head, counted over the whole batch, to be packed into a block on a tile.
    pub(super) fn pack(
        &mut self,
        graph: &mut Graph,
        operand: usize,
        head: usize,
        tokens: Range<usize>,
        (tile, block): (usize, Tensor<f16>),
    ) -> Result<()> {
        let sequence = head / self.shape.heads;
        let first_column = head % self.shape.heads * self.head_stride;
        let panels = first_column / SIDE..(first_column + self.head_stride).div_ceil(SIDE);
        let shape = [tokens.len(), self.head_stride];
        let padded = [tokens.len().next_multiple_of(SIDE), self.shape.padded_dim()];
        for (call, index) in
            (tokens.start / self.height..tokens.end.div_ceil(self.height)).enumerate()
        {
            // Only the panels that hold the head are sent.
            let top = index * self.height;
            let shard =
                self.tensors[operand][sequence * self.shape.tokens.div_ceil(self.height) + index];
            let height = self.height.min(self.shape.tokens - top);
            let wanted = shard.slice(panels.start * SIDE * height..panels.end * SIDE * height)?;
            let source = graph.variable("part of a shard", wanted.len(), Mapping::Tile(tile))?;
            self.gathers[operand].push(Transfer::between(wanted, source));

            if call == self.sets[operand].len() {
                self.sets[operand].push(graph.compute_set(["pack Q", "pack K", "pack V"][operand]));
            }
            let first = tokens.start.max(top);
            let set = self.sets[operand][call];
            let call = PackCall::new(source, height, block, shape, padded)
                .column_offset(first_column % SIDE);
            let call = call.rows(first - top..height.min(tokens.end - top), first - tokens.start);
            match operand {
                QUERIES => graph.add_vertex(set, tile, PackQuery::new(call)?),
                KEYS => graph.add_vertex(set, tile, PackKey::new(call)?),
                _ => graph.add_vertex(set, tile, PackValue::new(call)?),
            }?;
        }
        Ok(())
    }

    /// The steps from the host to packed blocks.
    pub(super) fn steps(&mut self) -> Vec<Program> {
        let mut steps = vec![Program::copy(
            "from host",
            self.tensors.iter().flatten().map(|&shard| Transfer::from_host(self.stream, shard)),
        )];
        for (operand, name) in ["gather Q", "gather K", "gather V"].into_iter().enumerate() {
            steps.push(Program::copy(name, self.gathers[operand].drain(..)));
            steps.extend(self.sets[operand].iter().copied().map(Program::execute));
        }
        steps
    }

    pub(super) fn push(
        &self,
        simulator: &mut Simulator,
        operands: [View<'_, f16>; 3],
    ) -> Result<()> {
        let AttentionShape { batch, heads, .. } = self.shape;
        let width = heads * self.head_stride;
        for (operand, sequence) in
            operands.iter().flat_map(|operand| (0..batch).map(move |sequence| (operand, sequence)))
        {
            for tokens in self.shape.cut(self.height) {
                let element = |i: usize| {
                    operand.get(&[
                        sequence,
                        tokens.start + i / width,
                        i % width / self.head_stride,
                        i % self.head_stride,
                    ])
                };
                let rows: Vec<f16> = (0..tokens.len() * width)
                    .map(|i| element(i).copied().unwrap_or_default())
                    .collect();
                let layout = Layout::panels(tokens.len(), width)?;
                let mut shard = vec![f16::ZERO; layout.packed_len()];
                layout.pack(View::new(&rows, &[tokens.len(), width])?, &mut shard)?;
                simulator.push(self.stream, &shard)?;
            }
        }
        Ok(())
    }
}
