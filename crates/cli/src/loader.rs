//! Reading linear layers, and quantising them on the way.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tilewise_primitives::{
    BlockFormat, Linear, PackedMatrix, Rounding, WeightType, Weights, dequantize, quantize_blocks,
};

use crate::files::{Tensors, zeroed};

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
    pub(crate) weights: &'a Tensors,
    precision: Precision,
    activations: Activations,
    /// The memory of the last tensor.
    spare: Cell<Vec<u32>>,
}

/// A tensor's name without `.weight`, and its shape, which ends with its inputs.
type Named = (String, Vec<usize>);

impl<'a> Loader<'a> {
    pub(crate) fn new(
        weights: &'a Tensors,
        precision: Precision,
        activations: Activations,
    ) -> Self {
        Self { weights, precision, activations, spare: Cell::default() }
    }

    /// A loader that does not quantise.
    pub(crate) fn as_stored(&self) -> Self {
        Self::new(self.weights, Precision::Stored, self.activations)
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
        Ok(Linear::concat(self.by_type(&Vec::from_iter(layers.iter().map(named)), biases)?)?)
    }

    /// One layer of every expert, as `[experts, outputs, inputs]`. A `*` in `name` stands for an
    /// expert's number.
    pub(crate) fn load_experts(
        &self,
        prefix: &str,
        name: &str,
        shape: [usize; 3],
    ) -> Result<Linear> {
        // Where a file fuses two tensors of experts, each expert's part has been given a number.
        let is_split = self.weights.contains(&format!("{prefix}{name}.0.weight"));
        let name = &if is_split { format!("{name}.*") } else { name.to_owned() };
        let tensors = match name.split_once('*') {
            Some((before, after)) => Vec::from_iter(
                (0..shape[0])
                    .map(|expert| (format!("{prefix}{before}{expert}{after}"), shape[1..].into())),
            ),
            None => vec![(format!("{prefix}{name}"), shape.into())],
        };
        let mut layers = self.by_type(&tensors, Biases::None)?;
        ensure!(layers.len() == 1, "the experts of {prefix}{name} differ in their formats");
        Ok(layers.remove(0))
    }

    /// One layer for each run of tensors that have one type, and all or no biases.
    fn by_type(&self, layers: &[Named], biases: Biases) -> Result<Vec<Linear>> {
        let has_bias = |(name, _): &Named| match biases {
            Biases::WherePresent => self.weights.contains(&format!("{name}.bias")),
            _ => biases == Biases::All,
        };
        let kind = |layer: &Named| {
            (self.weights.weight_type(&format!("{}.weight", layer.0)), has_bias(layer))
        };
        let load = |alike: &[Named]| {
            let named = |kind| {
                alike.iter().map(move |(name, shape)| (format!("{name}.{kind}"), shape.clone()))
            };
            let tensor =
                self.weights.read_joined(&Vec::from_iter(named("weight")), self.spare.take())?;
            let layer = self.layer_of(&alike[0].0, tensor.weights()?)?;
            self.spare.set(tensor.into_memory());
            if !has_bias(&alike[0]) {
                return Ok(layer);
            }
            let bias = named("bias").map(|(name, shape)| self.weights.vector(&name, shape[0]));
            Ok(layer.with_bias(&bias.collect::<Result<Vec<_>>>()?.concat()[..])?)
        };
        layers.chunk_by(|a, b| kind(a) == kind(b)).map(load).collect()
    }

    fn layer_of(&self, name: &str, weights: Weights<'_>) -> Result<Linear> {
        let is_stored = self.precision == Precision::Stored;
        let layer = match weights.weight_type() {
            _ if is_stored => Linear::new(weights)?,
            WeightType::Blocks(format) => {
                bail!("{name}.weight is already {format}, so --weights can only be stored")
            }
            _ => self
                .quantized(weights)
                .with_context(|| format!("cannot load {name}.weight as --weights says"))?,
        };
        Ok(match self.activations {
            Activations::Bf16 => layer.with_rounding(Rounding::Bf16)?,
            Activations::Auto if !is_stored || weights.blocks().is_some() => layer,
            _ => layer.with_f32_activations(),
        })
    }

    fn quantized(&self, weights: Weights<'_>) -> Result<Linear> {
        /// The rows that are widened at a time.
        const ROWS: usize = 256;
        let view = weights.floats().context("it is not floats")?;
        let (outputs, inputs) = (view.shape()[0], view.shape()[1]);
        let Some(format) = self.precision.block_format(inputs) else {
            return Ok(Linear::from_packed(PackedMatrix::quantized(view.transposed())?)?);
        };
        let row_bytes = format.size_bytes(inputs)?;
        let (mut blocks, mut wide) =
            (zeroed(outputs * row_bytes)?, zeroed::<f32>(ROWS.min(outputs) * inputs)?);
        for (first, blocks) in (0..).step_by(ROWS).zip(blocks.chunks_mut(ROWS * row_bytes)) {
            let rows = blocks.len() / row_bytes;
            dequantize(view.narrowed(0, first..first + rows)?, &mut wide[..rows * inputs])?;
            quantize_blocks(format, &wide[..rows * inputs], blocks)?;
        }
        Ok(Linear::new(Weights::new(format, &blocks, view.shape())?)?)
    }
}
