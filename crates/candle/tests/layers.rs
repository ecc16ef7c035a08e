//! Each layer against candle's own arithmetic in f64.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use tilewise_candle::{KvCache, Linear, Rounding, Scoring, Storage, Visibility, attention};

const FLOATS: [(DType, f64); 3] = [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 8e-3)];

fn noise(seed: u32, shape: &[usize]) -> Tensor {
    let count = shape.iter().product::<usize>() as u32;
    let values = (0..count).map(|i| (f64::from(i).powi(2) * (f64::from(seed) + 0.1)).sin() as f32);
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap()
}

fn wide(tensor: &Tensor) -> Tensor {
    tensor.to_dtype(DType::F64).unwrap().contiguous().unwrap()
}

/// The tolerance is a share of the largest value.
#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor, tolerance: f64) {
    assert_eq!(got.dims(), want.dims());
    let [got, want] =
        [got, want].map(|tensor| wide(tensor).flatten_all().unwrap().to_vec1::<f64>().unwrap());
    let largest = want.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (got, want) in got.into_iter().zip(want) {
        assert!((got - want).abs() <= tolerance * largest, "{got} is not {want}");
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn attention_reads_fused_tensors_of_each_type() -> Result<()> {
    for (dtype, tolerance) in FLOATS {
        let fused = noise(1, &[2, 70, 8, 24]).to_dtype(dtype)?.transpose(1, 2)?;
        let [q, k, v] =
            [(0, 4), (4, 2), (6, 2)].map(|(first, heads)| fused.narrow(1, first, heads).unwrap());
        let v = v.narrow(3, 4, 16)?;
        let bias = noise(2, &[4, 1, 70]);
        let got =
            attention(&q, &k, &v, Some(&bias), Visibility::causal(), &Scoring::new().scale(0.5))?;

        let [k, v] =
            [k, v].map(|half| candle_transformers::utils::repeat_kv(wide(&half), 2).unwrap());
        let causal = Tensor::tril2(70, DType::F64, &Device::Cpu)?.log()?;
        let scores = (wide(&q).matmul(&k.t()?)? * 0.5)?.broadcast_add(&wide(&bias))?;
        let want = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(&causal)?)?.matmul(&v)?;
        assert_close(&got, &want, tolerance);
        assert!(got.dtype() == dtype && got.transpose(1, 2)?.is_contiguous());
    }
    Ok(())
}

#[test]
fn a_cache_gives_the_bits_of_one_call_and_survives_bad_tokens() -> Result<()> {
    let [q, k, v] = [(1, 4), (2, 2), (3, 2)].map(|(seed, heads)| noise(seed, &[2, heads, 70, 24]));
    let causal = Visibility::causal();
    let whole = attention(&q, &k, &v, None, causal, &Scoring::new())?;
    let mut cache = KvCache::new(Storage::F32);
    assert_refused(cache.append(&k, &q), "values");
    assert_refused(cache.attention(&q, None, causal, &Scoring::new()), "no keys");
    for (first, count) in [(0, 66), (66, 1), (60, 10)] {
        let [q, k, v, want] = [&q, &k, &v, &whole].map(|all| all.narrow(2, first, count).unwrap());
        cache.truncate(first)?;
        cache.append(&k, &v)?;
        assert_refused(cache.append(&k.narrow(0, 0, 1)?, &v), "sequences");
        assert_refused(cache.append(&q, &q), "keys");
        assert_eq!(cache.current_seq_len(), first + count);
        assert_close(&cache.attention(&q, None, causal, &Scoring::new())?, &want, 0.0);
    }
    assert_refused(cache.truncate(71), "70 tokens");
    cache.reset();
    cache.append(&q, &q)
}

#[test]
fn a_float_layer_takes_any_axes_and_strides() -> Result<()> {
    for (dtype, tolerance) in FLOATS {
        let [weight, bias] =
            [noise(1, &[70, 33]), noise(2, &[70])].map(|t| t.to_dtype(dtype).unwrap());
        let ours = Linear::new(&weight, Some(&bias))?;
        let theirs = candle_nn::Linear::new(wide(&weight), Some(wide(&bias)));
        let x = noise(3, &[2, 3, 5, 33]).to_dtype(dtype)?;
        let row = x.get(1)?.get(2)?.get(3)?;
        for x in [x.clone(), x.transpose(1, 2)?, x.get(1)?, x.get(0)?.get_on_dim(1, 2)?] {
            assert_close(&ours.forward(&x)?, &theirs.forward(&wide(&x))?, tolerance);
        }
        assert_close(&ours.forward(&row)?, &ours.forward(&x)?.get(1)?.get(2)?.get(3)?, 0.0);
        assert_eq!(ours.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 3, 5, 70]);
    }
    Ok(())
}

#[test]
fn every_quantised_type_means_what_it_does_in_candle() -> Result<()> {
    use GgmlDType::*;
    let x = noise(2, &[2, 3, 512]);
    for dtype in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K]
    {
        let weight = QTensor::quantize(&noise(1, &[70, 512]), dtype)?;
        let ours = Linear::from_qtensor(&weight, None)?;
        let exact = wide(&x).broadcast_matmul(&wide(&weight.dequantize(&Device::Cpu)?).t()?)?;
        assert_close(&ours.forward(&x)?, &QMatMul::from_qtensor(weight)?.forward(&x)?, 1e-2);
        assert_close(&ours.rounding(Rounding::None).forward(&x)?, &exact, 1e-5);
    }
    Ok(())
}

#[test]
fn bad_tensors_are_refused_by_name() -> Result<()> {
    let x = noise(1, &[1, 2, 3, 8]);
    let attend =
        |q: &Tensor, k: &Tensor| attention(q, k, &x, None, Visibility::all(), &Scoring::new());
    assert_refused(attend(&x, &wide(&x)), "keys holds f64");
    assert_refused(attend(&x.get(0)?, &x), "queries has shape [2, 3, 8]");
    assert_refused(
        attend(&x.narrow(2, 0, 1)?.broadcast_as((1, 2, 1 << 50, 8))?, &x),
        "cannot allocate",
    );
    assert_refused(Linear::new(&x, None), "weight has shape");
    let weight = noise(1, &[4, 8]);
    assert_refused(Linear::new(&weight, Some(&noise(2, &[5]))), "bias has shape [5]");
    let layer = Linear::new(&weight, None)?;
    assert_refused(layer.forward(&x.t()?), "takes 8 inputs");
    assert_refused(layer.rounding(Rounding::I8).forward(&x), "rounding is I8, but b holds f32");
    Ok(())
}

#[test]
fn a_backward_pass_is_an_error_wherever_a_gradient_would_be_lost() -> Result<()> {
    let plain = noise(1, &[1, 1, 4, 4]);
    let variable = candle_core::Var::from_tensor(&plain)?;
    let tracked = &(variable.as_tensor() * 1.0)?;
    let attend = |[q, k, v, bias]: [&Tensor; 4]| {
        attention(q, k, v, Some(bias), Visibility::all(), &Scoring::new())
    };
    let cached = |[q, k, v, bias]: [&Tensor; 4]| {
        let mut cache = KvCache::new(Storage::F32);
        cache.append(k, v)?;
        cache.attention(q, Some(bias), Visibility::all(), &Scoring::new())
    };
    let linear = |[x, weight, bias, _]: [&Tensor; 4]| {
        let bias = bias.flatten_to(2)?.get(0)?;
        Linear::new(&weight.flatten_to(2)?, Some(&bias))?.forward(x)
    };
    for (call, inputs) in [(&attend as &dyn Fn(_) -> _, 4), (&cached, 4), (&linear, 3)] {
        let want: Tensor = call([&plain; 4])?;
        assert!(!want.track_op());
        for input in 0..inputs {
            let got = call(std::array::from_fn(|at| if at == input { tracked } else { &plain }))?;
            assert_close(&got, &want, 0.0);
            assert_refused((got + tracked)?.sum_all()?.backward(), "tilewise");
        }
    }
    Ok(())
}

#[test]
fn the_default_cache_refuses_what_f16_cannot_hold() -> Result<()> {
    let small = noise(1, &[2, 1, 3, 8]);
    let large = Tensor::cat(&[small.narrow(0, 0, 1)?, (small.narrow(0, 1, 1)? * 1e6)?], 0)?;
    let mut cache = KvCache::default();
    cache.append(&small, &small)?;
    let attend =
        |cache: &KvCache| cache.attention(&small, None, Visibility::causal(), &Scoring::new());
    let before = attend(&cache)?;
    assert_refused(cache.append(&large, &small), "Storage::Bf16");
    assert_eq!(cache.current_seq_len(), 3);
    assert_close(&attend(&cache)?, &before, 0.0);
    cache.truncate(0)?;
    assert_refused(attend(&cache), "no keys");
    Ok(())
}
