//! What `config.json` says about a decoder. Defaults are those of each family's class in transformers.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::Family::{self, *};
use super::{
    DeltaSizes, Experts, Reach, Settings, all_but_every, chosen_experts, count, kv_heads, positive,
    rotary,
};
use crate::decoder::names;
use crate::files::{Config, ModelFiles};
use crate::loader::Biases;

const DELTA_SIZES: [(&str, Option<usize>); 5] = [
    ("linear_num_key_heads", Some(16)),
    ("linear_num_value_heads", Some(32)),
    ("linear_key_head_dim", Some(128)),
    ("linear_value_head_dim", Some(128)),
    ("linear_conv_kernel_dim", Some(4)),
];

pub(super) fn read(files: &ModelFiles) -> Result<Settings> {
    let outer = &files.config("config.json")?;
    let family = Family::of_transformers(outer)?;
    files.refuse_other_weights(outer)?;
    let text_config =
        outer.section("text_config").filter(|_| family == Gemma3 || family.is_hybrid());
    let config = text_config.as_ref().unwrap_or(outer);
    refuse_unimplemented(config, family)?;

    // Gemma's published files leave out every size that has its default.
    let of_gemma = |default: usize| family.is_gemma().then_some(default);
    let hidden = config.size("hidden_size", of_gemma(2304))?;
    let heads = config.size("num_attention_heads", of_gemma(8))?;
    let layers = count(config, "num_hidden_layers", of_gemma(26))?;
    let [max_positions, usual_kv_heads, head_dim] = match family {
        Llama => [2048, heads, hidden / heads],
        Mistral => [1 << 17, 8, hidden / heads],
        Qwen2 => [1 << 15, 32, hidden / heads],
        Qwen3 => [1 << 15, 32, 128],
        Qwen3Moe => [1 << 15, 4, hidden / heads],
        Qwen3_5 => [1 << 15, 4, 256],
        Qwen3_5Moe => [1 << 15, 2, 256],
        Gemma2 => [1 << 13, 4, 256],
        Gemma3 => [1 << 17, 4, 256],
    };
    const KV_HEADS: &str = "num_key_value_heads";
    let usual_kv_heads = config.get_or(KV_HEADS, Some(usual_kv_heads))?.unwrap_or(heads);
    let max_positions = config.size("max_position_embeddings", Some(max_positions))?;
    let head_dim = count(config, "head_dim", Some(head_dim))?;

    let (window, are_local) = windows(config, family, layers, max_positions)?;
    let ([global, local], max_positions) = rotary::read(config, family, head_dim, max_positions)?;
    let mut reaches = vec![Reach { left: None, rotary: global }];
    reaches.extend(window.map(|window| Reach { left: Some(window - 1), rotary: local }));

    let biases_if = |key, is_read: bool| -> Result<_> {
        Ok(if is_read && config.get(key)? == Some(true) { Biases::All } else { Biases::None })
    };
    let attention_biases = biases_if("attention_bias", !matches!(family, Mistral | Qwen2))?;
    let gemma_number = |key, default: Option<f32>| {
        if family.is_gemma() { positive(config, key, default) } else { Ok(None) }
    };
    let of_gemma_2 = |default: f32| (family == Gemma2).then_some(default);
    Ok(Settings {
        names: match text_config {
            _ if !family.is_gemma() => &names::TRANSFORMERS,
            Some(_) => &names::TRANSFORMERS_GEMMA_WITH_VISION,
            None => &names::TRANSFORMERS_GEMMA,
        },
        intermediate: config
            .size("intermediate_size", of_gemma(9216).or((family == Qwen3_5Moe).then_some(1)))?,
        kv_heads: kv_heads(config, KV_HEADS, usual_kv_heads, heads)?,
        vocabulary: config
            .size("vocab_size", of_gemma(if family == Gemma2 { 256_000 } else { 262_208 }))?,
        tied: outer.get("tie_word_embeddings")?.unwrap_or(family.is_gemma()),
        qkv_biases: if family == Qwen2 { Biases::All } else { attention_biases },
        attention_out_biases: attention_biases,
        mlp_biases: biases_if("mlp_bias", family == Llama)?,
        epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        norms_add_one: family.is_gemma() || family.is_hybrid(),
        score_scale: gemma_number("query_pre_attn_scalar", Some(256.0))?.map(|x| x.powf(-0.5)),
        score_cap: gemma_number("attn_logit_softcapping", of_gemma_2(50.0))?,
        logit_cap: gemma_number("final_logit_softcapping", of_gemma_2(30.0))?,
        reach_of_layer: are_local.into_iter().map(usize::from).collect(),
        experts: if family.has_experts() {
            experts(config, family, layers)?
        } else {
            vec![None; layers]
        },
        delta_net: family
            .is_hybrid()
            .then(|| DeltaSizes::read(config, DELTA_SIZES, false))
            .transpose()?,
        are_recurrent: if family.is_hybrid() {
            recurrent_layers(config, layers)?
        } else {
            Vec::new()
        },
        family,
        layers,
        hidden,
        heads,
        head_dim,
        max_positions,
        reaches,
    })
}

fn refuse_unimplemented(config: &Config, family: Family) -> Result<()> {
    if family.is_gemma() {
        config.only("hidden_activation", &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?;
    } else {
        config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    }
    if family == Gemma3 {
        // transformers reads it and does not apply it, so a model that sets it is ambiguous.
        config.only("attn_logit_softcapping", &[])?;
    }
    config.only("attn_output_gate", &[json!(family.gates_attention())])?;
    config.only("rope_interleaved", &[json!(false)])?;
    config.only("is_causal", &[json!(true)])?;
    config.only("use_bidirectional_attention", &[json!(false)])?;
    config.only("attention_chunk_size", &[])?;
    config.only("dual_chunk_attention_config", &[])?;
    config.only("per_layer_config", &[json!({})])
}

#[derive(Deserialize, PartialEq)]
enum LayerType {
    #[serde(rename = "full_attention")]
    Global,
    #[serde(rename = "sliding_attention")]
    Local,
}

/// Which layers are local and, if any is, the keys that it sees.
fn windows(
    config: &Config,
    family: Family,
    layers: usize,
    max_positions: usize,
) -> Result<(Option<usize>, Vec<bool>)> {
    const KEY: &str = "sliding_window";
    let is_switched_on: Option<bool> = config.get("use_sliding_window")?;
    let window = match family {
        Llama => {
            if is_switched_on != Some(false)
                && config.get(KEY)?.is_some_and(|window: usize| window < max_positions)
            {
                config.only(KEY, &[])?;
            }
            return Ok((None, vec![false; layers]));
        }
        Qwen3_5 | Qwen3_5Moe => return Ok((None, vec![false; layers])),
        Qwen2 | Qwen3 | Qwen3Moe if is_switched_on != Some(true) => None,
        _ => config.get_or(KEY, Some(4096_usize))?,
    };
    let listed: Option<Vec<LayerType>> = config.get("layer_types")?;
    let are_local = match (listed, family) {
        (_, Qwen3Moe | Qwen3_5 | Qwen3_5Moe) | (None, Llama | Mistral) => {
            vec![window.is_some(); layers]
        }
        (Some(types), _) => types.into_iter().map(|kind| kind == LayerType::Local).collect(),
        (None, Qwen2 | Qwen3) => {
            let first: usize = config.get("max_window_layers")?.unwrap_or(28);
            (0..layers).map(|layer| window.is_some() && layer >= first).collect()
        }
        (None, Gemma2) => all_but_every(2, layers),
        (None, Gemma3) => all_but_every(config.size("sliding_window_pattern", Some(6))?, layers),
    };
    let listed = are_local.len();
    ensure!(listed == layers, "layer_types has {listed} entries, but there are {layers} layers");
    if !are_local.contains(&true) {
        return Ok((None, are_local));
    }
    let window = window.context("some layers are local, but no sliding_window is in use")?;
    Ok((Some(config.size(KEY, Some(window))?), are_local))
}

#[derive(Deserialize, PartialEq)]
enum HybridLayerType {
    #[serde(rename = "full_attention")]
    Softmax,
    #[serde(rename = "linear_attention")]
    Linear,
}

fn recurrent_layers(config: &Config, layers: usize) -> Result<Vec<bool>> {
    let Some(types) = config.get::<Vec<HybridLayerType>>("layer_types")? else {
        return Ok(all_but_every(config.size("full_attention_interval", Some(4))?, layers));
    };
    ensure!(
        types.len() == layers,
        "layer_types has {} entries, but there are {layers} layers",
        types.len()
    );
    Ok(types.into_iter().map(|kind| kind == HybridLayerType::Linear).collect())
}

fn experts(config: &Config, family: Family, layers: usize) -> Result<Vec<Option<Experts>>> {
    const NEWER: &str = "num_local_experts";
    let key = if config.section(NEWER).is_some() { NEWER } else { "num_experts" };
    let is_hybrid = family.is_hybrid();
    let count = count(config, key, Some(if is_hybrid { 256 } else { 128 }))?;
    let experts = Experts {
        count,
        chosen: chosen_experts(config, "num_experts_per_tok", Some(8), count)?,
        width: config.size("moe_intermediate_size", Some(if is_hybrid { 512 } else { 768 }))?,
        renormalizes: is_hybrid || config.get("norm_topk_prob")?.unwrap_or(false),
        shared_width: is_hybrid
            .then(|| config.size("shared_expert_intermediate_size", Some(512)))
            .transpose()?,
    };
    if is_hybrid {
        return Ok(vec![Some(experts); layers]);
    }
    let dense = all_but_every(config.size("decoder_sparse_step", Some(1))?, layers);
    let mut each = Vec::from_iter(dense.into_iter().map(|is_dense| (!is_dense).then_some(experts)));
    for layer in config.get::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default() {
        each.get_mut(layer).map(Option::take);
    }
    Ok(each)
}
