//! The shift cache's vertices. Each runs on one worker, and moves 8 bytes at a time with a scalar tail.

use tilewise_dtypes::f16;

use crate::fault::require;
use crate::{Field, Result, Scalar, Tensor, Value, Vertex, Worker};

/// Makes a vertex act only when it is its cache's turn.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    current: Tensor<i32>,
    own: i32,
}

impl Turn {
    /// For the cache of slot `own`, where `current` holds the slot that [`SelectSlot`] chose.
    pub fn new(current: Tensor<i32>, own: i32) -> Self {
        Self { current, own }
    }

    fn has_come(&self, worker: &mut Worker<'_>) -> Result<bool> {
        Ok(worker.get(self.current, 0)? == self.own)
    }
}

fn checked_size(size: i32, lens: &[usize]) -> Result<usize> {
    require!(size >= 0, "the size {size} is negative");
    require!(
        lens.iter().all(|&len| size as usize <= len),
        "the size is {size}, but the buffers have {lens:?} elements"
    );
    Ok(size as usize)
}

fn checked_step(worker: &mut Worker<'_>, step: Tensor<i32>) -> Result<i32> {
    let step = worker.get(step, 0)?;
    require!(step >= 0, "the step {step} is negative");
    Ok(step)
}

/// Writes `size` elements of `from`, or zeros, to each of `to`. `N` elements make 8 bytes.
fn spread<T: Scalar, const N: usize>(
    worker: &mut Worker<'_>,
    size: usize,
    from: Option<Tensor<T>>,
    to: &[Tensor<T>],
) -> Result<()> {
    fn one<T: Scalar, const N: usize>(
        worker: &mut Worker<'_>,
        index: usize,
        from: Option<Tensor<T>>,
        to: &[Tensor<T>],
    ) -> Result<()> {
        let values: [Value<T>; N] =
            from.map_or(Ok([T::default().into(); N]), |from| worker.load_wide(from, index))?;
        to.iter().try_for_each(|&to| worker.store_wide(to, index, values))
    }
    let whole = size / N * N;
    (0..whole).step_by(N).try_for_each(|index| one::<T, N>(worker, index, from, to))?;
    (whole..size).try_for_each(|index| one::<T, 1>(worker, index, from, to))
}

/// Writes `step % slots` to `slot`. Like the original, it sets `wrapped` to 1 once the step exceeds
/// `slots`, and never clears it.
#[derive(Clone, Copy, Debug)]
pub struct SelectSlot {
    slots: i32,
    step: Tensor<i32>,
    wrapped: Tensor<i32>,
    slot: Tensor<i32>,
}

impl SelectSlot {
    /// A negative step faults when the vertex runs.
    ///
    /// # Errors
    ///
    /// Unless there is at least one slot.
    pub fn new(
        slots: i32,
        step: Tensor<i32>,
        wrapped: Tensor<i32>,
        slot: Tensor<i32>,
    ) -> Result<Self> {
        require!(slots > 0, "there are {slots} slots, but the step is divided by their number");
        Ok(Self { slots, step, wrapped, slot })
    }
}

impl Vertex for SelectSlot {
    fn name(&self) -> &str {
        "SelectSlot"
    }

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("step", self.step),
            Field::in_out("wrapped", self.wrapped),
            Field::in_out("slot", self.slot),
        ]
    }

    fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
        let step = checked_step(worker, self.step)?;
        if step > self.slots {
            worker.store(self.wrapped, 0, 1)?;
        }
        worker.store(self.slot, 0, step % self.slots)
    }
}

/// Zeroes the start of a cache at step 0.
#[derive(Clone, Copy, Debug)]
pub struct ClearCache<T> {
    size: usize,
    step: Tensor<i32>,
    cache: Tensor<T>,
}

impl<T: Scalar> ClearCache<T> {
    /// Clears `size` elements. A negative step faults when the vertex runs.
    ///
    /// # Errors
    ///
    /// If `size` is negative, or longer than the cache.
    pub fn new(size: i32, step: Tensor<i32>, cache: Tensor<T>) -> Result<Self> {
        Ok(Self { size: checked_size(size, &[cache.len()])?, step, cache })
    }
}

/// On its turn, copies the proposed contents of a cache to the cache and to the output.
#[derive(Clone, Copy, Debug)]
pub struct CommitCache<T> {
    size: usize,
    turn: Turn,
    proposal: Tensor<T>,
    cache: Tensor<T>,
    output: Tensor<T>,
}

impl<T: Scalar> CommitCache<T> {
    /// Copies `size` elements.
    ///
    /// # Errors
    ///
    /// If `size` is negative, or longer than a buffer.
    pub fn new(
        size: i32,
        turn: Turn,
        proposal: Tensor<T>,
        cache: Tensor<T>,
        output: Tensor<T>,
    ) -> Result<Self> {
        Ok(Self {
            size: checked_size(size, &[proposal.len(), cache.len(), output.len()])?,
            turn,
            proposal,
            cache,
            output,
        })
    }
}

fn spread_any<T: Scalar>(
    worker: &mut Worker<'_>,
    size: usize,
    from: Option<Tensor<T>>,
    to: &[Tensor<T>],
) -> Result<()> {
    match size_of::<T>() {
        1 => spread::<T, 8>(worker, size, from, to),
        2 => spread::<T, 4>(worker, size, from, to),
        _ => spread::<T, 2>(worker, size, from, to),
    }
}

impl<T: Scalar> Vertex for ClearCache<T> {
    fn name(&self) -> &str {
        "ClearCache"
    }

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("step", self.step), Field::in_out("cache", self.cache)]
    }

    fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
        if checked_step(worker, self.step)? == 0 {
            spread_any(worker, self.size, None, &[self.cache])
        } else {
            Ok(())
        }
    }
}

impl<T: Scalar> Vertex for CommitCache<T> {
    fn name(&self) -> &str {
        "CommitCache"
    }

    fn fields(&self) -> Vec<Field> {
        let Self { turn, proposal, cache, output, .. } = *self;
        vec![
            Field::input("slot", turn.current),
            Field::input("proposal", proposal),
            Field::in_out("cache", cache),
            Field::in_out("output", output),
        ]
    }

    fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
        if self.turn.has_come(worker)? {
            spread_any(worker, self.size, Some(self.proposal), &[self.cache, self.output])
        } else {
            Ok(())
        }
    }
}

/// On its turn, moves a row of the cache one place on, puts `output[0]` in front, and writes the
/// result to both.
#[derive(Clone, Copy, Debug)]
pub struct ShiftRow {
    size: usize,
    turn: Turn,
    cache: Tensor<f16>,
    output: Tensor<f16>,
}

impl ShiftRow {
    /// The shortest row that the original shifts correctly.
    pub(crate) const MIN_SIZE: usize = 4;

    /// Shifts `size` elements.
    ///
    /// # Errors
    ///
    /// If `size` is below 4, or longer than a buffer.
    pub fn new(size: i32, turn: Turn, cache: Tensor<f16>, output: Tensor<f16>) -> Result<Self> {
        let size = checked_size(size, &[cache.len(), output.len()])?;
        require!(
            size >= Self::MIN_SIZE,
            "a row of {size} is shorter than 4, so the shift would read before it and write after it"
        );
        Ok(Self { size, turn, cache, output })
    }
}

impl Vertex for ShiftRow {
    fn name(&self) -> &str {
        "ShiftRow"
    }

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("slot", self.turn.current),
            Field::in_out("cache", self.cache),
            Field::in_out("output", self.output),
        ]
    }

    fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
        if !self.turn.has_come(worker)? {
            return Ok(());
        }
        let whole = self.size / 4 * 4;
        let both = [self.cache, self.output];
        for index in (whole..self.size).rev() {
            let previous = worker.load(self.cache, index.wrapping_sub(1))?;
            both.into_iter().try_for_each(|to| worker.store(to, index, previous))?;
        }
        for index in (0..whole).step_by(4).rev() {
            let incoming = if index == 0 {
                worker.load_wide::<_, 4>(self.output, 0)?[0]
            } else {
                worker.load_wide::<_, 4>(self.cache, index - 4)?[3]
            };
            let [a, b, c, _] = worker.load_wide(self.cache, index)?;
            both.into_iter()
                .try_for_each(|to| worker.store_wide(to, index, [incoming, a, b, c]))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FaultKind, Graph, Mapping, Program, Simulator, Target, Transfer};

    #[test]
    fn without_its_guard_a_short_shift_reads_before_the_row() -> Result<()> {
        let mut graph = Graph::new(Target::mk2().tiles(4))?;
        let slot = graph.variable("slot", 1, Mapping::Tile(3))?;
        let [cache, output] =
            ["cache", "output"].map(|name| graph.variable(name, 3, Mapping::Tile(3)).unwrap());
        let set = graph.compute_set("shift");
        let stream = graph.stream("slot");
        graph.add_vertex(set, 3, ShiftRow { size: 3, turn: Turn::new(slot, 0), cache, output })?;
        let mut simulator = Simulator::new(graph)?;
        simulator.push(stream, &[0])?;
        let fault = simulator
            .run(&Program::sequence([
                Program::copy("in", [Transfer::from_host(stream, slot)]),
                Program::execute(set),
            ]))
            .unwrap_err();
        assert_eq!(fault.kind(), FaultKind::OutOfBounds);
        insta::assert_snapshot!(fault);
        Ok(())
    }
}
