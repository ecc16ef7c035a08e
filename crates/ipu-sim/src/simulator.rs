//! Running programs.

use std::collections::VecDeque;
use std::fmt;

use crate::graph::Placed;
use crate::memory::Memory;
use crate::program::Action;
use crate::vertex::Access;
use crate::{
    ComputeSet, Cycles, Graph, Profile, Program, Result, Scalar, Stream, Worker, Workers, cost,
    exchange,
};

/// A chip that holds a graph. Memory lasts from one [`run`](Self::run) to the next.
///
/// Tiles run in parallel on the current rayon pool; results, faults and cycles do not depend on it.
pub struct Simulator {
    graph: Graph,
    tiles: Vec<Memory>,
    streams: Vec<VecDeque<u8>>,
}

impl Simulator {
    /// Takes host memory for what the graph maps, about four bytes for each of its bytes.
    ///
    /// # Errors
    ///
    /// If a tile's variables do not fit: the fault says which tile, and by how much. Also if
    /// the host has too little memory.
    pub fn new(graph: Graph) -> Result<Self> {
        graph.check_memory()?;
        Memory::check_host_has_room(graph.tile_bytes.iter().sum())?;
        let tiles = graph.tile_bytes.iter().map(|&len| Memory::new(len)).collect::<Result<_>>()?;
        Ok(Self { tiles, streams: vec![VecDeque::new(); graph.streams.len()], graph })
    }

    /// Queues elements for [`Transfer::from_host`](crate::Transfer::from_host).
    ///
    /// # Errors
    ///
    /// If the stream is another graph's.
    pub fn push<T: Scalar>(&mut self, stream: Stream<T>, values: &[T]) -> Result<()> {
        let mut bytes = vec![0; size_of_val(values)];
        bytes
            .chunks_exact_mut(size_of::<T>())
            .zip(values)
            .for_each(|(bytes, value)| value.encode(bytes));
        self.streams[self.graph.index(stream.id)?].extend(bytes);
        Ok(())
    }

    /// Takes everything that a stream holds.
    ///
    /// # Errors
    ///
    /// If the stream is another graph's.
    pub fn pull<T: Scalar>(&mut self, stream: Stream<T>) -> Result<Vec<T>> {
        let bytes = Vec::from(std::mem::take(&mut self.streams[self.graph.index(stream.id)?]));
        Ok(bytes.chunks_exact(size_of::<T>()).map(T::decode).collect())
    }

    /// Runs a program to its end, and returns where its cycles went.
    ///
    /// # Errors
    ///
    /// The first fault on the lowest tile of the first step that has one. Memory keeps what was
    /// written up to then.
    pub fn run(&mut self, program: &Program) -> Result<Profile> {
        let mut profile = Profile::new(&self.graph);
        for action in program.actions() {
            match action {
                Action::Copy(name, transfers) => {
                    let Self { graph, tiles, streams } = self;
                    profile.record(name, exchange::run(graph, tiles, streams, transfers)?);
                }
                Action::Execute(set) => self.execute(*set, &mut profile)?,
            }
        }
        Ok(profile)
    }

    fn execute(&mut self, set: ComputeSet, profile: &mut Profile) -> Result<()> {
        let set = &self.graph.sets[self.graph.index(set.0)?];
        let workers = self.graph.target.workers;
        let busy = self
            .tiles
            .iter_mut()
            .enumerate()
            .filter_map(|(tile, memory)| Some((tile, memory, set.by_tile.get(&tile)?, Ok(0))));
        let mut jobs: Vec<_> = busy.collect();
        tilewise_tasks::for_each_chunk(&mut jobs, 1, |_, job| {
            let (tile, memory, vertices, cycles) = &mut job[0];
            *cycles = run_tile(memory, vertices, workers).map_err(|fault| fault.on_tile(*tile));
        });
        let compute = jobs
            .into_iter()
            .try_fold(0, |slowest, (.., cycles)| cycles.map(|cycles| cycles.max(slowest)))?;
        profile.record(&set.name, Cycles { compute, exchange: 0, sync: cost::COMPUTE_SYNC });
        Ok(())
    }
}

/// Runs a tile's vertices, and returns its cycles. A single-worker vertex goes to the worker that
/// is free first; one for all workers waits for them all.
fn run_tile(memory: &mut Memory, vertices: &[Placed], workers: usize) -> Result<u64> {
    memory.start_compute_set();
    for (field, offset) in vertices
        .iter()
        .flat_map(|placed| &placed.fields)
        .filter(|(field, _)| field.access == Access::Output)
    {
        memory.defined[*offset..][..field.span.len()].fill(false);
    }
    let mut busy_until = vec![0_u64; workers];
    let mut earlier = Vec::new();
    for placed in vertices {
        let first_free = (0..workers).min_by_key(|&slot| busy_until[slot]).unwrap_or(0);
        let all = placed.vertex.workers() == Workers::All;
        let slots = if all { 0..workers } else { first_free..first_free + 1 };
        let mut slowest = 0;
        let panels = &mut Vec::new();
        for (index, slot) in slots.clone().enumerate() {
            memory.start_agent();
            let mut worker = Worker {
                memory,
                placed,
                earlier: &earlier,
                panels,
                index,
                count: slots.len(),
                issues: 0,
                stalls: cost::VERTEX_LAUNCH,
            };
            placed
                .vertex
                .compute(&mut worker)
                .map_err(|fault| fault.by(placed.vertex.name(), Some(slot)))?;
            slowest = worker
                .issues
                .saturating_mul(workers as u64)
                .saturating_add(worker.stalls)
                .max(slowest);
            earlier.push((placed, slot));
        }
        let start = busy_until[slots.clone()].iter().copied().max().unwrap_or(0);
        busy_until[slots].fill(start.saturating_add(slowest));
    }
    Ok(busy_until.into_iter().max().unwrap_or(0))
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulator").field("graph", &self.graph).finish_non_exhaustive()
    }
}
