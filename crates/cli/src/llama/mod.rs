//! The Llama decoder, and its weights.

#[cfg(test)]
mod divergence;
mod session;
mod settings;

use anyhow::Result;
pub(crate) use session::Session;
pub(crate) use settings::Settings;

use crate::files::Weights;
use crate::linear::{Linear, Loader, Precision};

pub(crate) struct Llama {
    pub(crate) settings: Settings,
    embedding: Linear,
    layers: Vec<Layer>,
    final_norm: Vec<f32>,
    /// `None` if it is the embedding.
    head: Option<Linear>,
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
    ) -> Result<Self> {
        let Settings { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, .. } = settings;
        let plain = Loader { weights, precision, biased: false };
        let attention = Loader { biased: settings.attention_bias, ..plain };
        let mlp = Loader { biased: settings.mlp_bias, ..plain };
        // The largest tensors come first, while there is room to hold them twice.
        let embedding = plain.load("model.", &[("embed_tokens", vocabulary)], hidden)?;
        let head = (!settings.tied)
            .then(|| plain.load("", &[("lm_head", vocabulary)], hidden))
            .transpose()?;
        let load_layer = |layer| {
            let prefix = format!("model.layers.{layer}.");
            let queries = heads * head_dim;
            let keys = kv_heads * head_dim;
            Ok(Layer {
                attention_norm: weights
                    .vector(&format!("{prefix}input_layernorm.weight"), hidden)?,
                qkv: attention.load(
                    &prefix,
                    &[
                        ("self_attn.q_proj", queries),
                        ("self_attn.k_proj", keys),
                        ("self_attn.v_proj", keys),
                    ],
                    hidden,
                )?,
                attention_out: attention.load(&prefix, &[("self_attn.o_proj", hidden)], queries)?,
                mlp_norm: weights
                    .vector(&format!("{prefix}post_attention_layernorm.weight"), hidden)?,
                gate_and_up: mlp.load(
                    &prefix,
                    &[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)],
                    hidden,
                )?,
                down: mlp.load(&prefix, &[("mlp.down_proj", hidden)], intermediate)?,
            })
        };
        let layers = (0..settings.layers).map(load_layer).collect::<Result<_>>()?;
        Ok(Self {
            final_norm: weights.vector("model.norm.weight", hidden)?,
            settings,
            embedding,
            layers,
            head,
        })
    }
}
