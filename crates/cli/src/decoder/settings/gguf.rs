//! What a GGUF file's metadata says about a decoder. Defaults are llama.cpp's.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tilewise_primitives::{Rotary, Yarn};

use super::Family::{self, *};
use super::{Experts, Reach, Settings, all_but_every, chosen_experts, count, kv_heads, positive};
use crate::decoder::names;
use crate::files::{Config, ModelFiles, Weights};
use crate::linear::Biases;

const FREQUENCY_DIVISORS: &str = "rope_freqs.weight";

/// The metadata, whose keys start with the architecture's name.
struct Model<'a> {
    metadata: &'a Config,
    architecture: &'static str,
    family: Family,
}

pub(super) fn read(metadata: &Config, files: &ModelFiles) -> Result<Settings> {
    let (architecture, family) = Family::of_gguf(metadata)?;
    let model = Model { metadata, architecture, family };
    model.refuse_unimplemented()?;
    let weights = files.weights()?;
    let key = |name| model.key(name);

    let layers = count(metadata, &key("block_count"), None)?;
    let hidden = metadata.size(&key("embedding_length"), None)?;
    let heads = metadata.size(&key("attention.head_count"), None)?;
    let intermediate = metadata.size(&key("feed_forward_length"), None)?;
    let max_positions = metadata.size(&key("context_length"), None)?;
    let head_dim = count(metadata, &key("attention.key_length"), Some(hidden / heads))?;
    metadata.only(&key("attention.value_length"), &[json!(head_dim)])?;
    let tokens = metadata.require::<Vec<serde::de::IgnoredAny>>("tokenizer.ggml.tokens")?.len();

    let [global, local] = model.rotaries(weights, head_dim, max_positions)?;
    let window = model.window(max_positions)?;
    let mut reaches = vec![Reach { left: None, rotary: global }];
    reaches.extend(window.map(|window| Reach { left: Some(window - 1), rotary: local }));
    let are_local =
        if window.is_some() { model.local_layers(layers)? } else { vec![false; layers] };

    // The file does not record this scale, so the 27B models are known by their layers.
    let is_27b = matches!((family, layers), (Gemma2, 46) | (Gemma3, 62));
    let cap = |name, of_gemma_2: f32| match metadata.get(&key(name))? {
        Some(0.0) => Ok(None),
        _ => positive(metadata, &key(name), (family == Gemma2).then_some(of_gemma_2)),
    };
    Ok(Settings {
        names: &names::GGUF,
        kv_heads: kv_heads(metadata, &key("attention.head_count_kv"), heads, heads)?,
        vocabulary: metadata.size(&key("vocab_size"), Some(tokens))?,
        tied: !weights.contains("output.weight"),
        qkv_biases: Biases::WherePresent,
        attention_out_biases: Biases::WherePresent,
        mlp_biases: Biases::WherePresent,
        epsilon: metadata.require(&key("attention.layer_norm_rms_epsilon"))?,
        // The converter has added it.
        norms_add_one: false,
        score_scale: is_27b.then(|| ((hidden / heads) as f32).powf(-0.5)),
        score_cap: cap("attn_logit_softcapping", 50.0)?,
        logit_cap: cap("final_logit_softcapping", 30.0)?,
        reach_of_layer: are_local.into_iter().map(usize::from).collect(),
        experts: vec![
            (family == Qwen3Moe).then(|| model.experts(intermediate)).transpose()?;
            layers
        ],
        family,
        layers,
        hidden,
        intermediate,
        heads,
        head_dim,
        max_positions,
        reaches,
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a period, or a flag for each layer")]
enum Pattern {
    Period(usize),
    Flags(Vec<bool>),
}

impl Model<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn refuse_unimplemented(&self) -> Result<()> {
        let family = self.family;
        for (name, neutral, is_implemented) in [
            ("attention.causal", json!(true), false),
            ("attention.scale", json!(0), false),
            ("attention.clamp_kqv", json!(0), false),
            ("attention.max_alibi_bias", json!(0), false),
            ("attn_logit_softcapping", json!(0), family == Gemma2),
            ("final_logit_softcapping", json!(0), family.is_gemma()),
            ("expert_count", json!(0), family == Qwen3Moe),
            ("expert_gating_func", json!(1), false),
            ("expert_group_count", json!(1), false),
            ("expert_weights_scale", json!(1), false),
            ("rope.scaling.alpha", json!(0), false),
            ("rope.scaling.attn_factor", json!(1), false),
            // The converter writes these, and llama.cpp does not read them for these families.
            ("rope.scaling.yarn_attn_factor", json!(null), false),
            ("rope.scaling.yarn_beta_fast", json!(32), false),
            ("rope.scaling.yarn_beta_slow", json!(1), false),
            ("rope.scaling.yarn_ext_factor", json!(1), false),
            ("rope.scaling.yarn_log_multiplier", json!(0), false),
        ] {
            if !is_implemented {
                self.metadata.only(&self.key(name), &[neutral])?;
            }
        }
        Ok(())
    }

    /// The keys that a local layer sees, if there are such layers.
    fn window(&self, max_positions: usize) -> Result<Option<usize>> {
        let key = &self.key("attention.sliding_window");
        let window = self.metadata.get(key)?.or((self.family == Gemma2).then_some(4096));
        let window = window.filter(|&window| window > 0);
        if !self.family.is_gemma() && window.is_some_and(|window| window < max_positions) {
            self.metadata.only(key, &[])?;
        }
        Ok(window.filter(|_| self.family.is_gemma()))
    }

    fn local_layers(&self, layers: usize) -> Result<Vec<bool>> {
        let key = &self.key("attention.sliding_window_pattern");
        let usual = Pattern::Period(if self.family == Gemma2 { 2 } else { 6 });
        let flags = match self.metadata.get(key)?.unwrap_or(usual) {
            Pattern::Period(period) => all_but_every(period, layers),
            Pattern::Flags(flags) => flags,
        };
        ensure!(flags.len() == layers, "{key} has {} entries, for {layers} layers", flags.len());
        Ok(flags)
    }

    fn experts(&self, intermediate: usize) -> Result<Experts> {
        let Self { metadata, .. } = self;
        let count = count(metadata, &self.key("expert_count"), None)?;
        let chosen = chosen_experts(metadata, &self.key("expert_used_count"), None, count)?;
        let width = &self.key("expert_feed_forward_length");
        let width = metadata.size(width, Some(intermediate / chosen))?;
        let renormalizes = metadata.get(&self.key("expert_weights_norm"))?.unwrap_or(true);
        Ok(Experts { count, chosen, width, renormalizes })
    }

    /// The embeddings of global layers, and of local ones.
    fn rotaries(
        &self,
        weights: &Weights,
        head_dim: usize,
        max_positions: usize,
    ) -> Result<[Rotary; 2]> {
        let Self { metadata, family, .. } = *self;
        let key = &self.key("rope.dimension_count");
        let dims = metadata.size(key, Some(head_dim))?;
        ensure!(dims <= head_dim, "{key} is {dims}, but a head has {head_dim}");
        let base = metadata.get(&self.key("rope.freq_base"))?.unwrap_or(10_000.0);
        let local_base = metadata.get(&self.key("rope.freq_base_swa"))?;

        let mut global = self.scaled(dims, base, max_positions)?;
        if weights.contains(FREQUENCY_DIVISORS) {
            let divisors = weights.vector(FREQUENCY_DIVISORS, dims / 2)?;
            let divided =
                global.frequencies().iter().zip(divisors).map(|(f, by)| f / f64::from(by));
            global =
                Rotary::from_frequencies(divided.collect())?.with_magnitude(global.magnitude())?;
        }
        let local = match family {
            Gemma3 => Rotary::new(dims, local_base.unwrap_or(10_000.0))?,
            _ => self.scaled(dims, local_base.unwrap_or(base), max_positions)?,
        };
        // The converter reorders a Llama's rows of Q and K, so that neighbours are rotated together.
        Ok([if family == Llama { global.interleaved() } else { global }, local])
    }

    fn scaled(&self, dims: usize, base: f64, max_positions: usize) -> Result<Rotary> {
        let Self { metadata, .. } = self;
        let kind = &self.key("rope.scaling.type");
        metadata.only(kind, &[json!("none"), json!("linear"), json!("yarn")])?;
        let factor = metadata.get(&self.key("rope.scaling.factor"))?;
        let factor = factor.or(metadata.get(&self.key("rope.scale_linear"))?);
        let factor: f64 = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        Ok(match metadata.get::<String>(kind)?.as_deref() {
            Some("none") => Rotary::new(dims, base)?,
            Some("yarn") => {
                let trained = &self.key("rope.scaling.original_context_length");
                let trained = metadata.size(trained, Some(max_positions))?;
                Rotary::yarn(dims, base, Yarn::new(factor, trained))?
            }
            _ => Rotary::linear(dims, base, factor)?,
        })
    }
}
