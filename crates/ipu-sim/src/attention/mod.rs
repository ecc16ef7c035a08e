//! A whole attention across tiles, laid out as in ipu-stack.

mod blocks;
mod shards;
mod vertices;

use std::ops::Range;

use blocks::QueryBlock;
use shards::Shards;
use tilewise_dtypes::internal::{element_count, parts_mut, same_shape};
use tilewise_dtypes::{View, ViewMut, f16};

use crate::fault::require;
use crate::weights::SIDE;
use crate::{Graph, Mapping, Profile, Program, Result, Simulator, Stream, Target, Transfer};

/// ipu-stack receives a block of keys and its values in one window of this size.
const RECEIVE_WINDOW_BYTES: usize = 32 * 1024;
/// Beyond so many blocks of queries, or vertices, the graph itself takes gigabytes of the host.
/// ipu-stack's largest run has 1,408 and 100,000.
const MAX_QUERY_BLOCKS: usize = 1 << 18;
const MAX_VERTICES: usize = 1 << 22;

/// The sizes of a self-attention in which every token sees every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct AttentionShape {
    batch: usize,
    tokens: usize,
    heads: usize,
    head_dim: usize,
}

impl AttentionShape {
    /// One sequence.
    pub const fn new(tokens: usize, heads: usize, head_dim: usize) -> Self {
        Self { batch: 1, tokens, heads, head_dim }
    }

    /// Sets the number of sequences.
    pub const fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    fn dims(&self) -> [usize; 4] {
        [self.batch, self.tokens, self.heads, self.head_dim]
    }

    fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(SIDE)
    }

    /// The tokens in a block of keys: as many as the window holds.
    fn key_block(&self) -> usize {
        let fitting =
            RECEIVE_WINDOW_BYTES / (2 * size_of::<f16>() * self.padded_dim()) / SIDE * SIDE;
        fitting.clamp(SIDE, self.tokens.next_multiple_of(SIDE))
    }

    fn cut(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let tokens = self.tokens;
        (0..tokens).step_by(len).map(move |start| start..tokens.min(start + len))
    }
}

/// Attention in `f16` on the AMP unit, with a scale of `1 / sqrt(head_dim)`.
///
/// Q, K and V arrive as row shards, and the pack vertices make blocks of them. Each tile serves one
/// block of one head's queries. Each block of keys is multicast to the head's tiles, which run
/// Q x K, a block softmax, weights x V and an online merge.
///
/// For inputs within ±1, results are within 2e-3 of exact attention. Scores are rounded to `f16`,
/// so the error grows with their size.
#[derive(Debug)]
pub struct Attention {
    shape: AttentionShape,
    simulator: Simulator,
    program: Program,
    /// The steps that are neither packing nor transfers with the host.
    attention_steps: Range<usize>,
    shards: Shards,
    /// The sequence and head, and the tokens, of each result that reaches the host.
    results: Vec<(usize, Range<usize>)>,
    output: Stream<f16>,
}

/// What one [`Attention::run`] cost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionRun {
    /// Every step.
    pub profile: Profile,
    /// The cycles without packing and without transfers with the host.
    pub attention_cycles: u64,
}

impl Attention {
    /// Builds the graph.
    ///
    /// # Errors
    ///
    /// If a size is zero, or the problem does not fit: the fault says on which tile, and by how much.
    /// A graph of more than 2^18 blocks of queries, or 2^22 vertices, is refused before it is built.
    pub fn new(shape: AttentionShape, target: Target) -> Result<Self> {
        require!(
            !shape.dims().contains(&0),
            "batch, tokens, heads and head_dim are {:?}, but none may be 0",
            shape.dims()
        );
        let tensor_bytes =
            element_count("the problem", &[element_count("the problem", &shape.dims())?, 1024])?
                / 512;
        let mut graph = Graph::new(target)?;
        let heads = shape.batch * shape.heads;
        let tiles = target.tiles;
        let tiles_per_head = (tiles / heads).max(1);
        let block_tokens = shape.tokens.div_ceil(tiles_per_head);
        let query_blocks = heads * shape.tokens.div_ceil(block_tokens);
        require!(
            query_blocks <= MAX_QUERY_BLOCKS,
            "the heads of the batch make {query_blocks} blocks of queries, but the limit is {MAX_QUERY_BLOCKS}"
        );

        let mut groups = Vec::new();
        for head in 0..heads {
            let cuts = (head * tiles_per_head..).zip(shape.cut(block_tokens));
            groups.push(
                cuts.map(|(tile, tokens)| QueryBlock::new(&mut graph, shape, tile % tiles, tokens))
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        // A problem far too large is refused on these variables alone, before it makes millions more.
        if tensor_bytes > tiles.saturating_mul(target.tile_bytes) {
            graph.check_memory()?;
        }

        let steps = shape.tokens.div_ceil(shape.key_block());
        let packing = 3 * heads * shape.tokens.div_ceil(Shards::height(shape));
        let vertices = (4 * query_blocks).saturating_mul(steps).saturating_add(packing);
        require!(
            vertices <= MAX_VERTICES,
            "so many tokens and heads need {vertices} vertices or more, but the limit is {MAX_VERTICES}"
        );

        let mut shards = Shards::new(&mut graph, shape)?;
        let mut key_blocks = vec![Vec::new(); steps];
        for (head, group) in groups.iter().enumerate() {
            for block in group {
                shards.pack(
                    &mut graph,
                    shards::QUERIES,
                    head,
                    block.tokens.clone(),
                    (block.tile, block.queries),
                )?;
            }
            for ((tokens, owner), owned) in
                shape.cut(shape.key_block()).zip(group.iter().cycle()).zip(&mut key_blocks)
            {
                let len = tokens.len().next_multiple_of(SIDE) * shape.padded_dim();
                let pair =
                    graph.variable("packed keys and values", 2 * len, Mapping::Tile(owner.tile))?;
                shards.pack(
                    &mut graph,
                    shards::KEYS,
                    head,
                    tokens.clone(),
                    (owner.tile, pair.slice(0..len)?),
                )?;
                shards.pack(
                    &mut graph,
                    shards::VALUES,
                    head,
                    tokens,
                    (owner.tile, pair.slice(len..2 * len)?),
                )?;
                owned.push(pair);
            }
        }
        graph.check_memory()?;

        let mut program = shards.steps();
        let first_step = program.len();
        for (tokens, owned) in shape.cut(shape.key_block()).zip(key_blocks) {
            let sets =
                ["Q x K", "softmax", "weights x V", "merge"].map(|name| graph.compute_set(name));
            let mut transfers = Vec::new();
            for (group, pair) in groups.iter().zip(owned) {
                let windows = group
                    .iter()
                    .map(|block| block.add_vertices(&mut graph, shape, sets, tokens.clone()));
                transfers.push(Transfer::multicast(pair, windows.collect::<Result<Vec<_>>>()?));
            }
            program.push(Program::copy("send K and V", transfers));
            program.extend(sets.map(Program::execute));
        }
        let attention_steps = first_step..program.len();
        let output = graph.stream("output");
        program.push(Program::copy(
            "to host",
            groups.iter().flatten().map(|block| Transfer::to_host(block.result, output)),
        ));
        let results = groups
            .iter()
            .enumerate()
            .flat_map(|(head, group)| group.iter().map(move |block| (head, block.tokens.clone())))
            .collect();
        Ok(Self {
            shape,
            simulator: Simulator::new(graph)?,
            program: Program::sequence(program),
            attention_steps,
            shards,
            results,
            output,
        })
    }

    /// Runs the graph, with every check on. All four views are `[batch, tokens, heads, head_dim]`.
    ///
    /// # Errors
    ///
    /// If a view has another shape.
    pub fn run(
        &mut self,
        queries: View<'_, f16>,
        keys: View<'_, f16>,
        values: View<'_, f16>,
        out: ViewMut<'_, f16>,
    ) -> Result<AttentionRun> {
        for (argument, shape) in [
            ("queries", queries.shape()),
            ("keys", keys.shape()),
            ("values", values.shape()),
            ("out", out.shape()),
        ] {
            same_shape(argument, shape, &self.shape.dims())?;
        }
        self.shards.push(&mut self.simulator, [queries, keys, values])?;
        let profile = self.simulator.run(&self.program)?;

        let AttentionShape { tokens, heads, head_dim, .. } = self.shape;
        let (data, layout) = parts_mut(out);
        let received = self.simulator.pull(self.output)?;
        let places = self.results.iter().flat_map(|(head, rows)| {
            rows.clone().map(move |token| (head / heads * tokens + token) * heads + head % heads)
        });
        for (place, row) in places.zip(received.chunks_exact(self.shape.padded_dim())) {
            for (column, &value) in row[..head_dim].iter().enumerate() {
                data[layout.offset_of(4, place * head_dim + column)] = value;
            }
        }
        let attention_cycles = profile.steps()[self.attention_steps.clone()]
            .iter()
            .map(|step| step.cycles.total())
            .sum();
        Ok(AttentionRun { profile, attention_cycles })
    }
}
