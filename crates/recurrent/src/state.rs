//! Where a call finds the state of its sequences, and which tokens belong to each.

use std::cell::Cell;
use std::ops::Range;

use tilewise_dtypes::internal::{Layout, reserve, same_len, same_shape};
use tilewise_dtypes::{Result, View, ViewMut, ensure};
use tilewise_strided::{MatMut, MatRef, Placement, Raw, RawMut};

use crate::cache::{CachedLayer, Part, Progress};
use crate::{StateCache, StateId};

/// The state that a call starts from and leaves behind: the caller's own `f32`, or a cache's.
///
/// For one sequence, it is `[heads, key_dim, value_dim]` in linear attention, and `[taps - 1, channels]`
/// in the convolution, with the oldest input first. A new sequence starts from zeros. Any strides will do.
#[derive(Debug)]
#[must_use]
pub struct State<'a> {
    owner: Owner<'a>,
    slots: Option<&'a [usize]>,
    initial: Option<Raw<'a>>,
}

#[derive(Debug)]
enum Owner<'a> {
    /// With the tokens of each sequence, if it has an axis of sequences.
    Caller(RawMut<'a>, Option<&'a [usize]>),
    Cache(&'a mut StateCache, usize, &'a [(StateId, usize)]),
}

impl<'a> From<ViewMut<'a, f32>> for State<'a> {
    /// The state of one sequence, which takes all the tokens.
    fn from(state: ViewMut<'a, f32>) -> Self {
        Self::of(Owner::Caller(RawMut::new(state), None))
    }
}

impl<'a> State<'a> {
    /// The states of a ragged batch, along a further first axis. Sequence `i` takes the next
    /// `lens[i]` tokens.
    pub fn batch(states: ViewMut<'a, f32>, lens: &'a [usize]) -> Self {
        Self::of(Owner::Caller(RawMut::new(states), Some(lens)))
    }

    /// One layer of some sequences in a cache, each with its number of tokens.
    pub fn cached(cache: &'a mut StateCache, layer: usize, steps: &'a [(StateId, usize)]) -> Self {
        Self::of(Owner::Cache(cache, layer, steps))
    }

    /// For a [`batch`](Self::batch) that is part of a larger pool: sequence `i` has the state at
    /// index `slots[i]`.
    pub fn slots(self, slots: &'a [usize]) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Starts from `initial`, which has the same shape. The caller's state is then only written.
    pub fn starting_from(self, initial: View<'a, f32>) -> Self {
        Self { initial: Some(Raw::new(initial)), ..self }
    }

    fn of(owner: Owner<'a>) -> Self {
        Self { owner, slots: None, initial: None }
    }

    /// Checks the state against the `shape` of one sequence's and the call's number of `tokens`.
    /// Then `job` gets the sequences, whose states do not overlap. A cache advances if it returns.
    pub(crate) fn with_sequences(
        self,
        part: Part,
        shape: &[usize],
        tokens: usize,
        job: &mut dyn FnMut(&Storage<'_>, &[Sequence]),
    ) -> Result<()> {
        thread_local!(static SEQUENCES: Cell<Vec<Sequence>> = Cell::default());
        let Self { owner, slots, initial } = self;
        tilewise_tasks::with_spare(&SEQUENCES, |sequences| match owner {
            Owner::Caller(state, lens) => {
                ensure!(
                    lens.is_some() || slots.is_none(),
                    Parameter,
                    "slots is given, but the state is not a batch"
                );
                let pool = lens.and(state.shape().first().copied()).unwrap_or(1);
                let of_each = state.shape().get(usize::from(lens.is_some())..).unwrap_or_default();
                same_shape("a sequence's state", of_each, shape)?;
                same_shape(
                    "initial",
                    initial.as_ref().map_or(state.shape(), Raw::shape),
                    state.shape(),
                )?;
                list(sequences, lens.unwrap_or(&[tokens]).iter().copied(), tokens)?;
                match slots {
                    Some(slots) => assign_slots(sequences, slots, pool)?,
                    None => same_len("lens", sequences.len(), pool)?,
                }
                job(
                    &Storage::Caller(&CallerStates { state, initial, is_batch: lens.is_some() }),
                    sequences,
                );
                Ok(())
            }
            Owner::Cache(cache, layer, steps) => {
                let has_options = slots.is_some() || initial.is_some();
                ensure!(
                    !has_options,
                    Parameter,
                    "a cached state takes neither slots nor an initial state"
                );
                list(sequences, steps.iter().map(|&(_, tokens)| tokens), tokens)?;
                cache.step(layer, (part, shape), steps, sequences, &mut |layer, sequences| {
                    job(&Storage::Cached(layer), sequences)
                })
            }
        })
    }
}

/// One sequence of a call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sequence {
    /// Its place among the call's tokens.
    pub(crate) tokens: Range<usize>,
    /// Its index in the caller's states, or among a cache's slots.
    pub(crate) slot: usize,
    /// Only for a cache.
    pub(crate) progress: Progress,
}

fn list(
    sequences: &mut Vec<Sequence>,
    lens: impl ExactSizeIterator<Item = usize>,
    tokens: usize,
) -> Result<()> {
    sequences.clear();
    reserve(sequences, lens.len())?;
    let mut total = 0_usize;
    sequences.extend(lens.enumerate().map(|(slot, len)| {
        let start = total;
        total = total.saturating_add(len);
        Sequence { tokens: start..total, slot, progress: Progress::default() }
    }));
    ensure!(
        total == tokens,
        Shape,
        "the sequences have {total} tokens in all, but the inputs have {tokens}"
    );
    Ok(())
}

/// Leaves the sequences in the order of their slots.
fn assign_slots(sequences: &mut [Sequence], slots: &[usize], pool: usize) -> Result<()> {
    same_len("slots", slots.len(), sequences.len())?;
    for (sequence, &slot) in sequences.iter_mut().zip(slots) {
        ensure!(slot < pool, Index, "slots has {slot}, but there are {pool} states");
        sequence.slot = slot;
    }
    sequences.sort_unstable_by_key(|sequence| sequence.slot);
    for [first, second] in sequences.array_windows() {
        ensure!(first.slot != second.slot, Parameter, "slots has {} twice", first.slot);
    }
    Ok(())
}

/// The memory of a call's states, which its tasks share.
pub(crate) enum Storage<'a> {
    Caller(&'a CallerStates<'a>),
    Cached(CachedLayer<'a>),
}

pub(crate) struct CallerStates<'a> {
    state: RawMut<'a>,
    initial: Option<Raw<'a>>,
    is_batch: bool,
}

impl CallerStates<'_> {
    /// Some `columns` of one of a sequence's matrices: a head's, or with head 0 the convolution's.
    /// The first result is what to start from, if that is not the second.
    ///
    /// # Safety
    ///
    /// Nothing else touches those columns while the results live.
    pub(crate) unsafe fn matrix(
        &self,
        slot: usize,
        head: usize,
        columns: Range<usize>,
    ) -> (Option<MatRef<'_>>, MatMut<'_>) {
        let placement = |layout: &Layout| {
            let has_heads = layout.shape().len() - usize::from(self.is_batch) == 3;
            let heads = if has_heads { layout.shape()[layout.shape().len() - 3] } else { 1 };
            let whole = Placement::matrix_of(layout, slot * heads + head);
            whole.part(0..whole.shape[0], columns.clone())
        };
        let initial =
            self.initial.as_ref().map(|initial| initial.matrix(placement(&initial.layout)));
        // SAFETY: nothing else touches these elements, by this method's safety condition, and
        // `ViewMut` checked that the states do not overlap.
        (initial, unsafe { self.state.matrix(placement(self.state.layout())) })
    }
}
