//! Sorting tokens by the experts that they chose, and adding up what the experts made of them.

use std::ops::Range;

use tilewise_dtypes::internal::{element_count, reserve, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Result, View, ViewMut, ensure};
use tilewise_simd::{MAX_LANES, dispatch};
use tilewise_strided::{Raw, RawMut};

use crate::copy::{check_ids, matrix_shape};
use crate::rows::{read_row, through_f32, widened, write_row};
use crate::work::Batches;

/// Which experts each token goes to, in one layer of a mixture of experts.
///
/// Each choice of each token has a *slot*, and an expert's slots are adjacent. Between
/// [`Linear::run_routed`](crate::Linear::run_routed) and [`scatter_add`](Self::scatter_add), activations
/// have a row for each slot. No token's bits depend on the tokens that share its experts.
///
/// ```
/// use tilewise_primitives::*;
///
/// // Two tokens of size 4 each choose two of three experts.
/// let x = View::new(&[1.0_f32; 2 * 4], &[2, 4])?;
/// let scores = View::new(&[0.5_f32, 0.25, 0.125, 0.0, 0.25, 0.75], &[2, 3])?;
/// let mut ids = [0; 2 * 2];
/// let mut weights = [0.0_f32; 2 * 2];
/// top_k_rows(scores, &mut ids, ViewMut::new(&mut weights, &[2, 2])?)?;
/// let mut routing = Routing::new();
/// routing.assign(&ids, 2, 3)?;
///
/// // The weights are [experts, outputs, inputs], and those of expert `e` are all `e`.
/// let all = [[0.0_f32; 4 * 4], [1.0; 4 * 4], [2.0; 4 * 4]];
/// let experts = Linear::new(View::new(all.as_flattened(), &[3, 4, 4])?)?;
/// let mut slots = [0.0_f32; 4 * 4];
/// experts.run_routed(x, &routing, ViewMut::new(&mut slots, &[4, 4])?)?;
///
/// let mut out = [0.0_f32; 2 * 4];
/// routing.scatter_add(View::new(&slots, &[4, 4])?, &weights, ViewMut::new(&mut out, &[2, 4])?)?;
/// assert_eq!(out, [1.0, 1.0, 1.0, 1.0, 7.0, 7.0, 7.0, 7.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub(crate) tokens: usize,
    pub(crate) experts: usize,
    choices: usize,
    /// The slot of each choice of each token.
    slots: Vec<usize>,
    /// The token in each slot.
    pub(crate) sources: Vec<usize>,
    /// The experts that any token chose, in order.
    pub(crate) chosen: Vec<Expert>,
    /// Each expert's next free slot, while they are dealt out.
    next: Vec<usize>,
}

/// An expert that has slots.
#[derive(Clone, Debug)]
pub(crate) struct Expert {
    pub(crate) id: usize,
    /// Its place among such experts.
    pub(crate) rank: usize,
    pub(crate) slots: Range<usize>,
}

impl Routing {
    /// No tokens yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the routing, in the same memory if it is enough. `ids` is `[tokens, choices]`, as
    /// [`top_k_rows`](crate::top_k_rows) leaves it.
    ///
    /// # Errors
    ///
    /// If `choices` is 0 or does not divide `ids`, an id is not below `experts`, or memory runs out.
    /// The routing is then unchanged.
    pub fn assign(&mut self, ids: &[u32], choices: usize, experts: usize) -> Result<()> {
        let slots = ids.len();
        ensure!(
            choices > 0 && slots.is_multiple_of(choices),
            Shape,
            "ids has {slots} elements, which are not rows of {choices} choices"
        );
        check_ids("ids", ids, experts)?;
        let used = ids.iter().max().map_or(0, |&last| last as usize + 1);
        reserve(&mut self.slots, slots)?;
        reserve(&mut self.sources, slots)?;
        reserve(&mut self.chosen, experts.min(slots))?;
        reserve(&mut self.next, if slots == 0 { 0 } else { experts })?;
        self.tokens = slots / choices;
        self.experts = experts;
        self.choices = choices;

        self.next.clear();
        self.next.resize(used, 0);
        ids.iter().for_each(|&id| self.next[id as usize] += 1);
        self.chosen.clear();
        let mut start = 0;
        for (id, next) in self.next.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            let count = std::mem::replace(next, start);
            self.chosen.push(Expert { id, rank: self.chosen.len(), slots: start..start + count });
            start += count;
        }

        self.slots.clear();
        self.sources.resize(slots, 0);
        for (choice, &id) in ids.iter().enumerate() {
            let next = &mut self.next[id as usize];
            self.slots.push(*next);
            self.sources[*next] = choice / choices;
            *next += 1;
        }
        Ok(())
    }

    /// The token in each slot. Within an expert they count up.
    pub fn sources(&self) -> &[usize] {
        &self.sources
    }

    /// The slot of each choice, as `[tokens, choices]`.
    pub fn slots(&self) -> &[usize] {
        &self.slots
    }

    /// Adds each slot's row of `x`, times its weight, to its token's row of `out`. `weights` is
    /// `[tokens, choices]`, and a token's choices are added in that order.
    ///
    /// # Errors
    ///
    /// Unless `x` is `[slots, n]`, `out` is `[tokens, n]`, and there is a weight for each choice.
    pub fn scatter_add<T: AnyFloat, U: AnyFloat>(
        &self,
        x: View<'_, T>,
        weights: &[f32],
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        self.scatter_raw(&Raw::new(x), weights, RawMut::new(out))
    }

    fn scatter_raw(&self, x: &Raw<'_>, weights: &[f32], out: RawMut<'_>) -> Result<()> {
        let [_, n] = matrix_shape("x", x.shape())?;
        same_shape("x", x.shape(), &[self.slots.len(), n])?;
        same_shape("out", out.shape(), &[self.tokens, n])?;
        same_len("weights", weights.len(), self.slots.len())?;
        if out.layout().count() == 0 {
            return Ok(());
        }
        let scratch_len = element_count("scratch", &[2, n.div_ceil(MAX_LANES), MAX_LANES])?;
        Batches::new(self.tokens, self.choices * n).run_with_scratch(
            scratch_len,
            &|scratch, tokens| {
                let (wide_sums, wide_row) = scratch.split_at_mut(scratch_len / 2);
                for token in tokens {
                    // SAFETY: each token is in one batch, and the view does not overlap itself.
                    let sums = unsafe { write_row(&out, token) };
                    through_f32(None, sums, wide_sums, |mut sums| {
                        for choice in token * self.choices..(token + 1) * self.choices {
                            let row = widened(read_row(x, self.slots[choice]), wide_row);
                            add_weighted(sums.output(), row, weights[choice]);
                        }
                    });
                }
            },
        )
    }
}

fn add_weighted(sums: &mut [f32], row: &[f32], weight: f32) {
    dispatch!(|_s| {
        for (sum, x) in sums.iter_mut().zip(row) {
            *sum += weight * x;
        }
    });
}
