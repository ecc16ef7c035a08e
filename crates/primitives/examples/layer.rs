//! One whole layer of a Llama, from a GGUF file: `cargo run --release --example layer -- FILE.gguf`.
//!
//! It embeds a few tokens and takes them through the first layer, as a prompt and then one by one.
//! Attention comes from `tilewise-flash-core`, and the file is read by `tilewise-gguf`.

use std::error::Error;

use tilewise_flash_core::{
    CacheConfig, Context, KvCache, Scoring, SequenceId, Visibility, attention,
};
use tilewise_gguf::{Gguf, Value};
use tilewise_primitives::{Function, Gemm, Linear, Norm, Rotary, View, ViewMut, dequantize, gated};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Layer {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    epsilon: f32,
    rotary: Rotary,
    attention_norm: Vec<f32>,
    qkv: Linear,
    attention_out: Linear,
    feed_forward_norm: Vec<f32>,
    gate_and_up: Linear,
    down: Linear,
}

impl Layer {
    fn load(file: &mut Gguf, index: usize) -> Result<Self> {
        let number = |key: &str| file.get(&format!("llama.{key}")).and_then(Value::as_f64);
        let required = |key: &str| number(key).ok_or(format!("the file has no llama.{key}"));
        let heads = required("attention.head_count")? as usize;
        let kv_heads = number("attention.head_count_kv").map_or(heads, |count| count as usize);
        let epsilon = required("attention.layer_norm_rms_epsilon")? as f32;
        let base = number("rope.freq_base").unwrap_or(1e4);

        let mut read = |name: &str| file.read(&format!("blk.{index}.{name}.weight"));
        // Layers that read the same input become one. They may differ in format, as in Q4_K_M.
        let (q, k, v) = (read("attn_q")?, read("attn_k")?, read("attn_v")?);
        let qkv = Linear::from_parts(&[q.weights(), k.weights(), v.weights()])?;
        let (gate, up) = (read("ffn_gate")?, read("ffn_up")?);
        let head_dim =
            qkv.outputs().checked_div(heads + 2 * kv_heads).ok_or("there are no heads")?;
        let mut norms = [vec![0.0; qkv.inputs()], vec![0.0; qkv.inputs()]];
        dequantize(&read("attn_norm")?, &mut norms[0])?;
        dequantize(&read("ffn_norm")?, &mut norms[1])?;
        let [attention_norm, feed_forward_norm] = norms;
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            epsilon,
            // llama.cpp's converter reorders a Llama's Q and K, so that pairs are adjacent.
            rotary: Rotary::new(head_dim, base)?.interleaved(),
            attention_norm,
            qkv,
            attention_out: Linear::new(&read("attn_output")?)?,
            feed_forward_norm,
            gate_and_up: Linear::from_parts(&[gate.weights(), up.weights()])?,
            down: Linear::new(&read("ffn_down")?)?,
        })
    }

    /// Adds both branches to `stream`, which is `[tokens, hidden]` and follows what the cache holds.
    fn run(
        &self,
        mut stream: ViewMut<'_, f32>,
        cache: &mut KvCache,
        sequence: SequenceId,
    ) -> Result<()> {
        let Self { heads, kv_heads, head_dim, epsilon, .. } = *self;
        let (tokens, hidden, inner) = (stream.shape()[0], self.qkv.inputs(), self.down.inputs());
        let widths = [hidden, self.qkv.outputs(), heads * head_dim, 2 * inner, inner];
        let mut memory = widths.map(|width| vec![0.0_f32; tokens * width]);
        let [normed, qkv, mixed, gate_and_up, product] =
            memory.each_mut().map(|values| ViewMut::from(&mut values[..]));
        let add = Gemm::new().beta(1.0);

        let mut normed = normed.reshaped(&[tokens, hidden])?;
        Norm::rms(&self.attention_norm, epsilon).run(stream.as_view(), normed.reborrow())?;
        let mut qkv = qkv.reshaped(&[tokens, self.qkv.outputs()])?;
        self.qkv.run(normed.as_view(), qkv.reborrow())?;
        let mut qkv = qkv.reshaped(&[tokens, heads + 2 * kv_heads, head_dim])?;
        let past = cache.positions(sequence)?.end;
        let positions = Vec::from_iter(past..past + tokens);
        self.rotary.run_in_place(qkv.reborrow().narrowed(1, 0..heads + kv_heads)?, &positions)?;
        let part = |first: usize, count: usize| qkv.as_view().narrowed(1, first..first + count);
        cache.append(sequence, 0, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?)?;

        let mut mixed = mixed.reshaped(&[tokens, heads, head_dim])?;
        let sequences = [sequence];
        let context = Context::cached(cache, 0, &sequences);
        attention(
            part(0, heads)?,
            context,
            mixed.reborrow(),
            Visibility::causal(),
            &Scoring::new(),
        )?;
        let mixed = mixed.as_view().reshaped(&[tokens, heads * head_dim])?;
        self.attention_out.run_with(add, mixed, stream.reborrow())?;

        Norm::rms(&self.feed_forward_norm, epsilon).run(stream.as_view(), normed.reborrow())?;
        let mut gate_and_up = gate_and_up.reshaped(&[tokens, 2 * inner])?;
        self.gate_and_up.run(normed.as_view(), gate_and_up.reborrow())?;
        let both: View<'_, f32> = gate_and_up.as_view().reshaped(&[tokens, 2, inner])?;
        let mut product = product.reshaped(&[tokens, inner])?;
        gated(Function::Swish, both.selected(1, 0)?, both.selected(1, 1)?, product.reborrow())?;
        Ok(self.down.run_with(add, product.as_view(), stream)?)
    }
}

/// The first layer's output for some token ids, which are fed so many at a time.
fn first_layer(file: &mut Gguf, ids: &[u32], at_a_time: usize) -> Result<Vec<f32>> {
    let embedding = Linear::new(&file.read("token_embd.weight")?)?;
    let layer = Layer::load(file, 0)?;
    let mut cache = KvCache::new(CacheConfig::new(1, layer.kv_heads, layer.head_dim))?;
    let sequence = cache.create()?;
    let hidden = embedding.inputs();
    let mut stream = vec![0.0; ids.len() * hidden];
    for (ids, stream) in ids.chunks(at_a_time).zip(stream.chunks_mut(at_a_time * hidden)) {
        let mut stream = ViewMut::new(stream, &[ids.len(), hidden])?;
        embedding.gather_rows(ids, stream.reborrow())?;
        layer.run(stream, &mut cache, sequence)?;
    }
    Ok(stream)
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).ok_or("give the path of a Llama in GGUF")?;
    let (file, ids) = (&mut Gguf::open(path)?, [1, 20, 30, 40, 50]);
    let at_once = first_layer(file, &ids, ids.len())?;
    println!("the last values are {:?}", &at_once[at_once.len().saturating_sub(4)..]);
    println!("bit-identical token by token: {}", first_layer(file, &ids, 1)? == at_once);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use tilewise_primitives::{BlockFormat, dequantize_blocks, quantize_blocks};
    use tilewise_testkit::{GgufWriter, assert_close, assert_same_bits, random};

    use super::*;

    const HIDDEN: usize = 64;
    /// Two query heads share one KV head.
    const DIM: usize = 32;

    /// The layer in `f64`, from its definition.
    fn naive(weights: &HashMap<&str, Vec<f32>>, ids: &[u32]) -> Vec<f64> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let of = |name: &str| Vec::from_iter(weights[name].iter().copied().map(f64::from));
        // Activations are rounded to 8 bits for every matrix but V's, which holds f32.
        let rounded = |group: &[f64]| {
            let scale = group.iter().fold(0.0, |largest, x| x.abs().max(largest)) / 127.0;
            Vec::from_iter(group.iter().map(|x| (x / scale).round() * scale))
        };
        let times = |name: &str, x: &[f64]| {
            let x = if name == "attn_v" {
                x.to_vec()
            } else {
                x.chunks(32).flat_map(rounded).collect()
            };
            Vec::from_iter(of(name).chunks(x.len()).map(|row| dot(row, &x)))
        };
        let norm = |name: &str, x: &[f64]| {
            let factor = (dot(x, x) / HIDDEN as f64 + 1e-5).sqrt().recip();
            Vec::from_iter(x.iter().zip(of(name)).map(|(x, weight)| x * factor * weight))
        };
        let (mut keys, mut values, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (position, &id) in ids.iter().enumerate() {
            let rotated = |mut x: Vec<f64>| {
                for (index, [a, b]) in x.as_chunks_mut().0.iter_mut().enumerate() {
                    let frequency = 1e4_f64.powf(-((2 * index % DIM) as f64) / DIM as f64);
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                }
                x
            };
            let mut x = of("token_embd")[id as usize * HIDDEN..][..HIDDEN].to_vec();
            let normed = norm("attn_norm", &x);
            keys.push(rotated(times("attn_k", &normed)));
            values.push(times("attn_v", &normed));
            let mut mixed = Vec::new();
            for query in rotated(times("attn_q", &normed)).chunks(DIM) {
                let scores = Vec::from_iter(
                    keys.iter().map(|key| (dot(query, key) / (DIM as f64).sqrt()).exp()),
                );
                let column = |at: usize| Vec::from_iter(values.iter().map(|value| value[at]));
                mixed.extend(
                    (0..DIM).map(|at| dot(&scores, &column(at)) / scores.iter().sum::<f64>()),
                );
            }
            x.iter_mut().zip(times("attn_output", &mixed)).for_each(|(x, more)| *x += more);
            let normed = norm("ffn_norm", &x);
            let pairs = times("ffn_gate", &normed).into_iter().zip(times("ffn_up", &normed));
            let product = Vec::from_iter(pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
            all.extend(x.iter().zip(times("ffn_down", &product)).map(|(x, more)| x + more));
        }
        all
    }

    #[test]
    fn the_layer_follows_its_definition_however_it_is_fed() -> Result<()> {
        let mut file = GgufWriter::new(serde_json::json!({
            "llama.attention.head_count": 2, "llama.attention.head_count_kv": 1,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
        }));
        let mut weights = HashMap::new();
        let tensors: [(&str, &[usize]); _] = [
            ("token_embd", &[9, HIDDEN]),
            ("attn_norm", &[HIDDEN]),
            ("ffn_norm", &[HIDDEN]),
            ("attn_q", &[2 * DIM, HIDDEN]),
            ("attn_k", &[DIM, HIDDEN]),
            ("attn_v", &[DIM, HIDDEN]),
            ("attn_output", &[HIDDEN, 2 * DIM]),
            ("ffn_gate", &[96, HIDDEN]),
            ("ffn_up", &[96, HIDDEN]),
            ("ffn_down", &[HIDDEN, 96]),
        ];
        for (seed, (name, shape)) in (1..).zip(tensors) {
            let size = if name.ends_with("norm") { 1.0 } else { 0.3 };
            let mut values = Vec::from_iter(
                random::<f32>(seed, shape.iter().product()).iter().map(|x| x * size),
            );
            let full_name = format!("{}{name}.weight", if seed == 1 { "" } else { "blk.0." });
            if shape.len() == 1 || name == "attn_v" {
                file.tensor(
                    &full_name,
                    shape,
                    0,
                    &Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())),
                );
            } else {
                let mut blocks = vec![0; BlockFormat::Q8_0.size_bytes(values.len())?];
                quantize_blocks(BlockFormat::Q8_0, &values, &mut blocks)?;
                dequantize_blocks(BlockFormat::Q8_0, &blocks, &mut values)?;
                file.tensor(&full_name, shape, 8, &blocks);
            }
            weights.insert(name, values);
        }
        let path = tempfile::NamedTempFile::new()?;
        std::fs::write(&path, file.finish())?;
        let (file, ids) = (&mut Gguf::open(&path)?, [3, 1, 4, 1, 5, 8]);
        let at_once = first_layer(file, &ids, ids.len())?;
        // The cache's f16 can move an activation to the next 8-bit code.
        assert_close(&at_once, &naive(&weights, &ids), 0.03);
        assert_same_bits(&first_layer(file, &ids, 1)?, &at_once);
        Ok(())
    }
}
