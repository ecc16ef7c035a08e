//! What a GGUF file's metadata says about a decoder. Defaults are llama.cpp's.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tilewise_primitives::{Rotary, Yarn};

use super::Family::{self, *};
use super::{
    DeltaSizes, Experts, Reach, Settings, all_but_every, chosen_experts, count, gguf_keys,
    kv_heads, positive, scaled_positions,
};
use crate::decoder::names;
use crate::files::{Config, ModelFiles, Tensors};
use crate::loader::Biases;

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
    gguf_keys::refuse_unknown(metadata, architecture)?;
    model.refuse_unimplemented()?;
    let weights = files.weights()?;
    let key = |name| model.key(name);

    // The last blocks may be a head that drafts tokens, which plain decoding does not use.
    let blocks = count(metadata, &key("block_count"), None)?;
    let drafting: usize = metadata.get(&key("nextn_predict_layers"))?.unwrap_or(0);
    ensure!(drafting < blocks, "nextn_predict_layers is {drafting}, but there are {blocks} blocks");
    let layers = blocks - drafting;
    (layers..blocks).for_each(|block| weights.skip(&format!("blk.{block}.")));
    let hidden = metadata.size(&key("embedding_length"), None)?;
    let heads = metadata.size(&key("attention.head_count"), None)?;
    let intermediate =
        metadata.size(&key("feed_forward_length"), (family == Qwen3_5Moe).then_some(1))?;
    let max_positions = metadata.size(&key("context_length"), None)?;
    let head_dim = count(metadata, &key("attention.key_length"), Some(hidden / heads))?;
    for name in ["attention.value_length", "attention.key_length_swa", "attention.value_length_swa"]
    {
        metadata.only(&key(name), &[json!(head_dim)])?;
    }
    metadata.only(&key("embedding_length_out"), &[json!(0), json!(hidden)])?;
    let tokens = metadata.require::<Vec<serde::de::IgnoredAny>>("tokenizer.ggml.tokens")?.len();

    let [global, local] = model.rotaries(weights, head_dim, max_positions)?;
    let window = model.window()?;
    let mut reaches = vec![Reach { left: None, rotary: global }];
    reaches.extend(window.map(|window| Reach { left: Some(window - 1), rotary: local }));
    let are_local =
        if window.is_some() { model.local_layers(layers)? } else { vec![false; layers] };

    // The file does not record this scale, so the 27B models are known by their layers.
    let is_27b = matches!((family, layers), (Gemma2, 46) | (Gemma3, 62));
    let cap = |name, is_read: bool, of_gemma_2: f32| match metadata.get(&key(name))? {
        _ if !is_read => Ok(None),
        Some(0.0) => Ok(None),
        _ => positive(metadata, &key(name), (family == Gemma2).then_some(of_gemma_2)),
    };
    Ok(Settings {
        names: if family.is_hybrid() { &names::GGUF_QWEN_3_5 } else { &names::GGUF },
        delta_net: family.is_hybrid().then(|| model.delta_sizes()).transpose()?,
        are_recurrent: if family.is_hybrid() {
            model.recurrent_layers(blocks)?
        } else {
            Vec::new()
        },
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
        score_cap: cap("attn_logit_softcapping", family == Gemma2, 50.0)?,
        logit_cap: cap("final_logit_softcapping", family.is_gemma(), 30.0)?,
        reach_of_layer: are_local.into_iter().map(usize::from).collect(),
        experts: vec![
            family.has_experts().then(|| model.experts(intermediate)).transpose()?;
            layers
        ],
        family,
        layers,
        hidden,
        intermediate,
        heads,
        head_dim,
        max_positions: model.scaled_positions(max_positions)?,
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
        let only = |name, neutral: &[_]| self.metadata.only(&self.key(name), neutral);
        only("attention.causal", &[json!(true)])?;
        if !self.family.is_hybrid() {
            only("nextn_predict_layers", &[json!(0)])?;
        }
        only("expert_group_count", &[json!(0), json!(1)])?;
        only("rope.scaling.attn_factor", &[json!(1)])?;
        if self.family.has_experts() { Ok(()) } else { only("expert_count", &[json!(0)]) }
    }

    /// The keys that a local layer sees. llama.cpp gives only a Gemma such layers.
    fn window(&self) -> Result<Option<usize>> {
        let key = &self.key("attention.sliding_window");
        let window = self.metadata.get(key)?.or((self.family == Gemma2).then_some(4096));
        Ok(window.filter(|&window| window > 0 && self.family.is_gemma()))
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
        let shared =
            || metadata.size(&self.key("expert_shared_feed_forward_length"), Some(intermediate));
        let shared_width = self.family.is_hybrid().then(shared).transpose()?;
        Ok(Experts { count, chosen, width, renormalizes, shared_width })
    }

    fn delta_sizes(&self) -> Result<DeltaSizes> {
        let keys = ["group_count", "time_step_rank", "state_size", "state_size", "conv_kernel"]
            .map(|name| self.key(&format!("ssm.{name}")));
        let sizes =
            DeltaSizes::read(self.metadata, keys.each_ref().map(|key| (&**key, None)), true)?;
        self.metadata.only(&self.key("ssm.inner_size"), &[json!(sizes.heads * sizes.value_dim)])?;
        Ok(sizes)
    }

    fn recurrent_layers(&self, blocks: usize) -> Result<Vec<bool>> {
        let key = &self.key("attention.recurrent_layers");
        let Some(flags) = self.metadata.get::<Vec<bool>>(key)? else {
            return Ok(all_but_every(
                self.metadata.size(&self.key("full_attention_interval"), Some(4))?,
                blocks,
            ));
        };
        ensure!(flags.len() == blocks, "{key} has {} entries, for {blocks} blocks", flags.len());
        Ok(flags)
    }

    /// The embeddings of global layers, and of local ones.
    fn rotaries(
        &self,
        weights: &Tensors,
        head_dim: usize,
        max_positions: usize,
    ) -> Result<[Rotary; 2]> {
        let Self { metadata, family, .. } = *self;
        let key = &self.key("rope.dimension_count");
        let dims = metadata.size(key, Some(head_dim))?;
        ensure!(dims <= head_dim, "{key} is {dims}, but a head has {head_dim}");
        metadata.only(&self.key("rope.dimension_count_swa"), &[json!(dims)])?;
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
        let Scaling { is_yarn, factor, trained } = self.scaling(max_positions)?;
        Ok(match is_yarn {
            true => Rotary::yarn(dims, base, Yarn::new(factor, trained))?,
            false => Rotary::linear(dims, base, factor)?,
        })
    }

    fn scaled_positions(&self, stated: usize) -> Result<usize> {
        let Scaling { factor, trained, .. } = self.scaling(stated)?;
        Ok(scaled_positions(self.family, stated, trained, factor))
    }

    fn scaling(&self, max_positions: usize) -> Result<Scaling> {
        let Self { metadata, .. } = self;
        let key = &self.key("rope.scaling.type");
        metadata.only(key, &[json!("none"), json!("linear"), json!("yarn")])?;
        let kind: String = metadata.get(key)?.unwrap_or_default();
        let factor = metadata.get(&self.key("rope.scaling.factor"))?;
        let factor = factor.or(metadata.get(&self.key("rope.scale_linear"))?);
        let trained = metadata.get(&self.key("rope.scaling.original_context_length"))?;
        Ok(Scaling {
            is_yarn: kind == "yarn",
            factor: factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0),
            trained: trained.filter(|&trained| trained > 0).unwrap_or(max_positions),
        })
    }
}

/// Linear scaling, or YaRN.
struct Scaling {
    is_yarn: bool,
    factor: f64,
    /// The positions before scaling.
    trained: usize,
}
