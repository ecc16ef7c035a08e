//! Reading linear layers, and quantising them on the way.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tilewise_primitives::{BlockFormat, PackedMatrix, Rounding, View, quantize_blocks};

use super::{Linear, Part};
use crate::files::{Tensor, Weights, with_values, zeroed};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Precision {
    /// As the model stores them
    Stored,
    /// 8-bit integers with a scale for each output
    Int8,
    /// 8-bit blocks
    #[value(name = "q8_0")]
    Q8,
    /// 4-bit blocks, with the embedding and the output layer in q8_0
    #[value(name = "q4_0")]
    Q4,
    /// Finer 4-bit blocks where rows are a multiple of 256; otherwise as q4_0
    #[value(name = "q4_k")]
    Q4K,
}

impl Precision {
    /// The precision of the embedding and the output layer, whose errors reach the logits directly.
    pub(crate) fn of_vocabulary(self) -> Self {
        if matches!(self, Self::Q4 | Self::Q4K) { Self::Q8 } else { self }
    }

    pub(crate) fn block_format(self, inputs: usize) -> Option<BlockFormat> {
        match self {
            Self::Stored | Self::Int8 => None,
            Self::Q8 => Some(BlockFormat::Q8_0),
            Self::Q4K if inputs.is_multiple_of(256) => Some(BlockFormat::Q4_K),
            Self::Q4 | Self::Q4K => Some(BlockFormat::Q4_0),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Activations {
    /// Rounded to 8 bits for block weights, and to 16 for int8 weights
    Auto,
    /// Never rounded
    F32,
    /// Rounded to bf16, in attention too. It is faster on bf16 weights with AVX-512 BF16
    Bf16,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Biases {
    None,
    All,
    WherePresent,
}

/// How to read linear layers.
pub(crate) struct Loader<'a> {
    pub(crate) weights: &'a Weights,
    precision: Precision,
    activations: Activations,
    /// Blocks on their way to a matrix. New memory for each would take as long as reading them.
    blocks: RefCell<Vec<u8>>,
}

/// A tensor's name without `.weight`, and its shape, which ends with its inputs.
type Named = (String, Vec<usize>);

impl<'a> Loader<'a> {
    pub(crate) fn new(
        weights: &'a Weights,
        precision: Precision,
        activations: Activations,
    ) -> Self {
        Self { weights, precision, activations, blocks: RefCell::default() }
    }

    /// One layer made of the named `layers`, each with its number of outputs, side by side.
    pub(crate) fn load(
        &self,
        prefix: &str,
        layers: &[(&str, usize)],
        inputs: usize,
        biases: Biases,
    ) -> Result<Linear> {
        let named =
            |&(name, outputs): &(&str, usize)| (format!("{prefix}{name}"), vec![outputs, inputs]);
        self.side_by_side(&Vec::from_iter(layers.iter().map(named)), inputs, biases)
    }

    /// One layer of every expert, as `[experts, outputs, inputs]`. A `*` in `name` stands for an
    /// expert's number.
    pub(crate) fn load_experts(
        &self,
        prefix: &str,
        name: &str,
        shape: [usize; 3],
    ) -> Result<Linear> {
        let tensors = match name.split_once('*') {
            Some((before, after)) => Vec::from_iter(
                (0..shape[0])
                    .map(|expert| (format!("{prefix}{before}{expert}{after}"), shape[1..].into())),
            ),
            None => vec![(format!("{prefix}{name}"), shape.into())],
        };
        let layer = self.side_by_side(&tensors, shape[2], Biases::None)?;
        ensure!(layer.parts.len() == 1, "the experts of {prefix}{name} differ in their formats");
        Ok(layer)
    }

    fn side_by_side(&self, layers: &[Named], inputs: usize, biases: Biases) -> Result<Linear> {
        let has_bias = |(name, _): &Named| match biases {
            Biases::WherePresent => self.weights.contains(&format!("{name}.bias")),
            _ => biases == Biases::All,
        };
        let format = |(name, _): &Named| self.weights.block_format(&format!("{name}.weight"));
        let mut parts = Vec::new();
        for alike in layers.chunk_by(|a, b| format(a) == format(b) && has_bias(a) == has_bias(b)) {
            let matrix = match format(&alike[0]) {
                Some(format) => self.stored_blocks(format, alike, inputs)?,
                None => self.stored_floats(alike, inputs)?,
            };
            if let (Some(format), Activations::Bf16) = (matrix.block_format(), self.activations) {
                bail!(
                    "{}.weight is {format}, so --activations can only be auto or f32",
                    alike[0].0
                );
            }
            let bias = has_bias(&alike[0]).then(|| self.bias(alike)).transpose()?;
            parts.push(Part { rounding: self.rounding(&matrix), matrix, bias });
        }
        Ok(Linear { parts })
    }

    fn rounding(&self, matrix: &PackedMatrix) -> Rounding {
        match self.activations {
            Activations::Auto if matrix.block_format().is_some() => Rounding::I8,
            Activations::Auto if self.precision == Precision::Int8 => Rounding::I16,
            Activations::Bf16 => Rounding::Bf16,
            _ => Rounding::None,
        }
    }

    fn bias(&self, layers: &[Named]) -> Result<Vec<f32>> {
        let each = layers
            .iter()
            .map(|(name, shape)| self.weights.vector(&format!("{name}.bias"), shape[0]));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    fn stored_blocks(
        &self,
        format: BlockFormat,
        layers: &[Named],
        inputs: usize,
    ) -> Result<PackedMatrix> {
        ensure!(
            self.precision == Precision::Stored,
            "{}.weight is already {format}, so --weights can only be stored",
            layers[0].0
        );
        let tensors = layers.iter().map(|(name, shape)| (format!("{name}.weight"), shape.clone()));
        let buffer = &mut *self.blocks.borrow_mut();
        let blocks = self.weights.read_blocks(&Vec::from_iter(tensors), buffer)?;
        let outputs = blocks.len() / format.size_bytes(inputs)?;
        Ok(PackedMatrix::from_blocks(format, blocks, [inputs, outputs])?)
    }

    fn stored_floats(&self, layers: &[Named], inputs: usize) -> Result<PackedMatrix> {
        let read = |(name, shape): &Named| self.weights.read(&format!("{name}.weight"), shape);
        let joined =
            layers[1..].iter().try_fold(read(&layers[0])?, |all, next| all.join(read(next)?))?;
        let name = &layers[0].0;
        self.packed(joined, inputs)
            .with_context(|| format!("cannot load {name}.weight as --weights says"))
    }

    fn packed(&self, tensor: Tensor, inputs: usize) -> Result<PackedMatrix> {
        with_values!(tensor, |values| {
            let outputs = values.len() / inputs;
            if let Some(format) = self.precision.block_format(inputs) {
                let mut blocks = zeroed(format.size_bytes(inputs)? * outputs)?;
                quantize_blocks(format, &values, &mut blocks)?;
                drop(values);
                return Ok(PackedMatrix::from_blocks(format, &blocks, [inputs, outputs])?);
            }
            let view = View::new(&values, &[outputs, inputs])?.transposed();
            Ok(match self.precision {
                Precision::Int8 => PackedMatrix::quantized(view)?,
                _ => PackedMatrix::new(view)?,
            })
        })
    }
}
