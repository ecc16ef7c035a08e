use proptest::prelude::*;
use proptest::sample::select;
use tilewise_primitives::BlockFormat::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Guarded, Rng, Tensor, assert_close, assert_same_bits, config, edge_len, random,
    same_on_any_threads,
};

const ROUNDINGS: [Rounding; 2] = [Rounding::None, Rounding::I8];

/// Random bits, except that the scales are finite and about 2^-10.
pub(crate) fn random_blocks(rng: &mut Rng, format: BlockFormat, weights: usize) -> Vec<u8> {
    let scales: &[usize] = match format {
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[1, 3],
        Q2_K => &[81, 83],
        Q3_K => &[109],
        Q6_K => &[209],
        MXFP4 => &[],
        _ => &[1],
    };
    let mut blocks = vec![0; format.size_bytes(weights).unwrap()];
    rng.fill(&mut blocks);
    for block in blocks.chunks_mut(format.block_bytes()) {
        scales.iter().for_each(|&top| block[top] = block[top] & 0x87 | 0x10);
        if format == MXFP4 {
            block[0] = 118 + block[0] % 4;
        }
    }
    blocks
}

fn dequantized(format: BlockFormat, blocks: &[u8]) -> Vec<f32> {
    let mut weights = vec![f32::NAN; blocks.len() / format.block_bytes() * format.block_len()];
    dequantize_blocks(format, blocks, &mut weights).unwrap();
    weights
}

fn product<'a>(
    gemm: Gemm<'_>,
    a: &[f32],
    b: impl Into<Matrix<'a>>,
    [m, n, k]: [usize; 3],
) -> Vec<f32> {
    let mut c = Guarded::filled(f32::NAN, m * n);
    gemm.run(View::new(a, &[m, k]).unwrap(), b, ViewMut::new(&mut c, &[m, n]).unwrap()).unwrap();
    c.to_vec()
}

/// The roundings to bytes that suit a format, each with the activations that share a scale.
fn byte_roundings(format: BlockFormat) -> impl Iterator<Item = (Rounding, usize)> {
    [(Rounding::I8, 32), (Rounding::I8Per256, 256)]
        .into_iter()
        .filter(move |&(_, span)| span <= format.block_len())
}

/// Activations as those roundings document them.
fn rounded(a: &[f32], span: usize) -> Vec<f64> {
    let round_group = |group: &[f32]| {
        let scale = group.iter().fold(1e-30_f32, |largest, x| largest.max(x.abs())) / 127.0;
        let step = |x: &f32| f64::from((x * (1.0 / scale)).round_ties_even()) * f64::from(scale);
        Vec::from_iter(group.iter().map(step))
    };
    a.chunks(span).flat_map(round_group).collect()
}

fn check_against_f64(a: &[f64], weights: &[f32], got: &[f32], [_, n, k]: [usize; 3]) {
    for (index, &got) in got.iter().enumerate() {
        let terms = (0..k).map(|i| a[index / n * k + i] * f64::from(weights[index % n * k + i]));
        let error = (f64::from(got) - terms.clone().sum::<f64>()).abs();
        assert!(
            error <= 1e-6 * terms.map(f64::abs).sum::<f64>(),
            "element {index} is {error:e} off"
        );
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn products_are_right_and_rows_have_the_same_bits_alone(
        format in select(BlockFormat::ALL), m in 0..27_usize, n in edge_len(), k in 0..800_usize, seed: u64,
    ) {
        let k = k - k % format.block_len();
        let rng = &mut Rng::with_seed(seed);
        // The blocks end at a guard page, wherever that makes them start.
        let blocks = Guarded::new(&random_blocks(rng, format, n * k));
        let weights = dequantized(format, &blocks);
        let b = PackedMatrix::from_blocks(format, &blocks, [k, n])?;
        prop_assert!(b.size_bytes() as f64 <= 1.02 * blocks.len() as f64);
        let mut gathered = vec![f32::NAN; n * k];
        b.gather_columns(&Vec::from_iter(0..n as u32), ViewMut::new(&mut gathered, &[n, k])?)?;
        assert_same_bits(&gathered, &weights);

        let a = Guarded::new(&random::<f32>(seed, m * k));
        let shape = [m, n, k];
        let same_alone = |rounding| {
            let gemm = Gemm::new().rounding(rounding);
            let whole = product(gemm, &a, &b, shape);
            for row in 0..m {
                assert_same_bits(&product(gemm, &a[row * k..][..k], &b, [1, n, k]), &whole[row * n..][..n]);
            }
            whole
        };
        let plain = product(Gemm::new(), &a, View::new(&weights, &[n, k])?.transposed(), shape);
        assert_same_bits(&same_alone(Rounding::None), &plain);
        for (rounding, span) in byte_roundings(format) {
            check_against_f64(&rounded(&a, span), &weights, &same_alone(rounding), shape);
        }
    }

    #[test]
    fn int8_weights_take_activations_in_bytes(m in 0..27_usize, n in edge_len(), k in 1..800_usize, seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let codes = Vec::from_iter((0..n * k).map(|_| rng.i8(..)));
        let scales = Vec::from_iter((0..n).map(|_| 2_f32.powi(rng.i32(-9..0))));
        let b = PackedMatrix::from_quantized(View::new(&codes, &[n, k])?.transposed(), &scales)?;
        let weights = Vec::from_iter((0..n * k).map(|i| f32::from(codes[i]) * scales[i / k]));
        let (a, gemm) = (Guarded::new(&random::<f32>(seed, m * k)), Gemm::new().rounding(Rounding::I8));
        let whole = product(gemm, &a, &b, [m, n, k]);
        check_against_f64(&Vec::from_iter(a.chunks(k).flat_map(|row| rounded(row, 32))), &weights, &whole, [m, n, k]);
        for row in 0..m {
            assert_same_bits(&product(gemm, &a[row * k..][..k], &b, [1, n, k]), &whole[row * n..][..n]);
        }
    }

    #[test]
    fn options_batches_and_strides_work_as_on_plain_weights(
        format in select(BlockFormat::ALL), batch in 1..3_usize, m in 1..15_usize, n in 1..70_usize, seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let b = PackedMatrix::from_blocks(format, &random_blocks(rng, format, n * 256), [256, n])?;
        let a = Tensor::<bf16>::random(rng, &[batch, m, 256]);
        let wide = Vec::from_iter(a.to_vec().iter().map(|x| x.to_f32()));
        let residual = Tensor::<f16>::random(rng, &[batch, m, n]);
        let bias = random::<f32>(seed, n);
        let old = random::<f32>(!seed, batch * m * n);
        let mut shared = RoundedRows::new();
        for rounding in byte_roundings(format).map(|(rounding, _)| rounding).chain([Rounding::None]) {
            let gemm = Gemm::new().rounding(rounding);
            let plain = product(gemm, &wide, &b, [batch * m, n, 256]);
            let want = Vec::from_iter(residual.to_vec().iter().enumerate().map(|(i, residual)| {
                f64::from((0.5 * plain[i] + bias[i % n] + 2.0 * old[i]).max(0.0)) + residual.to_f64()
            }));
            let gemm = gemm.alpha(0.5).beta(2.0).bias(&bias).activation(Function::Relu).residual(residual.view());
            let mut c = old.clone();
            gemm.run(a.view(), &b, ViewMut::new(&mut c, &[batch, m, n])?)?;
            assert_close(&c, &want, 1e-6);
            if rounding != Rounding::None {
                shared.round_with(rounding, a.view())?;
                let mut again = old.clone();
                gemm.run_rounded(&shared, &b, ViewMut::new(&mut again, &[batch, m, n])?)?;
                assert_same_bits(&again, &c);
            }
        }
    }
}

#[test]
fn tall_products_do_not_depend_on_the_threads() {
    let shape @ [m, n, k] = [301, 130, 512];
    let a = random::<f32>(1, m * k);
    let blocks = random_blocks(&mut Rng::with_seed(2), Q4_K, n * k);
    let b = PackedMatrix::from_blocks(Q4_K, &blocks, [k, n]).unwrap();
    let run =
        |rounding| same_on_any_threads(|| product(Gemm::new().rounding(rounding), &a, &b, shape));
    run(Rounding::None);
    for (rounding, span) in byte_roundings(Q4_K) {
        check_against_f64(&rounded(&a, span), &dequantized(Q4_K, &blocks), &run(rounding), shape);
    }
}

#[test]
fn a_scale_for_256_is_refused_where_it_would_span_several_blocks() {
    let b = PackedMatrix::from_blocks(Q4_0, &[0; 8 * 18], [256, 1]).unwrap();
    let (a, mut c) = (View::new(&[0.0_f32; 256], &[1, 256]).unwrap(), [0.0_f32]);
    let error =
        Gemm::new().rounding(Rounding::I8Per256).run(a, &b, ViewMut::new(&mut c, &[1, 1]).unwrap());
    assert_eq!(
        error.unwrap_err().to_string(),
        "rounding is I8Per256, but b holds Q4_0, which takes None or Bf16 or I8"
    );
    let error = RoundedRows::new().round_with(Rounding::I16, a).unwrap_err();
    assert_eq!(error.to_string(), "rounding is I16, but I8 or I8Per256 is expected");
}

/// Codes and activations at their extremes would saturate any sum that is too narrow.
#[test]
fn the_largest_integer_sums_are_exact() {
    for (&format, byte) in
        BlockFormat::ALL.iter().flat_map(|f| [0x00, 0x77, 0x7F, 0x80, 0xFF].map(|b| (f, b)))
    {
        let mut blocks = vec![byte; format.size_bytes(256).unwrap()];
        let tame = random_blocks(&mut Rng::with_seed(0), format, 256);
        let at = match format {
            Q2_K => 80..84,
            Q3_K => 108..110,
            Q6_K => 208..210,
            MXFP4 => 0..1,
            Q4_1 | Q5_1 | Q4_K | Q5_K => 0..4,
            _ => 0..2,
        };
        blocks
            .chunks_mut(format.block_bytes())
            .for_each(|block| block[at.clone()].copy_from_slice(&tame[at.clone()]));
        let b = PackedMatrix::from_blocks(format, &blocks, [256, 1]).unwrap();
        for ((rounding, _), value) in byte_roundings(format).flat_map(|r| [(r, -127.0), (r, 127.0)])
        {
            let a = [value; 19 * 256];
            let got = product(Gemm::new().rounding(rounding), &a, &b, [19, 1, 256]);
            check_against_f64(&a.map(f64::from), &dequantized(format, &blocks), &got, [19, 1, 256]);
        }
    }
}

/// One block times 32 activations of one value, alone and in a batch, with each rounding.
#[track_caller]
fn assert_dot(format: BlockFormat, block: &[&[u8]], activation: f32, want: f32) {
    let b = PackedMatrix::from_blocks(format, &block.concat(), [32, 1]).unwrap();
    for (rounding, m) in ROUNDINGS.into_iter().flat_map(|rounding| [(rounding, 1), (rounding, 19)])
    {
        for got in
            product(Gemm::new().rounding(rounding), &vec![activation; m * 32], &b, [m, 1, 32])
        {
            assert!((got / want - 1.0).abs() < 3e-7, "{got} with {rounding:?}, not {want}");
        }
    }
}

#[test]
fn nibbles_are_elements_j_and_j_plus_16() {
    let mut want = [0.0; 32];
    want[0] = -7.0;
    want[16] = 7.0;
    let block = [&[0x00, 0x3C, 0xF1][..], &[0x88; 15]].concat();
    assert_eq!(dequantized(Q4_0, &block), want);
    let identity = Vec::from_iter((0..32 * 32).map(|i| if i % 33 == 0 { 127.0 } else { 0.0 }));
    let b = PackedMatrix::from_blocks(Q4_0, &block, [32, 1]).unwrap();
    for rounding in ROUNDINGS {
        let got = product(Gemm::new().rounding(rounding), &identity, &b, [32, 1, 32]);
        assert_eq!(got, want.map(|weight| 127.0 * weight));
    }
}

#[test]
fn a_block_sum_is_wider_than_f16() {
    assert_dot(Q4_1, &[&[0x00, 0x3C, 0x00, 0x3C], &[0x00; 16]], 4000.0, 128_000.0);
}

#[test]
fn weights_of_minus_128_do_not_wrap() {
    assert_dot(Q8_0, &[&[0x00, 0x3C], &[0x80; 32]], -1.0, 4096.0);
}

#[test]
fn subnormal_scales_are_kept() {
    let block: [&[u8]; 2] = [&[0x01, 0x00], &[0x7F; 32]];
    assert_eq!(dequantized(Q8_0, &block.concat()), [7.56979e-6; 32]);
    assert_dot(Q8_0, &block, 1.0, 32.0 * 7.56979e-6);
    let least = [&[0x00][..], &[0x22; 16]].concat();
    assert_eq!(dequantized(MXFP4, &least), [f32::MIN_POSITIVE / 2.0; 32]);
    assert_dot(MXFP4, &[&least], 1024.0, 16384.0 * f32::MIN_POSITIVE);
}

#[test]
fn a_rounded_nan_or_infinity_spoils_its_own_row_alone() {
    for &format in BlockFormat::ALL {
        let blocks = random_blocks(&mut Rng::with_seed(3), format, 5 * 512);
        let b = PackedMatrix::from_blocks(format, &blocks, [512, 5]).unwrap();
        let mut a = random::<f32>(4, 4 * 512);
        a[3] = f32::NAN;
        a[2 * 512 + 300] = f32::NEG_INFINITY;
        let c = product(Gemm::new().rounding(Rounding::I8), &a, &b, [4, 5, 512]);
        assert!(c.iter().enumerate().all(|(i, x)| x.is_nan() == (i / 5 % 2 == 0)), "{format}");
    }
}

/// The bounds are the errors of ggml's quantisers on the same weights.
#[test]
fn quantising_loses_no_more_than_ggml() {
    let uniform =
        |i: u64| ((i * i).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as f32 / 8_388_608.0 - 1.0;
    let flat = Vec::from_iter((0..1 << 15).map(uniform));
    let peaked = Vec::from_iter(flat.iter().map(|x| x * x * x * x * x));
    let positive = Vec::from_iter(flat.iter().map(|x| x + 3.0));
    let tiny = Vec::from_iter(flat.iter().map(|x| x / 4096.0));
    for (format, bounds) in [
        (Q8_0, [2.16328e-03, 1.71190e-03, 8.83228e-03, 1.29851e-06]),
        (Q4_0, [3.74027e-02, 2.45632e-02, 1.40614e-01, 9.13139e-06]),
        (Q4_K, [3.13926e-02, 2.22018e-02, 6.78762e-02, 8.89336e-06]),
    ] {
        for (weights, bound) in [&flat, &peaked, &positive, &tiny].into_iter().zip(bounds) {
            let mut blocks = Guarded::new(&vec![0xFF; format.size_bytes(weights.len()).unwrap()]);
            quantize_blocks(format, weights, &mut blocks).unwrap();
            let errors = dequantized(format, &blocks).into_iter().zip(weights);
            let squares: f64 = errors.map(|(got, want)| f64::from(got - want).powi(2)).sum();
            let rms = (squares / weights.len() as f64).sqrt();
            assert!(rms <= bound, "{format} loses {rms:e}, and ggml {bound:e}");
        }
        let mut blocks = vec![0xFF; format.size_bytes(256).unwrap()];
        quantize_blocks(format, &[0.0_f32; 256], &mut blocks).unwrap();
        assert_eq!(dequantized(format, &blocks), [0.0; 256]);
    }
}

/// Below 2^-14, an f16 scale is a multiple of 2^-24, so no grid is finer than that.
#[test]
fn tiny_weights_are_neither_clipped_nor_lost() {
    let round_trip = |format: BlockFormat, weights: &[f32]| {
        let mut blocks = vec![0; format.size_bytes(weights.len()).unwrap()];
        quantize_blocks(format, weights, &mut blocks).unwrap();
        dequantized(format, &blocks)
    };
    for (format, levels) in [(Q8_0, 127.0), (Q4_0, 7.0), (Q4_K, 7.0)] {
        for magnitude in [1e-3, 1e-4, 1e-5, 3e-6, 1e-6, 2e-7] {
            for weight in [magnitude, -magnitude] {
                let step = magnitude / levels + 2.0_f32.powi(-24);
                for got in round_trip(format, &[weight; 256]) {
                    assert!((got - weight).abs() <= step / 2.0, "{format}: {weight} is {got}");
                }
            }
        }
    }
}

#[test]
fn given_bytes_and_scales_are_used_as_they_are() -> Result<()> {
    let b = PackedMatrix::from_quantized(View::new(&[1, -128, 3, 127], &[2, 2])?, &[0.5, -2.0])?;
    assert_eq!(product(Gemm::new(), &[1.0, 2.0], &b, [1, 2, 2]), [3.5, -252.0]);
    // With -128 among the weights, the largest rounded row must still fit an `i32`.
    let least = vec![-128; 1 << 16];
    let b = PackedMatrix::from_quantized(View::new(&least, &[least.len(), 1])?, &[1.0])?;
    let got = product(
        Gemm::new().rounding(Rounding::I16),
        &vec![-1.0; least.len()],
        &b,
        [1, 1, least.len()],
    );
    assert_close(&got, &[128.0 * 65536.0], 1e-6);
    Ok(())
}

#[test]
fn refusals_name_their_cause() -> Result<()> {
    let blocks = PackedMatrix::from_blocks(Q4_0, &[0; 18], [32, 1])?;
    let floats = View::new(&[0.0_f32; 32], &[1, 32])?;
    let bytes = View::new(&[0_i8; 32], &[1, 32])?;
    let mut c = [7.0_f32];
    let mut c = ViewMut::new(&mut c, &[1, 1])?;
    let mut out = [7; 18];
    let errors = [
        "Q4_2".parse::<BlockFormat>().map(drop),
        PackedMatrix::from_blocks(Q4_K, &[0; 144], [32, 8]).map(drop),
        PackedMatrix::from_blocks(Q4_0, &[0; 19], [32, 1]).map(drop),
        PackedMatrix::from_quantized(bytes, &[1.0]).map(drop),
        Gemm::new().rounding(Rounding::I16).run(floats, &blocks, c.reborrow()),
        Gemm::new().rounding(Rounding::I8).run(floats, floats.transposed(), c.reborrow()),
        Gemm::new().run_rounded(&RoundedRows::new(), &blocks, c.reborrow()),
        Gemm::new().run_quantized(bytes, &[1.0], &blocks, c.reborrow()),
        IntegerGemm::new().run(bytes, &blocks, ViewMut::new(&mut [0], &[1, 1])?),
        RoundedRows::new().round(floats.transposed()),
        quantize_blocks(IQ4_NL, &[0.0_f32; 32], &mut out),
        quantize_blocks(Q4_0, &[f32::NAN; 32], &mut out),
        quantize_blocks(Q4_0, &[1e6_f32; 32], &mut out),
    ];
    insta::assert_snapshot!(errors.map(|error| error.unwrap_err().to_string()).join("\n"));
    assert_eq!((c.as_view().get(&[0, 0]), out), (Some(&7.0), [7; 18]));
    Ok(())
}
