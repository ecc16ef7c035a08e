//! What a GGUF file's metadata says about a Llama model. Defaults are llama.cpp's.

use anyhow::{Result, ensure};
use serde_json::json;
use tilewise_primitives::Rotary;

use super::{MAX_HEAD_DIM, Settings};
use crate::files::{Config, Weights};
use crate::linear::Biases;
use crate::llama::names;

const FREQUENCY_DIVISORS: &str = "rope_freqs.weight";

pub(super) fn check_architecture(metadata: &Config) -> Result<()> {
    metadata.require::<String>("general.architecture")?;
    metadata.only("general.architecture", &[json!("llama")])?;
    metadata.only("general.type", &[json!("model")])
}

pub(super) fn read(metadata: &Config, weights: &Weights) -> Result<Settings> {
    for (key, implemented) in [
        ("llama.expert_count", json!(0)),
        ("llama.attention.causal", json!(true)),
        ("llama.attention.scale", json!(0)),
        ("llama.attention.clamp_kqv", json!(0)),
        ("llama.attention.max_alibi_bias", json!(0)),
        ("llama.attn_logit_softcapping", json!(0)),
        ("llama.final_logit_softcapping", json!(0)),
        ("llama.rope.scaling.attn_factor", json!(1)),
        ("llama.rope.scaling.alpha", json!(0)),
    ] {
        metadata.only(key, &[implemented])?;
    }
    let max_positions = metadata.size("llama.context_length", None)?;
    let window: Option<usize> = metadata.get("llama.attention.sliding_window")?;
    if window.is_some_and(|window| (1..max_positions).contains(&window)) {
        metadata.only("llama.attention.sliding_window", &[])?;
    }

    let hidden = metadata.size("llama.embedding_length", None)?;
    let heads = metadata.size("llama.attention.head_count", None)?;
    let kv_heads = metadata.size("llama.attention.head_count_kv", Some(heads))?;
    let head_dim = metadata.size("llama.attention.key_length", Some(hidden / heads))?;
    metadata.only("llama.attention.value_length", &[json!(head_dim)])?;
    ensure!(
        head_dim <= MAX_HEAD_DIM,
        "a head's size is {head_dim}, but the limit is {MAX_HEAD_DIM}"
    );
    ensure!(
        heads % kv_heads == 0,
        "llama.attention.head_count_kv is {kv_heads}, which does not divide the {heads} heads"
    );
    let tokens = metadata.require::<Vec<serde::de::IgnoredAny>>("tokenizer.ggml.tokens")?.len();
    Ok(Settings {
        names: &names::GGUF,
        layers: metadata.size("llama.block_count", None)?,
        intermediate: metadata.size("llama.feed_forward_length", None)?,
        vocabulary: metadata.size("llama.vocab_size", Some(tokens))?,
        epsilon: metadata.require("llama.attention.layer_norm_rms_epsilon")?,
        tied: !weights.contains("output.weight"),
        attention_biases: Biases::WherePresent,
        mlp_biases: Biases::WherePresent,
        rotary: rotary(metadata, weights, head_dim)?,
        hidden,
        heads,
        kv_heads,
        head_dim,
        max_positions,
    })
}

/// The converter reorders the rows of Q and K so that neighbours are rotated together.
fn rotary(metadata: &Config, weights: &Weights, head_dim: usize) -> Result<Rotary> {
    let dims = metadata.size("llama.rope.dimension_count", Some(head_dim))?;
    ensure!(dims <= head_dim, "llama.rope.dimension_count is {dims}, but a head has {head_dim}");
    let plain = Rotary::new(dims, metadata.get("llama.rope.freq_base")?.unwrap_or(10_000.0))?;

    metadata.only("llama.rope.scaling.type", &[json!("none"), json!("linear")])?;
    let is_scaled =
        metadata.get::<String>("llama.rope.scaling.type")?.is_none_or(|kind| kind != "none");
    let factor =
        metadata.get("llama.rope.scaling.factor")?.or(metadata.get("llama.rope.scale_linear")?);
    let factor: f64 = factor.filter(|&factor| is_scaled && factor != 0.0).unwrap_or(1.0);
    let divisors = if weights.contains(FREQUENCY_DIVISORS) {
        weights.vector(FREQUENCY_DIVISORS, dims / 2)?
    } else {
        vec![1.0; dims / 2]
    };
    let scaled = plain.frequencies().iter().zip(divisors).map(|(f, by)| f / f64::from(by) / factor);
    Ok(Rotary::from_frequencies(scaled.collect())?.interleaved())
}
