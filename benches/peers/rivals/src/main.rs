//! The peers that are Rust crates. The argument says which.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::attention::{AttnMask, flash_attn};
use protocol::{Call, Variants, Workload};
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_simd::{SimdOp, SimdUnaryOp};
use rten_tensor::Matrix;
use rten_vecmath as vecmath;

fn main() -> Result<()> {
    protocol::serve(match std::env::args().nth(1).as_deref() {
        Some("candle") => candle,
        Some("faer") => faer,
        Some("gemm") => gemm,
        Some("rten-gemm") => rten_gemm,
        Some("rten-vecmath") => rten_vecmath,
        other => bail!("unknown peer {other:?}"),
    })
}

fn candle(workload: &Workload) -> Result<Variants> {
    if workload.suite == "blocks" { candle_blocks(workload) } else { candle_attention(workload) }
}

fn candle_blocks(workload: &Workload) -> Result<Variants> {
    use candle_core::Module;
    use candle_core::quantized::GgmlDType::*;
    use candle_core::quantized::{QMatMul, ggml_file::qtensor_from_ggml};
    if workload.op == "experts" {
        bail!("candle has no grouped product on a CPU");
    }
    let [m, n, k] = workload.dims()?;
    let formats = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K];
    let name = workload.dtype.replace("_K", "K");
    let Some(format) = formats.into_iter().find(|format| format!("{format:?}") == name) else {
        bail!("candle does not have {}", workload.dtype);
    };
    let a = Tensor::from_vec(workload.input("a")?, (m, k), &Device::Cpu)?;
    let blocks = workload.blocks()?;
    let copies = workload.rotation(|_| {
        Ok(QMatMul::from_qtensor(qtensor_from_ggml(format, &blocks, vec![n, k], &Device::Cpu)?)?)
    })?;
    let call: Call = Box::new(move |copy, answer| {
        let out = copies[copy].forward(&a)?;
        Ok(answer.then(|| out.flatten_all()?.to_vec1()).transpose()?)
    });
    Ok(vec![("default", call)])
}

fn candle_attention(workload: &Workload) -> Result<Variants> {
    let [batch, heads, kv_heads, queries, keys, dim] = workload.dims()?;
    let mask = match (workload.window, workload.causal) {
        (0, false) => AttnMask::None,
        (0, true) => AttnMask::causal_with_offset(keys - queries),
        (window, _) => {
            let hidden = |i: usize| {
                !(0..window).contains(&(i / keys + keys - queries).wrapping_sub(i % keys))
            };
            let bias = Vec::from_iter(
                (0..queries * keys).map(|i| if hidden(i) { f32::NEG_INFINITY } else { 0.0 }),
            );
            AttnMask::Mask(Tensor::from_vec(bias, (batch, queries, keys), &Device::Cpu)?)
        }
    };
    let variant = |dtype: DType| -> Result<Call> {
        let tensor = |name: &str, heads: usize, tokens: usize| -> Result<Tensor> {
            Ok(Tensor::from_vec(workload.input(name)?, (batch, heads, tokens, dim), &Device::Cpu)?
                .transpose(1, 2)?
                .contiguous()?
                .to_dtype(dtype)?)
        };
        let q = tensor("q", heads, queries)?;
        let mask = mask.clone();
        let cap = (workload.soft_cap > 0.0).then_some(workload.soft_cap);
        let copies = workload
            .rotation(|_| Ok((tensor("k", kv_heads, keys)?, tensor("v", kv_heads, keys)?)))?;
        let kernel = if dtype == DType::F32 { flash_attn::<f32> } else { flash_attn::<half::f16> };
        Ok(Box::new(move |copy, answer| {
            let out = kernel(
                &q,
                &copies[copy].0,
                &copies[copy].1,
                1.0 / (dim as f32).sqrt(),
                mask.clone(),
                None,
                cap,
            )?;
            Ok(answer.then(|| out.to_dtype(DType::F32)?.flatten_all()?.to_vec1()).transpose()?)
        }))
    };
    let narrow = (workload.suite == "decode").then_some(("f16", DType::F16));
    [("f32", DType::F32)]
        .into_iter()
        .chain(narrow)
        .map(|(name, dtype)| Ok((name, variant(dtype)?)))
        .collect()
}

/// Wraps `multiply(a, b, c)`, where `b` is one copy of whatever `prepare` makes of the `[n, k]` weights.
fn product<B: Send + 'static>(
    workload: &Workload,
    prepare: impl Fn(Vec<f32>) -> B,
    multiply: impl Fn(&[f32], &B, &mut [f32]) -> Result<()> + Send + 'static,
) -> Result<Call> {
    let a = workload.input("a")?;
    let copies = workload.rotation(|_| workload.input("b").map(&prepare))?;
    let mut c = vec![0.0; workload.shape[0] * workload.shape[1]];
    Ok(Box::new(move |copy, answer| {
        multiply(&a, &copies[copy], &mut c).map(|()| answer.then(|| c.clone()))
    }))
}

fn faer(workload: &Workload) -> Result<Variants> {
    use faer::{Accum, MatMut, MatRef, Par};
    let [m, n, k] = workload.dims()?;
    let on = |threads: Par| {
        product(
            workload,
            |b| b,
            move |a, b, c| {
                let a = MatRef::from_row_major_slice(a, m, k);
                let b = MatRef::from_column_major_slice(b, k, n);
                faer::linalg::matmul::matmul(
                    MatMut::from_row_major_slice_mut(c, m, n),
                    Accum::Replace,
                    a,
                    b,
                    1.0,
                    threads,
                );
                Ok(())
            },
        )
    };
    Ok(vec![("threaded", on(Par::rayon(0))?), ("one thread", on(Par::Seq)?)])
}

fn gemm(workload: &Workload) -> Result<Variants> {
    let [m, n, k] = workload.dims()?;
    let call = product(
        workload,
        |b| b,
        move |a, b, c| {
            assert!(a.len() == m * k && b.len() == n * k && c.len() == m * n);
            let c_stride = n as isize;
            let k_stride = k as isize;
            let threads = gemm::Parallelism::Rayon(0);
            // SAFETY: the assertion covers all three matrices.
            unsafe {
                gemm::gemm(
                    m,
                    n,
                    k,
                    c.as_mut_ptr(),
                    1,
                    c_stride,
                    false,
                    a.as_ptr(),
                    1,
                    k_stride,
                    b.as_ptr(),
                    k_stride,
                    1,
                    0.0,
                    1.0,
                    false,
                    false,
                    false,
                    threads,
                )
            };
            Ok(())
        },
    )?;
    Ok(vec![("default", call)])
}

fn rten_gemm(workload: &Workload) -> Result<Variants> {
    let [m, n, k] = workload.dims()?;
    thread_local!(static EXECUTOR: GemmExecutor = GemmExecutor::new());
    let run = move |a: &[f32], b: GemmInputB<'_, f32>, c: &mut [f32]| {
        Ok(EXECUTOR.with(|executor| {
            executor.gemm(
                c,
                GemmInputA::Unpacked(Matrix::from_data([m, k], a)),
                b,
                GemmOptions::default(),
            )
        })?)
    };
    let mut variants = vec![(
        "plain",
        product(
            workload,
            |b| b,
            move |a, b, c| {
                run(a, GemmInputB::Unpacked(Matrix::from_data([n, k], &b[..]).transposed()), c)
            },
        )?,
    )];
    if workload.prepacked {
        let pack = |b: Vec<f32>| {
            EXECUTOR
                .with(|executor| executor.prepack_b(Matrix::from_data([n, k], &b[..]).transposed()))
        };
        variants.push((
            "prepacked",
            product(workload, pack, move |a, b, c| run(a, GemmInputB::Packed(b), c))?,
        ));
    }
    Ok(variants)
}

fn rten_vecmath(workload: &Workload) -> Result<Variants> {
    let x = workload.input("x")?;
    let weight = workload.input("weight")?;
    let bias = workload.input("bias")?;
    let op = workload.op.clone();
    let mut out = Vec::<f32>::with_capacity(x.len());
    let width = workload.shape[1];
    let call: Call = Box::new(move |_, answer| {
        let spare = &mut out.spare_capacity_mut()[..x.len()];
        match &*op {
            "exp" => _ = vecmath::Exp {}.map(&x, spare),
            "log" => _ = vecmath::Ln {}.map(&x, spare),
            "sin" => _ = vecmath::Sin::new().map(&x, spare),
            "tanh" => _ = vecmath::Tanh {}.map(&x, spare),
            "gelu" => _ = vecmath::Gelu {}.map(&x, spare),
            "gelu_tanh" => _ = vecmath::ApproxGelu {}.map(&x, spare),
            "swish" => _ = vecmath::Silu {}.map(&x, spare),
            "softmax" => x
                .chunks(width)
                .zip(spare.chunks_mut(width))
                .for_each(|(x, out)| _ = vecmath::Softmax::new(x, out).dispatch()),
            norm => {
                for (x, out) in x.chunks(width).zip(spare.chunks_mut(width)) {
                    let centred = norm == "layer_norm";
                    let mean =
                        if centred { vecmath::Sum::new(x).dispatch() / width as f32 } else { 0.0 };
                    let scale = 1.0
                        / (vecmath::SumSquareSub::new(x, mean).dispatch() / width as f32 + 1e-5)
                            .sqrt();
                    let options = vecmath::NormalizeOptions {
                        pre_scale_bias: mean,
                        scale,
                        element_scale: Some(&weight),
                        bias: 0.0,
                        element_bias: centred.then_some(&bias),
                    };
                    vecmath::Normalize::new(x, out, options).dispatch();
                }
            }
        }
        // SAFETY: every arm above writes all of the first `x.len()` elements.
        Ok(answer.then(|| unsafe { std::slice::from_raw_parts(out.as_ptr(), x.len()) }.to_vec()))
    });
    Ok(vec![("default", call)])
}
