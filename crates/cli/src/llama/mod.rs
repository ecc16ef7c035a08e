//! The Llama decoder.

#[cfg(test)]
mod divergence;
mod settings;

use anyhow::Result;
pub(crate) use settings::Settings;
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, SequenceId, Storage, Visibility,
};
use tilewise_primitives::{Function, Gemm, Norm, View, ViewMut, gated};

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
        let (attention, mlp) = (
            Loader { biased: settings.attention_bias, ..plain },
            Loader { biased: settings.mlp_bias, ..plain },
        );
        // The largest tensors come first, while there is room to hold them twice.
        let embedding = plain.load("model.", &[("embed_tokens", vocabulary)], hidden)?;
        let head = (!settings.tied)
            .then(|| plain.load("", &[("lm_head", vocabulary)], hidden))
            .transpose()?;
        let load_layer = |layer| {
            let (prefix, queries, keys) =
                (format!("model.layers.{layer}."), heads * head_dim, kv_heads * head_dim);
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

    /// Starts a sequence with room for `tokens`.
    pub(crate) fn start(&self, storage: Storage, tokens: usize) -> Result<Session<'_>> {
        let Settings { layers, kv_heads, head_dim, .. } = self.settings;
        let mut cache =
            KvCache::new(CacheConfig::new(layers, kv_heads, head_dim).storage(storage))?;
        let sequence = cache.create()?;
        cache.reserve(&[(sequence, tokens)])?;
        Ok(Session {
            model: self,
            cache,
            sequence,
            plan: Plan::default(),
            buffers: Buffers::default(),
        })
    }
}

/// One sequence on its way through a model.
pub(crate) struct Session<'a> {
    model: &'a Llama,
    cache: KvCache,
    sequence: SequenceId,
    plan: Plan,
    buffers: Buffers,
}

#[derive(Default)]
struct Buffers {
    positions: Vec<usize>,
    stream: Vec<f32>,
    normed: Vec<f32>,
    projected: Vec<f32>,
    mixed: Vec<f32>,
    logits: Vec<f32>,
}

/// The first `len` elements. A buffer never shrinks, so it is not cleared again and again.
fn sized(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(len), 0.0);
    &mut buffer[..len]
}

impl Session<'_> {
    /// Takes in at least one more token.
    pub(crate) fn feed(&mut self, ids: &[u32]) -> Result<()> {
        let Settings { hidden, heads, kv_heads, head_dim, .. } = self.model.settings;
        let (start, tokens) = (self.cache.positions(self.sequence)?.end, ids.len());
        self.plan.rebuild(
            Heads::new(heads, kv_heads, head_dim),
            &[Segment::new(tokens, start + tokens, Visibility::causal())],
        )?;
        self.buffers.positions.clear();
        self.buffers.positions.extend(start..start + tokens);
        self.buffers.stream.resize(tokens * hidden, 0.0);
        self.model
            .embedding
            .matrix
            .gather_columns(ids, ViewMut::new(&mut self.buffers.stream, &[tokens, hidden])?)?;
        for (index, layer) in self.model.layers.iter().enumerate() {
            self.attend(index, layer, tokens)?;
            self.feed_forward(layer, tokens)?;
        }
        Ok(())
    }

    /// The logits for the token after the last one fed.
    pub(crate) fn logits(&mut self) -> Result<&mut [f32]> {
        let (model, Buffers { stream, normed, logits, .. }) = (self.model, &mut self.buffers);
        let normed = model.normalize(
            &model.final_norm,
            &stream[stream.len() - model.settings.hidden..],
            normed,
        )?;
        let logits = sized(logits, model.settings.vocabulary);
        model.head.as_ref().unwrap_or(&model.embedding).run(Gemm::new(), normed, logits)?;
        Ok(logits)
    }

    fn attend(&mut self, index: usize, layer: &Layer, tokens: usize) -> Result<()> {
        let Settings { heads, kv_heads, head_dim, ref rotary, .. } = self.model.settings;
        let Buffers { positions, stream, normed, projected, mixed, .. } = &mut self.buffers;
        let (rotated, all_heads) = (heads + kv_heads, heads + 2 * kv_heads);
        let qkv = sized(projected, tokens * all_heads * head_dim);
        layer.qkv.run(
            Gemm::new(),
            self.model.normalize(&layer.attention_norm, stream, normed)?,
            qkv,
        )?;

        let mut qkv = ViewMut::new(qkv, &[tokens, all_heads, head_dim])?;
        rotary.run_in_place(qkv.reborrow().narrowed(1, 0..rotated)?, positions)?;
        let qkv = qkv.as_view();
        self.cache.append(
            self.sequence,
            index,
            qkv.narrowed(1, heads..rotated)?,
            qkv.narrowed(1, rotated..all_heads)?,
        )?;

        let (mixed, sequences) = (sized(mixed, tokens * heads * head_dim), [self.sequence]);
        let context = Context::cached(&self.cache, index, &sequences);
        self.plan.run(
            qkv.narrowed(1, 0..heads)?,
            context,
            ViewMut::new(mixed, &[tokens, heads, head_dim])?,
            &Scoring::new(),
        )?;
        layer.attention_out.add_to(mixed, stream)
    }

    fn feed_forward(&mut self, layer: &Layer, tokens: usize) -> Result<()> {
        let width = self.model.settings.intermediate;
        let Buffers { stream, normed, projected, mixed, .. } = &mut self.buffers;
        let both = sized(projected, tokens * 2 * width);
        layer.gate_and_up.run(
            Gemm::new(),
            self.model.normalize(&layer.mlp_norm, stream, normed)?,
            both,
        )?;
        let (both, mixed) = (View::new(both, &[tokens, 2, width])?, sized(mixed, tokens * width));
        gated(
            Function::Swish,
            both.selected(1, 0)?,
            both.selected(1, 1)?,
            ViewMut::new(mixed, &[tokens, width])?,
        )?;
        layer.down.add_to(mixed, stream)
    }
}

impl Llama {
    fn normalize<'a>(
        &self,
        weight: &[f32],
        x: &[f32],
        buffer: &'a mut Vec<f32>,
    ) -> Result<&'a [f32]> {
        let (shape, out) = ([x.len() / weight.len(), weight.len()], sized(buffer, x.len()));
        Norm::rms(weight, self.settings.epsilon)
            .run(View::new(x, &shape)?, ViewMut::new(out, &shape)?)?;
        Ok(out)
    }
}
