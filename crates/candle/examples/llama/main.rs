//! Runs a quantised Llama in candle with and without Tilewise, checks that the two agree, and prints
//! both speeds: `cargo run --release --example llama -- FILE.gguf`.

mod model;

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::time::Instant;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Result, Tensor, bail};
use candle_transformers::models::quantized_llama::ModelWeights;
use model::Llama;

const PROMPT: usize = 512;
const NEW_TOKENS: usize = 32;
const ROUNDS: usize = 3;
/// Each side rounds activations to 8 bits in its own way. A wrong model is far below this.
const LEAST_CORRELATION: f32 = 0.99;

fn main() -> Result<()> {
    let Some(path) = std::env::args_os().nth(1) else { bail!("usage: llama FILE.gguf") };
    let file =
        File::open(&path).map_err(|error| candle_core::Error::from(error).with_path(&path))?;
    // Inside the pool, no kernel has to wake a thread.
    candle_core::utils::with_threadpool(|| compare(BufReader::new(file), PROMPT, ROUNDS))
}

fn compare(mut file: impl Read + Seek, prompt: usize, rounds: usize) -> Result<()> {
    let mut ours = Llama::load(&mut file)?;
    file.rewind()?;
    let mut theirs = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    // A repeating text, so that the model has something to predict.
    let ids =
        (0..prompt + NEW_TOKENS).map(|token| ((300 + token % 23 * 97) % ours.vocabulary()) as u32);
    let ids = Tensor::from_iter(ids, &Device::Cpu)?.unsqueeze(0)?;

    println!("tokens a second      prompt   decode");
    for _ in 0..rounds {
        let want = run("candle", &ids, |ids, position| theirs.forward(ids, position))?;
        let got = run("with Tilewise", &ids, |ids, position| ours.forward(ids, position))?;
        let correlations = correlations(&got, &want)?;
        let least = correlations.into_iter().min_by(f32::total_cmp).filter(|least| !least.is_nan());
        match least {
            Some(least @ LEAST_CORRELATION..) => {
                println!("the logits correlate by {least:.5} or more")
            }
            _ => bail!("the logits correlate by only {least:?}"),
        }
    }
    Ok(())
}

/// Feeds the prompt and then one token at a time, and returns the logits of each step.
fn run(
    name: &str,
    ids: &Tensor,
    mut forward: impl FnMut(&Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let prompt = ids.dim(1)? - NEW_TOKENS;
    let start = Instant::now();
    let mut logits = vec![forward(&ids.narrow(1, 0, prompt)?, 0)?];
    let prompt_speed = prompt as f64 / start.elapsed().as_secs_f64();
    let start = Instant::now();
    for position in prompt..prompt + NEW_TOKENS {
        logits.push(forward(&ids.narrow(1, position, 1)?, position)?);
    }
    let decode_speed = NEW_TOKENS as f64 / start.elapsed().as_secs_f64();
    println!("{name:18} {prompt_speed:8.1} {decode_speed:8.1}");
    Tensor::cat(&logits, 0)
}

/// That of each pair of rows.
fn correlations(a: &Tensor, b: &Tensor) -> Result<Vec<f32>> {
    let unit = |rows: &Tensor| {
        let centred = rows.broadcast_sub(&rows.mean_keepdim(1)?)?;
        centred.broadcast_div(&centred.sqr()?.sum_keepdim(1)?.sqrt()?)
    };
    (unit(a)? * unit(b)?)?.sum(1)?.to_vec1()
}

#[test]
fn a_tiny_llama_agrees_with_candles() -> Result<()> {
    use candle_core::quantized::gguf_file::{self, Value};
    use candle_core::quantized::{GgmlDType, QTensor};

    let settings = [
        ("llama.block_count", Value::U32(1)),
        ("llama.embedding_length", Value::U32(64)),
        ("llama.attention.head_count", Value::U32(4)),
        ("llama.attention.head_count_kv", Value::U32(2)),
        ("llama.attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
        ("llama.rope.dimension_count", Value::U32(16)),
    ];
    let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"];
    let matrices =
        ["token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.attn_output"];
    let mlp = ["blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"];
    let mut tensors = Vec::new();
    for (seed, name) in norms.into_iter().chain(matrices).chain(mlp).enumerate() {
        let noise =
            (0..64 * 64).map(|i| (f64::from(i * i) * (seed as f64 + 0.1)).sin() as f32 / 5.0);
        let noise = Tensor::from_iter(noise, &Device::Cpu)?.reshape((64, 64))?;
        let tensor = match name {
            _ if norms.contains(&name) => {
                QTensor::quantize(&(noise.get(0)? + 1.0)?, GgmlDType::F32)
            }
            "blk.0.attn_k" | "blk.0.attn_v" => {
                QTensor::quantize(&noise.narrow(0, 0, 32)?.force_contiguous()?, GgmlDType::Q8_0)
            }
            _ => QTensor::quantize(&noise, GgmlDType::Q4_0),
        };
        tensors.push((format!("{name}.weight"), tensor?));
    }
    let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)));
    let mut file = std::io::Cursor::new(Vec::new());
    gguf_file::write(
        &mut file,
        &settings.each_ref().map(|(name, value)| (*name, value)),
        &tensors,
    )?;
    file.rewind()?;
    compare(file, 20, 2)
}
