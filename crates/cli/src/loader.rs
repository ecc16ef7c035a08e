//! Reading linear layers, and quantising them on the way.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, cast_slice};
use clap::{Args, ValueEnum};
use tilewise_flash_core::Scoring;
use tilewise_primitives::{
    BlockFormat, DynView, FloatType, Linear, PackedMatrix, Rounding, WeightType, Weights, bf16,
    dequantize, quantize_blocks,
};

use crate::files::{Tensors, zeroed};

/// The flags that trade accuracy for speed in linear layers.
#[derive(Args, Clone, Copy)]
pub(crate) struct Quantization {
    /// Quantise float weights to this type as they load
    #[arg(long, default_value = "stored", ignore_case = true)]
    pub(crate) weights: Precision,
    /// How activations are rounded before they are multiplied by weights
    #[arg(long, default_value = "auto")]
    pub(crate) activations: Activations,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Precision {
    /// As the model stores them
    Stored,
    /// 16-bit floats, to go with --activations bf16
    Bf16,
    /// 8-bit integers with a scale for each output
    Int8,
    /// 8-bit blocks
    #[value(name = "q8_0")]
    Q8,
    /// 4-bit blocks, with a decoder's embedding and output layer in q8_0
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
            Self::Stored | Self::Bf16 | Self::Int8 => None,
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
    /// Rounded to 8 bits for int8 weights too, which speeds up prompts. Float weights are refused
    Int8,
}

impl Activations {
    /// Attention's default scoring, with this rounding.
    pub(crate) fn scoring(self) -> Scoring<'static> {
        if self == Self::Bf16 { Scoring::new().round_to_bf16() } else { Scoring::new() }
    }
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

    /// A loader that does not quantise. Its float layers are exempt from `--activations int8`.
    pub(crate) fn as_stored(&self) -> Self {
        let activations = match self.activations {
            Activations::Int8 => Activations::Auto,
            other => other,
        };
        Self::new(self.weights, Precision::Stored, activations)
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
        let layer = match weights.weight_type() {
            _ if self.precision == Precision::Stored => Linear::new(weights)?,
            WeightType::Blocks(format) => {
                bail!("{name}.weight is already {format}, so --weights can only be stored")
            }
            _ => self
                .quantized(weights)
                .with_context(|| format!("cannot load {name}.weight as --weights says"))?,
        };
        let has_integers = weights.blocks().is_some()
            || !matches!(self.precision, Precision::Stored | Precision::Bf16);
        Ok(match self.activations {
            Activations::Bf16 => layer.with_rounding(Rounding::Bf16)?,
            Activations::Int8 if self.precision == Precision::Int8 => {
                layer.with_rounding(Rounding::I8)?
            }
            Activations::Auto | Activations::Int8 if has_integers => layer,
            Activations::Int8 => {
                bail!("{name}.weight is floats, but --activations int8 needs quantised --weights")
            }
            Activations::Auto | Activations::F32 => layer.with_f32_activations(),
        })
    }

    fn quantized(&self, weights: Weights<'_>) -> Result<Linear> {
        let view = weights.floats().context("it is not floats")?;
        let inputs = view.shape()[1];
        if let Some(format) = self.precision.block_format(inputs) {
            let row_bytes = format.size_bytes(inputs)?;
            let blocks = convert_rows(view, row_bytes, |x, out| quantize_blocks(format, x, out))?;
            Ok(Linear::new(Weights::new(format, &blocks, view.shape())?)?)
        } else if self.precision == Precision::Bf16 {
            let bits = convert_rows(view, inputs, |x, out: &mut [u16]| {
                out.iter_mut().zip(x).for_each(|(out, &x)| *out = bf16::from_f32(x).to_bits());
                Ok(())
            })?;
            Ok(Linear::new(Weights::new(FloatType::Bf16, cast_slice(&bits), view.shape())?)?)
        } else {
            Ok(Linear::from_packed(PackedMatrix::quantized(view.transposed())?)?)
        }
    }
}

/// Widens a few rows of a matrix at a time, and has `narrow` turn each into `row_len` items.
fn convert_rows<T: Pod>(
    matrix: DynView<'_>,
    row_len: usize,
    narrow: impl Fn(&[f32], &mut [T]) -> tilewise_primitives::Result<()>,
) -> Result<Vec<T>> {
    const ROWS: usize = 256;
    let (outputs, inputs) = (matrix.shape()[0], matrix.shape()[1]);
    let (mut all, mut wide) = (zeroed(outputs * row_len)?, zeroed(ROWS.min(outputs) * inputs)?);
    for (first, out) in (0..).step_by(ROWS).zip(all.chunks_mut(ROWS * row_len)) {
        let rows = out.len() / row_len;
        dequantize(matrix.narrowed(0, first..first + rows)?, &mut wide[..rows * inputs])?;
        narrow(&wide[..rows * inputs], out)?;
    }
    Ok(all)
}
