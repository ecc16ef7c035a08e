//! Mixtures of experts, with results in the order of each token's choices.

use std::cell::Cell;

use tilewise_primitives::{DynView, DynViewMut, Linear, Routing, View, ViewMut, gather_rows};

use crate::arguments::{refill, required};
use crate::status::{Failure, Result, guarded, require};
use crate::tensor::{Argument, output};
use crate::threads::on_threads;
use crate::{Layer, Status, Tensor, Threads};

/// Multiplies each token by each expert that it chose, for a layer of `[experts, outputs, inputs]`.
///
/// `ids` is `[tokens, choices]`, and a negative id gives a row of zeros. `x` is `[tokens, inputs]`, or
/// `[tokens, choices, inputs]` if each choice has an input of its own. `out` is `[tokens, choices, outputs]`.
/// The rows of `x`, and those of `out`, must be evenly spaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_linear_run_experts(
    layer: Option<&Layer>,
    x: Option<&Tensor>,
    ids: Option<&Tensor>,
    out: Option<&Tensor>,
    threads: Option<&Threads>,
) -> Status {
    thread_local!(static SCRATCH: Cell<Scratch> = Cell::default());
    // SAFETY: the header's rule covers each pointer, and `x` and `ids` are the only inputs.
    guarded(|| unsafe {
        let Layer { linear, experts, .. } = required("layer", layer)?;
        require!(
            experts.is_some_and(|count| count > 0),
            "the layer was not made from weights of [experts, outputs, inputs]"
        );
        let (x, ids) = (Argument::new("x", x)?, Argument::new("ids", ids)?);
        let out = output(out, &[x.bytes(), ids.bytes()])?;
        let mut scratch = SCRATCH.take();
        let outcome = on_threads(threads, || {
            scratch.run(linear, experts.unwrap_or(1), x.floats()?, ids.integers()?, out)
        });
        SCRATCH.set(scratch);
        outcome
    })
}

/// What a thread keeps from call to call.
#[derive(Default)]
struct Scratch {
    routing: Routing,
    /// For each choice: first its expert, and later its row of `products`.
    indices: Vec<u32>,
    /// A row for each slot, and then a row of zeros.
    products: Vec<f32>,
}

impl Scratch {
    fn run(
        &mut self,
        linear: &Linear,
        experts: usize,
        x: DynView<'_>,
        ids: View<'_, i32>,
        out: DynViewMut<'_>,
    ) -> Result<()> {
        let (inputs, outputs) = (linear.inputs(), linear.outputs() / experts);
        let &[tokens, choices] = ids.shape() else {
            return Err(Failure::invalid(format_args!(
                "ids has shape {:?}, but [tokens, choices] is expected",
                ids.shape()
            )));
        };
        let (per_token, per_choice, of_out) =
            ([tokens, inputs], [tokens, choices, inputs], [tokens, choices, outputs]);
        require!(
            x.shape() == per_token || x.shape() == per_choice,
            "x has shape {:?}, but {per_token:?} or {per_choice:?} is expected",
            x.shape()
        );
        require!(
            out.shape() == of_out,
            "out has shape {:?}, but {of_out:?} is expected",
            out.shape()
        );
        if of_out.contains(&0) {
            return Ok(());
        }
        let slots = tokens * choices;
        require!(u32::try_from(slots).is_ok(), "ids has {slots} elements, but the limit is 2^32");
        let (rows, choices_per_row) =
            if x.shape() == per_token { (tokens, choices) } else { (slots, 1) };
        let x = x.reshaped(&[rows, inputs]).map_err(Failure::about("x"))?;
        let out = out.reshaped(&[slots, outputs]).map_err(Failure::about("out"))?;

        // A skipped choice goes to an expert that is read anyway, and its product is then ignored.
        let expert_of =
            |choice: usize| u32::try_from(*ids.get(&[choice / choices, choice % choices])?).ok();
        let substitute = (0..slots).find_map(expert_of).unwrap_or(0);
        refill(&mut self.indices, slots, 0)?;
        for (choice, index) in self.indices.iter_mut().enumerate() {
            *index = expert_of(choice).unwrap_or(substitute);
        }
        self.routing.assign(&self.indices, choices_per_row, experts)?;

        let len = (slots + 1) * outputs;
        if self.products.len() < len {
            refill(&mut self.products, len, 0.0)?;
        }
        let (products, zeros) = self.products[..len].split_at_mut(slots * outputs);
        zeros.fill(0.0);
        linear.run_routed(x, &self.routing, ViewMut::new(products, &[slots, outputs])?)?;

        for (choice, (index, &slot)) in
            self.indices.iter_mut().zip(self.routing.slots()).enumerate()
        {
            *index = expert_of(choice).map_or(slots, |_| slot) as u32;
        }
        Ok(gather_rows(
            View::new(&self.products[..len], &[slots + 1, outputs])?,
            &self.indices,
            out,
        )?)
    }
}
