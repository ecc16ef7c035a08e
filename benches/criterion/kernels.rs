//! One benchmark for each family of primitives and reductions.

use criterion::{Criterion, criterion_group, criterion_main};
use tilewise_benches::time;
use tilewise_primitives::*;
use tilewise_reduce::Reduction;
use tilewise_testkit::random;

const SIDE: usize = 512;
const SQUARE: [usize; 2] = [SIDE; 2];

macro_rules! bench {
    ($criterion:ident, $name:expr, $call:expr) => {
        $criterion.bench_function(&$name.to_string(), |bencher| time(bencher, || $call));
    };
}

fn square<T>(values: &[T]) -> View<'_, T> {
    View::new(values, &SQUARE).unwrap()
}

fn gemm(criterion: &mut Criterion) {
    let x = random::<f32>(1, SIDE * SIDE);
    let narrow = random::<bf16>(2, SIDE * SIDE);
    let bytes = random::<i8>(3, SIDE * SIDE);
    let shorts = vec![99_i16; SIDE * SIDE];
    let packed = PackedMatrix::new(square(&narrow)).unwrap();
    let quantized = PackedMatrix::quantized(square(&x)).unwrap();
    for rows in [1, 16, SIDE] {
        let mut c = vec![0.0_f32; rows * SIDE];
        let mut sums = vec![0; rows * SIDE];
        let shape = [rows, SIDE];
        let a = square(&x).narrowed(0, 0..rows).unwrap();
        let a_bytes = square(&bytes).narrowed(0, 0..rows).unwrap();
        let a_shorts = square(&shorts).narrowed(0, 0..rows).unwrap();
        bench!(
            criterion,
            format!("gemm/f32 transposed/{rows}"),
            Gemm::new().run(a, square(&x).transposed(), ViewMut::new(&mut c, &shape)?)
        );
        bench!(
            criterion,
            format!("gemm/bf16 packed/{rows}"),
            Gemm::new().run(a, &packed, ViewMut::new(&mut c, &shape)?)
        );
        bench!(
            criterion,
            format!("gemm/int8 weights/{rows}"),
            Gemm::new().run(a, &quantized, ViewMut::new(&mut c, &shape)?)
        );
        bench!(
            criterion,
            format!("gemm/int8 weights, rounded/{rows}"),
            Gemm::new().rounding(Rounding::I16).run(a, &quantized, ViewMut::new(&mut c, &shape)?)
        );
        bench!(
            criterion,
            format!("gemm/quantised/{rows}"),
            Gemm::new().run_quantized(
                a_bytes,
                &x[..rows],
                &quantized,
                ViewMut::new(&mut c, &shape)?
            )
        );
        bench!(
            criterion,
            format!("gemm/i16/{rows}"),
            IntegerGemm::new().run(a_shorts, square(&shorts), ViewMut::new(&mut sums, &shape)?)
        );
    }
}

/// The rows of a decode batch cost the same however their axes are split.
fn batch_shapes(criterion: &mut Criterion) {
    const DEPTH: usize = 4096;
    const WIDTH: usize = 14336;
    let weights = random::<bf16>(1, DEPTH * WIDTH);
    let mut blocks = vec![0; BlockFormat::Q8_0.size_bytes(weights.len()).unwrap()];
    quantize_blocks(BlockFormat::Q8_0, &weights, &mut blocks).unwrap();
    let floats = PackedMatrix::new(View::new(&weights, &[DEPTH, WIDTH]).unwrap());
    let blocks = PackedMatrix::from_blocks(BlockFormat::Q8_0, &blocks, [DEPTH, WIDTH]);
    let a = random::<f32>(2, 32 * DEPTH);
    let mut c = vec![0.0_f32; 32 * WIDTH];
    for (name, b, rounding) in [("bf16", floats, Rounding::None), ("Q8_0", blocks, Rounding::I8)] {
        let b = b.unwrap();
        for rows in [&[32][..], &[32, 1], &[8, 4]] {
            let [a_shape, c_shape] = [DEPTH, WIDTH].map(|len| [rows, &[len]].concat());
            let a = View::new(&a, &a_shape).unwrap();
            bench!(
                criterion,
                format!("batch shapes/{name}/{rows:?}"),
                Gemm::new().rounding(rounding).run(a, &b, ViewMut::new(&mut c, &c_shape)?)
            );
        }
    }
}

fn blocks(criterion: &mut Criterion) {
    let x = random::<f32>(1, SIDE * SIDE);
    for format in [BlockFormat::Q8_0, BlockFormat::Q4_0, BlockFormat::Q4_K] {
        let mut blocks = vec![0; format.size_bytes(x.len()).unwrap()];
        quantize_blocks(format, &x, &mut blocks).unwrap();
        let mut out = x.clone();
        bench!(
            criterion,
            format!("blocks/{format}/quantise"),
            quantize_blocks(format, &x, &mut blocks)
        );
        bench!(
            criterion,
            format!("blocks/{format}/dequantise"),
            dequantize_blocks(format, &blocks, &mut out)
        );
        bench!(
            criterion,
            format!("blocks/{format}/pack"),
            PackedMatrix::from_blocks(format, &blocks, SQUARE)
        );
        let packed = PackedMatrix::from_blocks(format, &blocks, SQUARE).unwrap();
        for rounding in [Rounding::None, Rounding::I8] {
            for rows in [1, 16, SIDE] {
                let a = square(&x).narrowed(0, 0..rows).unwrap();
                let c = &mut out[..rows * SIDE];
                bench!(
                    criterion,
                    format!("blocks/{format}/rounding {rounding:?}/{rows}"),
                    Gemm::new().rounding(rounding).run(a, &packed, ViewMut::new(c, &[rows, SIDE])?)
                );
            }
        }
    }
}

fn elementwise(criterion: &mut Criterion) {
    let x = random::<f32>(1, SIDE * SIDE);
    let bytes = random::<i8>(2, SIDE * SIDE);
    let mut y = x.clone();
    let mut narrow = vec![f16::ZERO; x.len()];
    let mut out_bytes = bytes.clone();
    for function in [
        Function::Exp,
        Function::Log,
        Function::Sin,
        Function::Tanh,
        Function::Erf,
        Function::Gelu,
        Function::Swish,
    ] {
        bench!(criterion, format!("map/{function:?}"), map(function, &x, &mut y));
    }
    bench!(
        criterion,
        "gated",
        gated(Function::Swish, square(&x), square(&x), ViewMut::new(&mut y, &SQUARE)?)
    );
    bench!(
        criterion,
        "gated/clamped SwiGLU",
        clamped_swiglu(square(&x), square(&x), 7.0, ViewMut::new(&mut y, &SQUARE)?)
    );
    bench!(criterion, "combine/f32 row", combine(Op::Add, &x, Operand::Row(&x[..SIDE]), &mut y));
    for (name, operand) in [
        ("row of 2", Operand::Row(&x[..2])),
        ("one for each row of 2", Operand::PerRow(&x[..x.len() / 2])),
        ("one for each row of 512", Operand::PerRow(&x[..SIDE])),
    ] {
        bench!(criterion, format!("combine/f32 {name}"), combine(Op::Add, &x, operand, &mut y));
    }
    bench!(
        criterion,
        "combine/i8 slice",
        combine(Op::Max, &bytes, Operand::Slice(&bytes), &mut out_bytes)
    );
    bench!(criterion, "convert", convert(&x, &mut narrow));
    bench!(criterion, "fill", ViewMut::new(&mut y, &SQUARE).map(|out| fill(out, 1.0)));
    bench!(
        criterion,
        "transpose/f32",
        transpose(square(&x), &[1, 0], ViewMut::new(&mut y, &SQUARE)?)
    );
    bench!(
        criterion,
        "transpose/i8",
        transpose(square(&bytes), &[1, 0], ViewMut::new(&mut out_bytes, &SQUARE)?)
    );
}

fn rows(criterion: &mut Criterion) {
    let x = random::<f32>(1, SIDE * SIDE);
    let rotary = Rotary::new(64, 1e4).unwrap();
    let positions = Vec::from_iter(0..SIDE);
    let mut y = x.clone();
    let mut bytes = vec![0; x.len()];
    let mut scales = [0.0; SIDE];
    let mut ids = [0; 40];
    bench!(criterion, "softmax", Softmax::new().run(square(&x), ViewMut::new(&mut y, &SQUARE)?));
    bench!(
        criterion,
        "norm/layer",
        Norm::layer(&x[..SIDE], 1e-5).run(square(&x), ViewMut::new(&mut y, &SQUARE)?)
    );
    bench!(
        criterion,
        "norm/rms",
        Norm::rms(&x[..SIDE], 1e-5).run(square(&x), ViewMut::new(&mut y, &SQUARE)?)
    );
    bench!(
        criterion,
        "rotary",
        rotary.run_in_place(ViewMut::new(&mut y, &[SIDE, 8, 64])?, &positions)
    );
    bench!(
        criterion,
        "quantize",
        quantize_rows(square(&x), ViewMut::new(&mut bytes, &SQUARE)?, &mut scales)
    );
    bench!(criterion, "logits/top_k", top_k(&x[..49_152], &mut ids));
    bench!(
        criterion,
        "logits/sample",
        Sampler::new().temperature(0.01).top_p(0.9).sample(&x[..49_152], 0.5)
    );
    // From a flat distribution, in which top-p keeps most tokens, to one in which it keeps a few.
    for temperature in [10.0, 1.0, 0.1, 0.001] {
        bench!(
            criterion,
            format!("logits/top-p of 150,000/{temperature}"),
            Sampler::new().temperature(temperature).top_p(0.9).sample(&x[..150_000], 0.5)
        );
    }
}

fn reductions(criterion: &mut Criterion) {
    let x = random::<f32>(1, SIDE * SIDE);
    let narrow = random::<f16>(2, SIDE * SIDE);
    let mut out = [0.0; SIDE];
    let mut halves = [f16::ZERO; SIDE];
    let mut places = [0; SIDE];
    for axes in [[0], [1]] {
        let how = Reduction::over(&axes);
        bench!(
            criterion,
            format!("reduce/sum/{axes:?}"),
            how.sum(square(&x), out.as_mut_slice().into())
        );
        bench!(
            criterion,
            format!("reduce/max f16/{axes:?}"),
            how.max(square(&narrow), halves.as_mut_slice().into())
        );
        bench!(
            criterion,
            format!("reduce/log_sum_exp/{axes:?}"),
            how.log_sum_exp(square(&x), out.as_mut_slice().into())
        );
        bench!(
            criterion,
            format!("reduce/argmax/{axes:?}"),
            how.argmax(square(&x), places.as_mut_slice().into())
        );
    }
}

criterion_group!(benches, gemm, batch_shapes, blocks, elementwise, rows, reductions);
criterion_main!(benches);
