//! A Llama in candle, with our linear layers, cache and attention. Everything else is candle's.

use std::io::{Read, Seek};

use candle_core::quantized::QTensor;
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, IndexOp, Module, Result, Tensor, bail};
use candle_nn::rotary_emb::rope_i;
use candle_nn::{Embedding, RmsNorm};
use tilewise_candle::{KvCache, Linear, Scoring, Visibility};

pub(crate) struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: Linear,
    /// `[1, head_dim / 2]`.
    frequencies: Tensor,
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    attention_output: Linear,
    cache: KvCache,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    pub(crate) fn load(mut file: impl Read + Seek) -> Result<Self> {
        let content = Content::read(&mut file)?;
        let setting = |name: &str| match content.metadata.get(&format!("llama.{name}")) {
            Some(value) => Ok(value),
            None => bail!("the file has no llama.{name}, so it holds no Llama"),
        };
        let epsilon = setting("attention.layer_norm_rms_epsilon")?.to_f32()?.into();
        let base = setting("rope.freq_base").map_or(Ok(1e4), |base| base.to_f32())?;
        let pairs = setting("rope.dimension_count")?.to_u32()? / 2;
        let frequencies = (0..pairs).map(|pair| base.powf(-(pair as f32) / pairs as f32));

        let mut read =
            |name: &str| content.tensor(&mut file, &format!("{name}.weight"), &Device::Cpu);
        let floats = |tensor: QTensor| tensor.dequantize(&Device::Cpu);
        let norm = |tensor| Result::Ok(RmsNorm::new(floats(tensor)?, epsilon));
        let linear = |tensor| Linear::from_qtensor(&tensor, None);
        let mut layers = Vec::new();
        for index in 0..setting("block_count")?.to_u32()? {
            let mut read = |name: &str| read(&format!("blk.{index}.{name}"));
            layers.push(Layer {
                attention_norm: norm(read("attn_norm")?)?,
                qkv: [linear(read("attn_q")?)?, linear(read("attn_k")?)?, linear(read("attn_v")?)?],
                attention_output: linear(read("attn_output")?)?,
                cache: KvCache::default(),
                mlp_norm: norm(read("ffn_norm")?)?,
                gate: linear(read("ffn_gate")?)?,
                up: linear(read("ffn_up")?)?,
                down: linear(read("ffn_down")?)?,
            });
        }
        let is_tied = !content.tensor_infos.contains_key("output.weight");
        let embeddings = floats(read("token_embd")?)?;
        Ok(Self {
            embedding: Embedding::new(embeddings.clone(), embeddings.dim(1)?),
            layers,
            norm: norm(read("output_norm")?)?,
            output: linear(read(if is_tied { "token_embd" } else { "output" })?)?,
            frequencies: Tensor::from_iter(frequencies, &Device::Cpu)?.unsqueeze(0)?,
        })
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.embedding.embeddings().dims()[0]
    }

    /// The logits after `[1, tokens]` ids that start at `position`.
    pub(crate) fn forward(&mut self, ids: &Tensor, position: usize) -> Result<Tensor> {
        let tokens = ids.dim(1)?;
        let positions = Tensor::arange(position as f32, (position + tokens) as f32, &Device::Cpu)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&self.frequencies)?;
        let rotation = [angles.cos()?, angles.sin()?];
        let mut x = self.embedding.forward(ids)?;
        for layer in &mut self.layers {
            layer.cache.truncate(position)?;
            x = (layer.attend(&x, &rotation)? + x)?;
            x = (layer.mlp(&x)? + x)?;
        }
        self.output.forward(&self.norm.forward(&x.i((.., tokens - 1))?)?)
    }
}

impl Layer {
    fn attend(&mut self, x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
        let x = self.attention_norm.forward(x)?;
        let (batch, tokens, _) = x.dims3()?;
        let [queries, keys, values] = self.qkv.each_ref().map(|projection| {
            projection.forward(&x)?.reshape((batch, tokens, (), 2 * cos.dim(1)?))?.transpose(1, 2)
        });
        let rotated = |heads: Tensor| rope_i(&heads.contiguous()?, cos, sin);
        self.cache.append(&rotated(keys?)?, &values?)?;
        let out = self.cache.attention(
            &rotated(queries?)?,
            None,
            Visibility::causal(),
            &Scoring::new(),
        )?;
        self.attention_output.forward(&out.transpose(1, 2)?.reshape((batch, tokens, ()))?)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.mlp_norm.forward(x)?;
        self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)
    }
}
