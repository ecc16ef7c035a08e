//! Running a linear layer on rows that lie end to end.

use anyhow::Result;
use tilewise_primitives::{Gemm, Linear, View, ViewMut};

/// Multiplies the rows of `x` into `out`, with whatever `gemm` fuses.
pub(crate) fn project(layer: &Linear, gemm: Gemm<'_>, x: &[f32], out: &mut [f32]) -> Result<()> {
    let rows = x.len() / layer.inputs();
    let x = View::new(x, &[rows, layer.inputs()])?;
    Ok(layer.run_with(gemm, x, ViewMut::new(out, &[rows, layer.outputs()])?)?)
}

/// Adds the product to the residual stream.
pub(crate) fn add_projection(layer: &Linear, x: &[f32], stream: &mut [f32]) -> Result<()> {
    project(layer, Gemm::new().beta(1.0), x, stream)
}
