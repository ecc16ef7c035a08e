//! A linear layer.

use anyhow::{Context, Result};
use clap::ValueEnum;
use tilewise_primitives::{Gemm, PackedMatrix, View, ViewMut};

use crate::files::{Tensor, Weights, with_values};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Precision {
    /// As the model stores them
    Stored,
    /// 8-bit integers with a scale for each output; activations are rounded to 16 bits
    Int8,
}

pub(crate) struct Linear {
    pub(crate) matrix: PackedMatrix,
    bias: Option<Vec<f32>>,
    precision: Precision,
}

/// How to read linear layers.
#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub(crate) weights: &'a Weights,
    pub(crate) precision: Precision,
    pub(crate) biased: bool,
}

impl Loader<'_> {
    /// One layer made of the named `parts`, each with its number of outputs, side by side.
    pub(crate) fn load(
        &self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
    ) -> Result<Linear> {
        let mut fused: Option<Tensor> = None;
        let mut bias = Vec::new();
        for &(name, outputs) in parts {
            let part = self.weights.read(&format!("{prefix}{name}.weight"), &[outputs, inputs])?;
            fused = Some(match fused {
                Some(earlier) => earlier.join(part)?,
                None => part,
            });
            if self.biased {
                bias.extend(self.weights.vector(&format!("{prefix}{name}.bias"), outputs)?);
            }
        }
        let matrix = with_values!(fused.context("a layer has no parts")?, |values| {
            let view = View::new(&values, &[values.len() / inputs, inputs])?.transposed();
            if self.precision == Precision::Int8 {
                PackedMatrix::quantized(view)?
            } else {
                PackedMatrix::new(view)?
            }
        });
        Ok(Linear { matrix, bias: self.biased.then_some(bias), precision: self.precision })
    }
}

impl Linear {
    /// Multiplies the rows of `x` into `out`, with whatever else `gemm` fuses.
    pub(crate) fn run(&self, gemm: Gemm<'_>, x: &[f32], out: &mut [f32]) -> Result<()> {
        let [inputs, outputs] = self.matrix.shape();
        let rows = x.len() / inputs;
        let gemm = self.bias.as_ref().map_or(gemm, |bias| gemm.bias(bias));
        let gemm = if self.precision == Precision::Int8 { gemm.round_to_i16() } else { gemm };
        Ok(gemm.run(
            View::new(x, &[rows, inputs])?,
            &self.matrix,
            ViewMut::new(out, &[rows, outputs])?,
        )?)
    }

    /// Adds the product to the residual stream.
    pub(crate) fn add_to(&self, x: &[f32], stream: &mut [f32]) -> Result<()> {
        self.run(Gemm::new().beta(1.0), x, stream)
    }
}
