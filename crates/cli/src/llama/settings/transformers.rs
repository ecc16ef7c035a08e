//! What `config.json` says about a Llama model.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tilewise_primitives::Rotary;

use super::{MAX_HEAD_DIM, Settings};
use crate::files::{Config, ModelFiles};
use crate::linear::Biases;
use crate::llama::names;

/// Defaults are those of transformers' `LlamaConfig`.
pub(super) fn read(files: &ModelFiles) -> Result<Settings> {
    let config = files.config("config.json")?;
    config.only("model_type", &[json!("llama")])?;
    config.only("architectures", &[json!(["LlamaForCausalLM"]), json!(["LLaMAForCausalLM"])])?;
    ensure!(
        config.section("model_type").or(config.section("architectures")).is_some(),
        "config.json has no model_type"
    );
    config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    config.only("rope_interleaved", &[json!(false)])?;
    config.only("is_causal", &[json!(true)])?;
    config.only("attention_chunk_size", &[])?;
    files.refuse_other_weights(&config)?;
    let max_positions = config.size("max_position_embeddings", Some(2048))?;
    if config.get("use_sliding_window")? != Some(false)
        && config.get("sliding_window")?.is_some_and(|window: usize| window < max_positions)
    {
        config.only("sliding_window", &[])?;
    }

    let hidden = config.size("hidden_size", None)?;
    let heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(heads))?;
    let head_dim = config.size("head_dim", Some(hidden / heads))?;
    ensure!(head_dim <= MAX_HEAD_DIM, "head_dim is {head_dim}, but the limit is {MAX_HEAD_DIM}");
    ensure!(
        heads % kv_heads == 0,
        "num_key_value_heads is {kv_heads}, which does not divide the {heads} attention heads"
    );
    let biases = |key| {
        config.get(key).map(|flag| if flag == Some(true) { Biases::All } else { Biases::None })
    };
    Ok(Settings {
        names: &names::TRANSFORMERS,
        layers: config.size("num_hidden_layers", None)?,
        intermediate: config.size("intermediate_size", None)?,
        vocabulary: config.size("vocab_size", None)?,
        epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        tied: config.get("tie_word_embeddings")?.unwrap_or(false),
        attention_biases: biases("attention_bias")?,
        mlp_biases: biases("mlp_bias")?,
        rotary: rotary(&config, head_dim, max_positions)?,
        hidden,
        heads,
        kv_heads,
        head_dim,
        max_positions,
    })
}

/// Older files have `rope_theta` and `rope_scaling`; newer ones put both in `rope_parameters`. A
/// `rope_scaling` that is not empty replaces `rope_parameters` whole.
fn rotary(config: &Config, head_dim: usize, max_positions: usize) -> Result<Rotary> {
    let older = config.section("rope_scaling").filter(|section| section.has_keys_under(""));
    let scaling = older.or(config.section("rope_parameters")).unwrap_or_default();
    scaling.only("full_attention", &[])?;
    for section in [&scaling, config] {
        section.only("partial_rotary_factor", &[json!(1)])?;
    }
    let base = scaling.get("rope_theta")?.or(config.get("rope_theta")?);
    let plain = Rotary::new(head_dim, base.unwrap_or(10_000.0))?;
    let frequencies = plain.frequencies().iter();
    let scaled = match scaling.get::<String>("rope_type")?.or(scaling.get("type")?).as_deref() {
        None | Some("default") => return Ok(plain),
        Some("linear") => {
            let factor: f64 = scaling.require("factor")?;
            frequencies.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            const CONTEXT: &str = "original_max_position_embeddings";
            let factor: f64 = scaling.require("factor")?;
            let low: f64 = scaling.require("low_freq_factor")?;
            let high: f64 = scaling.require("high_freq_factor")?;
            let context = config.get(CONTEXT)?.or(scaling.get(CONTEXT)?);
            let context = context.unwrap_or(max_positions as f64);
            ensure!(low <= high, "low_freq_factor is {low}, which is above high_freq_factor");
            let blend = |frequency: &f64| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            frequencies.map(blend).collect()
        }
        Some(other) => bail!(
            "rope_type in config.json is {other:?}, which is not implemented (only default, linear and llama3 are)"
        ),
    };
    Ok(Rotary::from_frequencies(scaled)?)
}
