//! PopTransformer's KV cache pipeline, as a graph.

use std::any::TypeId;
use std::ops::Range;

use tilewise_dtypes::internal::same_len;

use crate::vertices::{ClearCache, CommitCache, SelectSlot, ShiftRow, Turn};
use crate::{
    Fault, Graph, Mapping, Profile, Program, Result, Scalar, SequenceAxis, ShiftShape, Simulator,
    Stream, Target, Tensor, Transfer, f16,
};

/// The shift cache of `tilewise-kv-pack`, run on tiles with the cache [`vertices`](crate::vertices).
///
/// As in the original, the graph has no branch: every slot's copies are paid for at every step.
/// Along the last axis, `f16` rows of 4 or more are shifted in place. The original has no working
/// vertex for other rows, so they go through the proposal buffer as well.
#[derive(Debug)]
pub struct CachePipeline<T> {
    simulator: Simulator,
    program: Program,
    steps: Stream<i32>,
    tokens: Stream<T>,
    outputs: Stream<T>,
    token_len: usize,
}

fn int(argument: &str, value: usize) -> Result<i32> {
    value.try_into().map_err(|_| {
        Fault::refused(format!("{argument} is {value}, but a tile counts to {}", i32::MAX))
    })
}

impl<T: Scalar> CachePipeline<T> {
    /// Builds the graph, with the cache's lines spread over the tiles.
    ///
    /// # Errors
    ///
    /// If a size is zero, or a tile runs out of memory.
    pub fn new(shape: ShiftShape, target: Target) -> Result<Self> {
        let ([slots, lines, max_len, width], axis) = shape.dims()?;
        let mut graph = Graph::new(target)?;
        let in_place = axis == SequenceAxis::Last
            && TypeId::of::<T>() == TypeId::of::<f16>()
            && max_len >= ShiftRow::MIN_SIZE;
        // Lines start on 8-byte boundaries, so that each can have a vertex of its own.
        let len = max_len * width;
        let slot_count = int("slots", slots)?;
        let size = int("a line", len)?;
        let stride = len.next_multiple_of(8 / size_of::<T>());
        let spread = |graph: &mut Graph, name: &str, row_len: usize| {
            let variable =
                graph.variable::<T>(name, lines.saturating_mul(row_len), Mapping::Rows(row_len))?;
            graph.check_memory().map(|()| variable)
        };
        let token = spread(&mut graph, "token", width)?;
        let output = spread(&mut graph, "output", stride)?;
        let caches =
            (0..slots).map(|_| spread(&mut graph, "cache", stride)).collect::<Result<Vec<_>>>()?;
        let proposal = if in_place { output } else { spread(&mut graph, "proposal", stride)? };
        let line_of = |tensor: Tensor<T>, line: usize, part: Range<usize>| {
            tensor.slice(line * stride + part.start..line * stride + part.end)
        };

        // Each line has its own copy of the step and the slot, on its tile.
        let mut scalar = |name| graph.variable::<i32>(name, 1, Mapping::Tile(0));
        let step = scalar("step")?;
        let wrapped = scalar("wrapped")?;
        let slot = scalar("slot")?;
        let line_steps = graph.variable("steps", lines, Mapping::Rows(1))?;
        let line_slots = graph.variable("slots", lines, Mapping::Rows(1))?;
        let each = |tensor: Tensor<i32>| {
            (0..lines).map(|line| tensor.slice(line..line + 1)).collect::<Result<Vec<_>>>()
        };
        let line_steps = each(line_steps)?;
        let line_slots = each(line_slots)?;
        let tiles = line_steps
            .iter()
            .map(|&step| Ok(graph.pieces(step)?[0].0))
            .collect::<Result<Vec<_>>>()?;

        let steps = graph.stream("steps");
        let tokens = graph.stream("tokens");
        let outputs = graph.stream("outputs");
        let select = graph.compute_set("select slot");
        let clear = graph.compute_set("clear");
        graph.add_vertex(select, 0, SelectSlot::new(slot_count, step, wrapped, slot)?)?;
        let newest = (0..lines).map(|line| {
            Ok(Transfer::between(
                token.slice(line * width..(line + 1) * width)?,
                line_of(proposal, line, 0..width)?,
            ))
        });
        let broadcasts = [
            Transfer::multicast(step, line_steps.clone()),
            Transfer::multicast(slot, line_slots.clone()),
        ];
        let mut program = vec![
            Program::copy(
                "from host",
                [Transfer::from_host(steps, step), Transfer::from_host(tokens, token)],
            ),
            Program::execute(select),
            Program::copy(
                "broadcast",
                newest.chain(broadcasts.map(Ok)).collect::<Result<Vec<_>>>()?,
            ),
            Program::execute(clear),
        ];
        for (own, &cache) in (0..).zip(&caches) {
            let commit = graph.compute_set("commit");
            let mut older = Vec::new();
            for (line, &tile) in tiles.iter().enumerate() {
                let [cache, output, proposal] = [
                    line_of(cache, line, 0..len)?,
                    line_of(output, line, 0..len)?,
                    line_of(proposal, line, 0..len)?,
                ];
                let turn = Turn::new(line_slots[line], own);
                graph.add_vertex(clear, tile, ClearCache::new(size, line_steps[line], cache)?)?;
                if in_place {
                    graph.add_vertex(
                        commit,
                        tile,
                        ShiftRow::new(
                            size,
                            turn,
                            Tensor::new(cache.span),
                            Tensor::new(output.span),
                        )?,
                    )?;
                } else {
                    older.push(Transfer::between(
                        cache.slice(0..len - width)?,
                        proposal.slice(width..len)?,
                    ));
                    graph.add_vertex(
                        commit,
                        tile,
                        CommitCache::new(size, turn, proposal, cache, output)?,
                    )?;
                }
            }
            program.extend((!in_place).then(|| Program::copy("propose", older)));
            program.push(Program::execute(commit));
        }
        let results =
            (0..lines).map(|line| Ok(Transfer::to_host(line_of(output, line, 0..len)?, outputs)));
        program.push(Program::copy("to host", results.collect::<Result<Vec<_>>>()?));
        Ok(Self {
            simulator: Simulator::new(graph)?,
            program: Program::sequence(program),
            steps,
            tokens,
            outputs,
            token_len: lines * width,
        })
    }

    /// Puts `token` at the front of slot `step % slots`, and returns that slot and the step's profile.
    ///
    /// # Errors
    ///
    /// If `token` has the wrong length, or step 0 has not cleared the caches yet.
    pub fn step(&mut self, step: usize, token: &[T]) -> Result<(Vec<T>, Profile)> {
        same_len("token", token.len(), self.token_len)?;
        self.simulator.push(self.steps, &[int("step", step)?])?;
        self.simulator.push(self.tokens, token)?;
        let profile = self.simulator.run(&self.program)?;
        Ok((self.simulator.pull(self.outputs)?, profile))
    }
}
