//! The Llama decoder, and its weights.

#[cfg(test)]
mod divergence;
mod names;
mod session;
mod settings;

use anyhow::Result;
use names::Names;
pub(crate) use session::Session;
pub(crate) use settings::Settings;
use tilewise_flash_core::Scoring;

use crate::files::Weights;
use crate::linear::{Activations, Biases, Linear, Loader, Precision};

pub(crate) struct Llama {
    pub(crate) settings: Settings,
    embedding: Linear,
    layers: Vec<Layer>,
    final_norm: Vec<f32>,
    /// `None` if it is the embedding.
    head: Option<Linear>,
    scoring: Scoring<'static>,
}

struct Layer {
    attention_norm: Vec<f32>,
    qkv: Linear,
    attention_out: Linear,
    mlp_norm: Vec<f32>,
    gate_and_up: Linear,
    down: Linear,
}

impl Llama {
    pub(crate) fn load(
        settings: Settings,
        weights: &Weights,
        precision: Precision,
        activations: Activations,
    ) -> Result<Self> {
        let Settings { names, hidden, intermediate, heads, kv_heads, head_dim, .. } = settings;
        // The largest tensors come first, while there is room to hold them twice.
        let of_vocabulary = |name| {
            let loader = Loader::new(weights, precision.of_vocabulary(), activations);
            loader.load("", &[(name, settings.vocabulary)], hidden, Biases::None)
        };
        let [embedding, head] = vocabulary_tensors(names, settings.tied, weights)?;
        let head = (head != embedding).then(|| of_vocabulary(head)).transpose()?;
        let embedding = of_vocabulary(embedding)?;

        let loader = Loader::new(weights, precision, activations);
        let queries = heads * head_dim;
        let keys = kv_heads * head_dim;
        let [q, k, v] = names.qkv;
        let [gate, up] = names.gate_and_up;
        let load_layer = |layer| {
            let prefix = format!("{}.{layer}.", names.layers);
            let norm = |name| weights.vector(&format!("{prefix}{name}.weight"), hidden);
            let attention = |layers: &[_], inputs| {
                loader.load(&prefix, layers, inputs, settings.attention_biases)
            };
            let mlp =
                |layers: &[_], inputs| loader.load(&prefix, layers, inputs, settings.mlp_biases);
            Ok(Layer {
                attention_norm: norm(names.attention_norm)?,
                qkv: attention(&[(q, queries), (k, keys), (v, keys)], hidden)?,
                attention_out: attention(&[(names.attention_out, hidden)], queries)?,
                mlp_norm: norm(names.mlp_norm)?,
                gate_and_up: mlp(&[(gate, intermediate), (up, intermediate)], hidden)?,
                down: mlp(&[(names.down, hidden)], intermediate)?,
            })
        };
        let layers = (0..settings.layers).map(load_layer).collect::<Result<_>>()?;
        let final_norm = weights.vector(&format!("{}.weight", names.final_norm), hidden)?;
        weights.check_all_read()?;
        let scoring = match activations {
            Activations::Bf16 => Scoring::new().round_to_bf16(),
            Activations::Auto | Activations::F32 => Scoring::new(),
        };
        Ok(Self { settings, embedding, layers, final_norm, head, scoring })
    }
}

/// The tensors that serve as the embedding and as the output layer. As in transformers, either of
/// two tied ones stands for the other, and two that differ are not tied.
fn vocabulary_tensors(names: &Names, tied: bool, weights: &Weights) -> Result<[&'static str; 2]> {
    let [embedding, head] = [names.embedding, names.head].map(|name| format!("{name}.weight"));
    Ok(if tied && (!weights.contains(&head) || weights.are_same([&embedding, &head])?) {
        [names.embedding; 2]
    } else if tied && !weights.contains(&embedding) {
        [names.head; 2]
    } else {
        [names.embedding, names.head]
    })
}
