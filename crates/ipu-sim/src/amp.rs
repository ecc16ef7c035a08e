//! The AMP unit, a tile's matrix engine.

use tilewise_dtypes::{convert, f16};

use crate::fault::require;
use crate::value::Bytes;
use crate::vertex::Access;
use crate::weights::{AmpWeights, PANEL, SIDE};
use crate::worker::undefined;
use crate::{Result, Tensor, Worker, cost};

impl Worker<'_> {
    /// Multiplies this worker's [`share`](Self::share) of the rows of `input` by one weight panel.
    ///
    /// `weights` is 16 channels of 16 values, and `input` and `partials` are rows of 16. Lane `c` of
    /// a row's result is its dot product with channel `c`, in `f32` and four terms at a time. That is
    /// added to the row of `partials` if `accumulate` is set, and rounded to the nearest `f16`.
    ///
    /// # Errors
    ///
    /// If the lengths do not fit, an operand was never written, or an access fails its checks.
    pub fn amp(
        &mut self,
        weights: Tensor<f16>,
        input: Tensor<f16>,
        partials: Tensor<f16>,
        accumulate: bool,
    ) -> Result<()> {
        let lens = [weights.len(), input.len(), partials.len()];
        require!(
            lens == [PANEL, lens[1] / SIDE * SIDE, lens[1]],
            "the AMP unit takes {PANEL} weights and equal rows of {SIDE}, not {lens:?} elements"
        );
        self.stalls += cost::AMP_PANEL;
        let by_inner = self.weight_panel(weights)?;
        for row in self.share(input.len() / SIDE) {
            let x: [f32; SIDE] = self.operand(input, row * SIDE)?;
            let mut sums =
                if accumulate { self.operand(partials, row * SIDE)? } else { [0.0; SIDE] };
            for (x, w) in x.as_chunks::<4>().0.iter().zip(by_inner.as_chunks::<4>().0) {
                for lane in 0..SIDE {
                    sums[lane] += x[0] * w[0][lane]
                        + x[1] * w[1][lane]
                        + x[2] * w[2][lane]
                        + x[3] * w[3][lane];
                }
            }
            let mut rounded = [f16::ZERO; SIDE];
            convert(&sums, &mut rounded)?;
            let bytes = self.access(partials, row * SIDE, SIDE, 8, true)?;
            self.memory.defined[bytes.clone()].fill(true);
            self.memory.bytes[bytes]
                .chunks_exact_mut(2)
                .zip(rounded)
                .for_each(|(bytes, sum)| sum.encode(bytes));
            self.charge(cost::AMP_ROW_ISSUES);
        }
        Ok(())
    }

    /// A panel that the vertex cannot change is checked and decoded by the first worker alone.
    fn weight_panel(&mut self, weights: Tensor<f16>) -> Result<AmpWeights> {
        if let Some((_, known)) = self.panels.iter().find(|(span, _)| *span == weights.span) {
            return Ok(**known);
        }
        let by_channel: [f32; PANEL] = self.operand(weights, 0)?;
        let by_inner = std::array::from_fn(|inner| {
            std::array::from_fn(|channel| by_channel[channel * SIDE + inner])
        });
        if self.placed.fields.iter().all(|(field, _)| {
            field.access == Access::Input || field.span.variable != weights.span.variable
        }) {
            self.panels.push((weights.span, Box::new(by_inner)));
        }
        Ok(by_inner)
    }

    fn operand<const N: usize>(&mut self, tensor: Tensor<f16>, index: usize) -> Result<[f32; N]> {
        let bytes = self.access(tensor, index, N, 8, false)?;
        if let Some(offset) = self.memory.first_undefined(bytes.clone()) {
            return Err(undefined(offset));
        }
        let mut narrow = [f16::ZERO; N];
        let mut wide = [0.0; N];
        narrow
            .iter_mut()
            .zip(self.memory.bytes[bytes].chunks_exact(2))
            .for_each(|(value, bytes)| *value = f16::decode(bytes));
        convert(&narrow, &mut wide)?;
        Ok(wide)
    }
}
