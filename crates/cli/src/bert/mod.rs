//! The BERT encoder, on a ragged batch with no padding.

mod pipeline;
mod pooling;
mod reader;

use anyhow::{Context as _, Result, ensure};
pub(crate) use pipeline::Pipeline;
use serde_json::json;
use tilewise_flash_core::{Context, Heads, Plan, Scoring, Segment, Visibility};
use tilewise_primitives::{
    Function, Gemm, Linear, Norm, Op, Operand, View, ViewMut, combine_in_place, gather_rows,
};

use crate::files::{ModelFiles, Tensor};
use crate::loader::{Biases, Loader, Quantization};
use crate::rows::{add_projection, project};

pub(crate) struct Bert {
    pub(crate) hidden: usize,
    max_positions: usize,
    heads: usize,
    activation: Function,
    words: Tensor,
    /// With the first token type's embedding added.
    positions: Vec<f32>,
    embedding_norm: LayerNorm,
    layers: Vec<Layer>,
    scoring: Scoring<'static>,
}

struct Layer {
    qkv: Linear,
    attention_out: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    mlp_norm: LayerNorm,
}

struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl LayerNorm {
    fn apply(&self, x: &mut [f32]) -> Result<()> {
        let shape = [x.len() / self.weight.len(), self.weight.len()];
        Ok(Norm::layer(&self.weight, self.epsilon)
            .bias(&self.bias)
            .run_in_place(ViewMut::new(x, &shape)?)?)
    }
}

impl Bert {
    /// Defaults are those of transformers' `BertConfig`.
    fn load(files: &ModelFiles, quantization: Quantization) -> Result<Self> {
        let config = files.config("config.json")?;
        config.only("model_type", &[json!("bert")])?;
        config.only("position_embedding_type", &[json!("absolute")])?;
        config.only("is_decoder", &[json!(false)])?;
        config.only("is_causal", &[json!(false)])?;
        files.refuse_other_weights(&config)?;
        config.only(
            "hidden_act",
            &["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"].map(|name| json!(name)),
        )?;
        let activation = match config.get::<String>("hidden_act")?.as_deref() {
            None | Some("gelu") => Function::Gelu,
            Some("relu") => Function::Relu,
            Some(_) => Function::GeluTanh,
        };
        let hidden = config.size("hidden_size", Some(768))?;
        let heads = config.size("num_attention_heads", Some(12))?;
        ensure!(
            hidden % heads == 0,
            "num_attention_heads is {heads}, which does not divide the hidden_size of {hidden}"
        );
        let intermediate = config.size("intermediate_size", Some(3072))?;
        let max_positions = config.size("max_position_embeddings", Some(512))?;
        let epsilon = config.get("layer_norm_eps")?.unwrap_or(1e-12);

        let weights = files.weights()?;
        let root =
            if weights.contains("bert.embeddings.word_embeddings.weight") { "bert." } else { "" };
        let table = |name: &str, rows: usize| {
            weights.read(&format!("{root}embeddings.{name}_embeddings.weight"), &[rows, hidden])
        };
        let norm = |prefix: String| -> Result<LayerNorm> {
            // The first BERT checkpoints have other names for these.
            let names = if weights.contains(&format!("{prefix}LayerNorm.gamma")) {
                ["gamma", "beta"]
            } else {
                ["weight", "bias"]
            };
            let [weight, bias] =
                names.map(|name| weights.vector(&format!("{prefix}LayerNorm.{name}"), hidden));
            Ok(LayerNorm { weight: weight?, bias: bias?, epsilon })
        };
        let loader = Loader::new(weights, quantization.weights, quantization.activations);
        let linear =
            |prefix: &str, layers: &[_], inputs| loader.load(prefix, layers, inputs, Biases::All);
        let load_layer = |layer| {
            let prefix = format!("{root}encoder.layer.{layer}.");
            Ok(Layer {
                qkv: linear(
                    &format!("{prefix}attention.self."),
                    &[("query", hidden), ("key", hidden), ("value", hidden)],
                    hidden,
                )?,
                attention_out: linear(&prefix, &[("attention.output.dense", hidden)], hidden)?,
                attention_norm: norm(format!("{prefix}attention.output."))?,
                up: linear(&prefix, &[("intermediate.dense", intermediate)], hidden)?,
                down: linear(&prefix, &[("output.dense", hidden)], intermediate)?,
                mlp_norm: norm(format!("{prefix}output."))?,
            })
        };

        let mut positions = table("position", max_positions)?.to_f32()?;
        let types = table("token_type", config.size("type_vocab_size", Some(2))?)?.to_f32()?;
        combine_in_place(Op::Add, &mut positions, Operand::Row(&types[..hidden]))?;
        Ok(Self {
            words: table("word", config.size("vocab_size", Some(30_522))?)?,
            embedding_norm: norm(format!("{root}embeddings."))?,
            layers: (0..config.size("num_hidden_layers", Some(12))?)
                .map(load_layer)
                .collect::<Result<_>>()?,
            hidden,
            max_positions,
            heads,
            activation,
            positions,
            scoring: quantization.activations.scoring(),
        })
    }

    /// The last hidden state of each token, with the texts end to end.
    pub(crate) fn encode(&self, texts: &[&[u32]]) -> Result<Vec<f32>> {
        let hidden = self.hidden;
        let heads = self.heads;
        let ids = texts.concat();
        let tokens = ids.len();
        let head_dim = hidden / heads;
        let mut stream = vec![0.0; tokens * hidden];
        let out = ViewMut::new(&mut stream, &[tokens, hidden])?;
        gather_rows(
            self.words.weights()?.floats().context("the embedding is not floats")?,
            &ids,
            out,
        )?;
        let mut rest = &mut stream[..];
        for len in texts.iter().map(|text| text.len() * hidden) {
            let own;
            (own, rest) = rest.split_at_mut(len);
            combine_in_place(Op::Add, own, Operand::Slice(&self.positions[..len]))?;
        }
        self.embedding_norm.apply(&mut stream)?;

        let segments: Vec<_> = texts
            .iter()
            .map(|text| Segment::new(text.len(), text.len(), Visibility::all()))
            .collect();
        let mut plan = Plan::new(Heads::new(heads, heads, head_dim), &segments)?;
        let intermediate = self.layers[0].up.outputs();
        let mut buffer = vec![0.0; tokens * intermediate.max(4 * hidden)];
        for layer in &self.layers {
            let (qkv, mixed) = buffer[..tokens * 4 * hidden].split_at_mut(tokens * 3 * hidden);
            project(&layer.qkv, Gemm::new(), &stream, qkv)?;
            let qkv = View::new(qkv, &[tokens, 3, heads, head_dim])?;
            let context = Context::tensors(qkv.selected(1, 1)?, qkv.selected(1, 2)?);
            plan.run(
                qkv.selected(1, 0)?,
                context,
                ViewMut::new(mixed, &[tokens, heads, head_dim])?,
                &self.scoring,
            )?;
            add_projection(&layer.attention_out, mixed, &mut stream)?;
            layer.attention_norm.apply(&mut stream)?;

            let wide = &mut buffer[..tokens * intermediate];
            project(&layer.up, Gemm::new().activation(self.activation), &stream, wide)?;
            add_projection(&layer.down, wide, &mut stream)?;
            layer.mlp_norm.apply(&mut stream)?;
        }
        Ok(stream)
    }
}
