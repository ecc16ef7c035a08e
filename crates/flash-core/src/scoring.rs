//! How a dot product becomes a score.

use tilewise_dtypes::internal::{Layout, parts, same_len};
use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_strided::Raw;
use tilewise_tile::Activations;

/// The options that may differ from layer to layer under one [`Plan`](crate::Plan).
///
/// A score is `soft_cap * tanh(scale * q·k / soft_cap) - slope * |position - key| + bias`, and the
/// mask applies last. A hidden key has no effect, even if it or its value is NaN.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Scoring<'a> {
    pub(crate) scale: Option<f32>,
    pub(crate) soft_cap: Option<f32>,
    pub(crate) slopes: Option<&'a [f32]>,
    pub(crate) sinks: Option<&'a [f32]>,
    pub(crate) mask: Option<(&'a [bool], Layout)>,
    pub(crate) bias: Option<Raw<'a>>,
    pub(crate) bias_scales: Option<&'a [f32]>,
    pub(crate) activations: Activations,
}

impl<'a> Scoring<'a> {
    /// A scale of `1 / sqrt(head_dim)`, and nothing else.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies each dot product by `scale`, which must be finite.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Squashes scores into `±cap`, which must be positive and finite.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Penalises distance, with one finite slope for each query head.
    pub fn alibi(self, slopes: &'a [f32]) -> Self {
        Self { slopes: Some(slopes), ..self }
    }

    /// Adds one more score to each query head's softmax, with no value.
    pub fn sinks(self, sinks: &'a [f32]) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Hides the keys where `keep` is false.
    ///
    /// It broadcasts to `[sequences, query_heads, queries, keys]`, indexed within each sequence.
    /// The last two axes may be longer than the longest sequence needs.
    pub fn mask(self, keep: View<'a, bool>) -> Self {
        Self { mask: Some(parts(&keep)), ..self }
    }

    /// Adds `bias`, shaped like a [`mask`](Self::mask). -inf hides a key; no finite value does.
    pub fn bias<T: AnyFloat>(self, bias: View<'a, T>) -> Self {
        Self { bias: Some(Raw::new(bias)), ..self }
    }

    /// Multiplies each query head's [`bias`](Self::bias) by a positive and finite factor of its own.
    /// This is ggml's form of ALiBi: one matrix of distances, and a slope for each head.
    pub fn bias_scales(self, scales: &'a [f32]) -> Self {
        Self { bias_scales: Some(scales), ..self }
    }

    /// Rounds the scaled queries, the keys, the softmax's weights and the values to bf16 before
    /// they are multiplied. Sums stay `f32`, and a row still has the same bits in any batch.
    ///
    /// AVX-512 BF16 then doubles the peak, and counts subnormals as zero. Without it, the rounded
    /// values are multiplied in `f32`, and the last bits may differ. To decode, use a bf16 cache:
    /// any other is converted on every read.
    pub fn round_to_bf16(self) -> Self {
        Self { activations: Activations::BothBf16, ..self }
    }

    pub(crate) fn scale_for(&self, head_dim: usize) -> f32 {
        self.scale.unwrap_or((1.0 / (head_dim as f64).sqrt()) as f32)
    }

    /// A checked copy, with the mask and the bias broadcast to at least `shape`.
    pub(crate) fn resolve(mut self, shape: [usize; 4]) -> Result<Self> {
        if let Some(scale) = self.scale {
            ensure!(scale.is_finite(), Parameter, "scale is {scale}, but it must be finite");
        }
        if let Some(cap) = self.soft_cap {
            ensure!(
                cap.is_normal() && cap > 0.0,
                Parameter,
                "soft_cap is {cap}, but it must be positive and finite"
            );
        }
        for (argument, per_head) in
            [("alibi", self.slopes), ("sinks", self.sinks), ("bias_scales", self.bias_scales)]
        {
            same_len(argument, per_head.map_or(shape[1], <[f32]>::len), shape[1])?;
        }
        for (head, slope) in self.slopes.unwrap_or_default().iter().enumerate() {
            ensure!(
                slope.is_finite(),
                Parameter,
                "alibi[{head}] is {slope}, but it must be finite"
            );
        }
        for (head, &scale) in self.bias_scales.unwrap_or_default().iter().enumerate() {
            ensure!(
                scale > 0.0 && scale.is_finite(),
                Parameter,
                "bias_scales[{head}] is {scale}, but it must be positive and finite"
            );
        }
        let mask = self.mask.as_mut().map(|(_, layout)| ("mask", layout));
        for (argument, layout) in
            mask.into_iter().chain(self.bias.as_mut().map(|bias| ("bias", &mut bias.layout)))
        {
            let mut padded = shape;
            for (needed, &given) in padded.iter_mut().rev().zip(layout.shape().iter().rev()).take(2)
            {
                *needed = given.max(*needed);
            }
            *layout = layout.broadcast(argument, &padded)?;
        }
        Ok(self)
    }
}
