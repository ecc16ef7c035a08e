//! A linear layer.

mod loader;

use anyhow::Result;
pub(crate) use loader::{Activations, Biases, Loader, Precision};
use tilewise_primitives::{Gemm, PackedMatrix, RoundedRows, Rounding, View, ViewMut};

/// Several layers that read one input may be one of these, with their outputs side by side.
pub(crate) struct Linear {
    /// More than one only if the layers are stored in different formats.
    parts: Vec<Part>,
}

struct Part {
    matrix: PackedMatrix,
    bias: Option<Vec<f32>>,
    rounding: Rounding,
}

impl Linear {
    pub(crate) fn inputs(&self) -> usize {
        self.parts[0].matrix.shape()[0]
    }

    pub(crate) fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.matrix.shape()[1]).sum()
    }

    /// Reads the layer as an embedding.
    pub(crate) fn gather(&self, ids: &[u32], out: ViewMut<'_, f32>) -> Result<()> {
        Ok(self.parts[0].matrix.gather_columns(ids, out)?)
    }

    /// The options and the weights of a layer that [`Loader::load_experts`] read.
    pub(crate) fn experts(&self) -> (Gemm<'static>, &PackedMatrix) {
        (Gemm::new().rounding(self.parts[0].rounding), &self.parts[0].matrix)
    }

    /// Multiplies the rows of `x` into `out`, with whatever else `gemm` fuses.
    pub(crate) fn run(&self, gemm: Gemm<'_>, x: &[f32], out: &mut [f32]) -> Result<()> {
        self.run_with(&mut RoundedRows::new(), gemm, x, out)
    }

    /// Like [`run`](Self::run), with memory in which to round `x` once for several parts.
    pub(crate) fn run_with(
        &self,
        rounded: &mut RoundedRows,
        gemm: Gemm<'_>,
        x: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        let inputs = self.inputs();
        let rows = x.len() / inputs;
        let x = View::new(x, &[rows, inputs])?;
        let mut out = ViewMut::new(out, &[rows, self.outputs()])?;
        let is_shared = self.parts.iter().filter(|part| part.rounding == Rounding::I8).count() > 1;
        if is_shared {
            rounded.round(x)?;
        }
        let mut first = 0;
        for Part { matrix, bias, rounding } in &self.parts {
            let gemm = bias.as_ref().map_or(gemm, |bias| gemm.bias(bias)).rounding(*rounding);
            let out = out.reborrow().narrowed(1, first..first + matrix.shape()[1])?;
            if is_shared && *rounding == Rounding::I8 {
                gemm.run_rounded(rounded, matrix, out)?;
            } else {
                gemm.run(x, matrix, out)?;
            }
            first += matrix.shape()[1];
        }
        Ok(())
    }

    /// Adds the product to the residual stream.
    pub(crate) fn add_to(&self, x: &[f32], stream: &mut [f32]) -> Result<()> {
        self.run(Gemm::new().beta(1.0), x, stream)
    }
}
