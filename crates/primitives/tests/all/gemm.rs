use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Guarded, Number, Rng, Tensor, assert_close, assert_same_bits, config, edge_len, indices,
    random, same_on_any_threads,
};

/// The product of `[batch, m, k]` and `[k, n]`, in row-major order.
fn naive(a: &[impl Number], b: &[impl Number], rows: usize, [k, n]: [usize; 2]) -> Vec<f64> {
    (0..rows * n)
        .map(|i| (0..k).map(|p| a[i / n * k + p].to_f64() * b[p * n + i % n].to_f64()).sum())
        .collect()
}

fn floats<A: Float + Number, B: Float + Number, C: Float + Number>(
    [batch, m, n, k]: [usize; 4],
    seed: u64,
) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let shape = [batch, m, n];
    let a = Tensor::<A>::random(rng, &[batch, m, k]);
    let b = Tensor::<B>::random(rng, &[k, n]);
    let old = Tensor::<C>::random(rng, &shape);
    let residual = Tensor::<A>::random(rng, &shape);
    let bias = random::<B>(seed, n);
    let alpha = if rng.bool() { 1.0 } else { -0.5 };
    let beta = if rng.bool() { 0.0 } else { 0.75 };
    let fused = rng.bool();
    let gemm = Gemm::new().alpha(alpha).beta(beta);
    let gemm = if fused {
        gemm.bias(&bias).activation(Function::Tanh).residual(residual.view())
    } else {
        gemm
    };
    let want: Vec<f64> = indices(&shape)
        .zip(naive(&a.to_vec(), &b.to_vec(), batch * m, [k, n]))
        .map(|(i, product)| {
            let sum = f64::from(alpha) * product + f64::from(beta) * old.at(&i);
            if fused { (sum + bias[i[2]].to_f64()).tanh() + residual.at(&i) } else { sum }
        })
        .collect();

    let packed = PackedMatrix::new(b.view())?;
    let results = [Matrix::from(b.view()), (&packed).into()].map(|b| {
        let c = Tensor::<C>::poisoned(rng, &shape);
        let mut c = if beta == 0.0 { c } else { c.filled(|i| C::from_f64(old.at(i))) };
        gemm.run(a.view(), b, c.view_mut()).unwrap();
        c.to_vec()
    });
    assert_close(&results[0], &want, 1e-5 + C::ROUNDING);
    assert_eq!(results[0], results[1]);

    let ids = Vec::from_iter((0..n as u32).rev());
    let mut rows = Tensor::<f32>::poisoned(rng, &[n, k]);
    packed.gather_columns(&ids, rows.view_mut())?;
    assert_close(
        &rows.to_vec(),
        &indices(&[n, k]).map(|i| b.at(&[i[1], n - 1 - i[0]])).collect::<Vec<_>>(),
        0.0,
    );
    Ok(())
}

fn rounded_to_bf16<A: Float + Number, B: Float + Number>(
    [batch, m, n, k]: [usize; 4],
    seed: u64,
) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let a = Tensor::<A>::random(rng, &[batch, m, k]);
    let b = Tensor::<B>::random(rng, &[k, n]);
    let rounded =
        Vec::from_iter(a.to_vec().iter().map(|x| bf16::from_f32(Number::to_f64(*x) as f32)));
    let packed = PackedMatrix::new(b.view())?;
    let results = [Matrix::from(b.view()), (&packed).into()].map(|b| {
        let mut c = Tensor::<f32>::poisoned(rng, &[batch, m, n]);
        Gemm::new().rounding(Rounding::Bf16).run(a.view(), b, c.view_mut()).unwrap();
        c.to_vec()
    });
    assert_close(&results[0], &naive(&rounded, &b.to_vec(), batch * m, [k, n]), 1e-5);
    assert_same_bits(&results[0], &results[1]);
    Ok(())
}

fn integers<A: Number, B: Number>([batch, m, n, k]: [usize; 4], seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let shape = [batch, m, n];
    let a = Tensor::<A>::random(rng, &[batch, m, k]);
    let b = Tensor::<B>::poisoned(rng, &[k, n]).filled(|_| B::from_f64(rng.i8(..).into()));
    let product = naive(&a.to_vec(), &b.to_vec(), batch * m, [k, n]);
    let extra = random::<i32>(seed, n);
    for b in [Matrix::from(b.view()), (&PackedMatrix::new(b.view())?).into()] {
        let mut c = Tensor::<i32>::poisoned(rng, &shape);
        IntegerGemm::new().run(a.view(), b, c.view_mut())?;
        assert_close(&c.to_vec(), &product, 0.0);
        IntegerGemm::new().beta(1.0).compensation(&extra).run(a.view(), b, c.view_mut())?;
        let want: Vec<i32> = product
            .iter()
            .enumerate()
            .map(|(i, &x)| (x as i32).wrapping_mul(2).wrapping_add(extra[i % n]))
            .collect();
        assert_eq!(c.to_vec(), want);
    }
    Ok(())
}

fn sizes() -> impl Strategy<Value = [usize; 4]> {
    (1..3_usize, prop_oneof![8 => 0..15_usize, 1 => edge_len()], edge_len(), edge_len())
        .prop_map(Into::into)
}

proptest! {
    #![proptest_config(config(90))]

    #[test]
    fn float_products(sizes in sizes(), seed: u64) {
        [floats::<f32, f32, f32>, floats::<f32, bf16, f32>, floats::<bf16, f16, f16>][seed as usize % 3](sizes, seed)?;
    }

    #[test]
    fn bf16_products(sizes in sizes(), seed: u64) {
        [rounded_to_bf16::<f32, bf16>, rounded_to_bf16::<f16, bf16>, rounded_to_bf16::<f32, f16>][seed as usize % 3](sizes, seed)?;
    }

    #[test]
    fn integer_products(sizes in sizes(), seed: u64) {
        [integers::<i8, i8>, integers::<u8, i8>, integers::<i16, i16>][seed as usize % 3](sizes, seed)?;
    }

    #[test]
    fn quantised_layers([_, m, n, k] in sizes(), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let [x, weights] = [m, n].map(|rows| Tensor::<f32>::poisoned(rng, &[rows, k]).filled(|i| if i[0] == 1 { 0.0 } else { f32::random(rng) }));
        let [(x_int, x_scales, x_back), (.., w_back)] = [(&x, m), (&weights, n)].map(|(matrix, rows)| {
            let mut ints = Tensor::<i8>::poisoned(rng, &[rows, k]);
            let mut scales = vec![f32::NAN; rows];
            quantize_rows(matrix.view(), ints.view_mut(), &mut scales).unwrap();
            assert!(scales.get(1).is_none_or(|&scale| scale == 1.0));
            let back = Tensor::<f32>::poisoned(rng, &[rows, k]).filled(|i| ints.at(i) as f32 * scales[i[0]]);
            assert!(indices(&[rows, k]).all(|i| (back.at(&i) - matrix.at(&i)).abs() <= 0.501 * f64::from(scales[i[0]])));
            (ints, scales, back)
        });
        let w_back: Vec<f32> = indices(&[k, n]).map(|i| w_back.at(&[i[1], i[0]]) as f32).collect();
        let packed = PackedMatrix::quantized(weights.view().transposed())?;
        let mut c = Tensor::<f32>::poisoned(rng, &[m, n]);
        Gemm::new().run_quantized(x_int.view(), &x_scales, &packed, c.view_mut())?;
        assert_close(&c.to_vec(), &naive(&x_back.to_vec(), &w_back, m, [k, n]), 1e-5);
        Gemm::new().run(x.view(), &packed, c.view_mut())?;
        assert_close(&c.to_vec(), &naive(&x.to_vec(), &w_back, m, [k, n]), 1e-5);

        // Each element of A moves by at most half a step, which is its row's largest over 32,767.
        let x = x.to_vec();
        let mut c = vec![f32::NAN; m * n];
        Gemm::new().rounding(Rounding::I16).run(View::new(&x, &[m, k])?, &packed, ViewMut::new(&mut c, &[m, n])?)?;
        for (i, want) in naive(&x, &w_back, m, [k, n]).into_iter().enumerate() {
            let largest = x[i / n * k..][..k].iter().fold(0.0, |largest, x| x.abs().max(largest));
            let weight: f32 = (0..k).map(|p| w_back[p * n + i % n].abs()).sum();
            prop_assert!((f64::from(c[i]) - want).abs() <= f64::from(0.51 * largest / 32767.0 * weight));
        }
    }
}

#[test]
fn rounded_rows_never_overflow_and_stay_apart() -> Result<()> {
    let run = |rows: &[f32], k: usize| -> Result<Vec<f32>> {
        let m = rows.len();
        let mut c = vec![0.0; rows.len()];
        let ones = PackedMatrix::quantized(View::strided(&[1.0_f32], &[k, 1], &[0, 0])?)?;
        let a = View::strided(rows, &[m, k], &[1, 0])?;
        Gemm::new()
            .rounding(Rounding::I16)
            .run(a, &ones, ViewMut::new(&mut c, &[m, 1])?)
            .map(|()| c)
    };
    for k in [1, 512, 517, 4096, 131_071] {
        let c = run(&[3.0, -1e-20, 0.0, f32::NAN, f32::INFINITY], k)?;
        // All magnitudes are equal, so each is at least 2^24 / k steps, and errs by half of one.
        let bound = 1e-6 + k as f64 / f64::from(1 << 25);
        assert_close(&[c[0] / (3.0 * k as f32), c[1] / (-1e-20 * k as f32)], &[1.0; 2], bound);
        assert!(c[2] == 0.0 && c[3].is_nan() && c[4].is_nan());
    }
    assert_eq!(run(&[1.0], 131_072).unwrap_err().kind(), ErrorKind::Overflow);

    let one = View::new(&[1.0_f32], &[1, 1])?;
    let mut c = [0.0_f32];
    let plain = Gemm::new().rounding(Rounding::I16).run(one, one, ViewMut::new(&mut c, &[1, 1])?);
    assert_eq!(plain.unwrap_err().kind(), ErrorKind::Parameter);
    Ok(())
}

#[test]
fn a_row_ignores_its_neighbours_and_the_threads_in_f32_i16_or_bf16() {
    // One row takes the second depth whole, and the third in more than one go.
    [[300, 450, 333], [37, 130, 580], [37, 70, 8300]].into_iter().for_each(row_against_rows);
}

fn row_against_rows([m, n, k]: [usize; 3]) {
    let a = random::<f32>(1, m * k);
    let b = random::<bf16>(2, k * n);
    let view = View::new(&b, &[k, n]).unwrap();
    let packed = PackedMatrix::new(view).unwrap();
    let quantized = PackedMatrix::quantized(view).unwrap();
    let last = |rows: usize, gemm: Gemm<'_>, b: &PackedMatrix| {
        same_on_any_threads(|| {
            let a = View::new(&a[(m - rows) * k..], &[rows, k]);
            let mut c = vec![f32::NAN; rows * n];
            gemm.run(a.unwrap(), b, ViewMut::new(&mut c, &[rows, n]).unwrap()).unwrap();
            c
        })
    };
    let want = naive(&a, &b, 20, [k, n]);
    assert_close(&last(m, Gemm::new(), &packed)[..20 * n], &want, 3e-8 * k as f64);
    for (gemm, b) in [
        (Gemm::new(), &packed),
        (Gemm::new().rounding(Rounding::I16), &quantized),
        (Gemm::new().rounding(Rounding::Bf16), &packed),
    ] {
        let all = last(m, gemm, b);
        for rows in [1, 2, 3, 4, 5, 6, 7, 37] {
            assert_same_bits(&last(rows, gemm, b), &all[(m - rows) * n..]);
        }
    }
}

/// With many workers for each strip, A is packed once for all of them.
#[test]
fn batches_with_ragged_strips_ignore_the_threads() {
    for [batches, m, n, k] in [[2, 101, 700, 333], [1, 1, 3000, 1024], [3, 50, 9000, 0]] {
        let a = random::<f32>(1, batches * m * k);
        let b = random::<f32>(2, batches * k * n);
        let a = View::new(&a, &[batches, m, k]).unwrap();
        let transposed = View::new(&b, &[batches, n, k]).unwrap().transposed();
        for b in [View::new(&b, &[batches, k, n]).unwrap(), transposed] {
            same_on_any_threads(|| {
                let mut c = vec![f32::NAN; batches * m * n];
                Gemm::new().run(a, b, ViewMut::new(&mut c, &[batches, m, n]).unwrap()).unwrap();
                c
            });
        }
    }
}

#[test]
fn small_products_have_the_bits_of_large_ones() -> Result<()> {
    [80, 77, 65].into_iter().try_for_each(small_against_large)
}

fn small_against_large(n: usize) -> Result<()> {
    let [batches, m, k] = [2, 100, 70];
    let [a_stride, c_stride] = [75, n + 3];
    let a = Guarded::new(&random::<f32>(1, batches * m * a_stride));
    let b = random::<f16>(2, n * k);
    let first = |rows: usize| -> Result<Vec<f32>> {
        let mut c = Guarded::filled(f32::NAN, batches * m * c_stride);
        Gemm::new().run(
            View::new(&a, &[batches, m, a_stride])?
                .narrowed(1, 0..rows)?
                .narrowed(2, 5..a_stride)?,
            View::new(&b, &[n, k])?.transposed(),
            ViewMut::new(&mut c, &[batches, m, c_stride])?
                .narrowed(1, 0..rows)?
                .narrowed(2, 3..c_stride)?,
        )?;
        Ok(c.to_vec())
    };
    for rows in [25, 31, 44] {
        let mut want = first(m)?;
        want.chunks_mut(m * c_stride).for_each(|matrix| matrix[rows * c_stride..].fill(f32::NAN));
        assert_same_bits(&first(rows)?, &want);
    }
    Ok(())
}

#[test]
fn products_deeper_than_one_stretch() -> Result<()> {
    // The last is too large for a worker to keep its rows of A.
    for [m, n, k] in [[1, 20, 70_000], [20, 70, 4400], [130, 130, 1500], [48, 20, 23_000]] {
        // Sums of small whole numbers are exact.
        let whole = |seed, len| random::<i8>(seed, len).into_iter().map(|x| f32::from(x / 16));
        let a = Vec::from_iter(whole(1, m * k));
        let b = Vec::from_iter(whole(2, k * n).map(bf16::from_f32));
        let view = View::new(&b, &[k, n])?;
        let want = naive(&a, &b, m, [k, n]);
        let mut c = vec![f32::NAN; m * n];
        for b in [Matrix::from(view), Matrix::from(&PackedMatrix::new(view)?)] {
            Gemm::new().run(View::new(&a, &[m, k])?, b, ViewMut::new(&mut c, &[m, n])?)?;
            assert_close(&c, &want, 0.0);
        }
    }
    Ok(())
}

#[test]
fn workers_go_from_one_block_of_rows_to_the_next() -> Result<()> {
    floats::<f32, bf16, f32>([3, 130, 330, 140], 1)?;
    integers::<u8, i8>([2, 130, 200, 270], 2)
}

#[test]
fn each_matrix_of_a_batch_has_its_own_b() -> Result<()> {
    let mut c = [f32::NAN; 2];
    Gemm::new().run(
        View::new(&[1.0_f32, 2.0], &[1, 2])?,
        View::new(&[1.0_f32, 1.0, 3.0, 5.0], &[2, 2, 1])?,
        ViewMut::new(&mut c, &[2, 1, 1])?,
    )?;
    assert_eq!(c, [3.0, 13.0]);
    Ok(())
}

#[test]
fn integer_products_are_exact_up_to_their_limits_and_refused_beyond() {
    fn dot<A: Element, B: Element>(a: A, b: B, k: usize) -> Result<i32> {
        let a = [a];
        let b = [b];
        let mut c = [7];
        IntegerGemm::new()
            .run(
                View::strided(&a, &[1, k], &[0, 0])?,
                View::strided(&b, &[k, 1], &[0, 0])?,
                ViewMut::new(&mut c, &[1, 1])?,
            )
            .map(|()| c[0])
    }
    assert_eq!(dot(-128_i8, -128_i8, 131_071), Ok(131_071 * 16384));
    assert_eq!(dot(255_u8, -128_i8, 65_793), Ok(65_793 * -32640));
    assert_eq!(dot(i16::MIN, i16::MIN, 1), Ok(1 << 30));
    for refused in [dot(1_i8, 1_i8, 131_072), dot(1_u8, 1_i8, 65_794), dot(i16::MIN, i16::MIN, 2)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Overflow);
    }
}

#[test]
fn compensation_undoes_the_shift() -> Result<()> {
    let b = View::new(&[3_i8, 4], &[2, 1])?;
    let mut compensation = [0];
    let mut c = [0];
    shift_compensation(b, &mut compensation)?;
    IntegerGemm::new().compensation(&compensation).run(
        View::new(&[129_u8, 126], &[1, 2])?,
        b,
        ViewMut::new(&mut c, &[1, 1])?,
    )?;
    assert_eq!((compensation, c), ([-896], [-5]));
    Ok(())
}

#[test]
fn integer_products_take_any_alpha_and_beta() -> Result<()> {
    let [m, n, k] = [70, 67, 9];
    let a = random::<i8>(1, m * k);
    let b = random::<i8>(2, k * n);
    let earlier = random::<i32>(3, m * n);
    let exact = naive(&a, &b, m, [k, n]);
    let b = View::new(&b, &[k, n])?;
    for [alpha, beta] in [[0.5, 0.0], [1.0, -1.0], [-0.37, 0.25], [3e9, 2.0], [0.0, 1.0]] {
        let mut c = earlier.clone();
        let gemm = IntegerGemm::new().alpha(alpha).beta(beta);
        gemm.run(View::new(&a, &[m, k])?, b, ViewMut::new(&mut c, &[m, n])?)?;
        let want = exact.iter().zip(&earlier).map(|(sum, &old)| {
            let scaled = f64::from(alpha) * sum + f64::from(beta) * f64::from(old);
            scaled.round_ties_even() as i64 as i32
        });
        assert_eq!(c, Vec::from_iter(want));
    }

    let shifted = Vec::from_iter(a.iter().map(|x| x.cast_unsigned() ^ 0x80));
    let shifted = View::new(&shifted, &[m, k])?;
    let mut compensation = vec![0; n];
    let mut c = vec![0; m * n];
    scaled_shift_compensation(b, 0.37, &mut compensation)?;
    let gemm = IntegerGemm::new().alpha(0.37).compensation(&compensation);
    gemm.run(shifted, b, ViewMut::new(&mut c, &[m, n])?)?;
    assert!(c.iter().zip(exact).all(|(&got, sum)| (f64::from(got) - 0.37 * sum).abs() <= 1.001));
    let refused = gemm.beta(f32::NAN).run(shifted, b, ViewMut::new(&mut c, &[m, n])?);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Parameter);
    Ok(())
}

#[test]
fn each_row_of_a_deep_batch_is_rounded_by_its_own_scale() -> Result<()> {
    let [batches, m, k] = [2, 60, 40_001];
    let rows = Vec::from_iter((0..batches * m).map(|row| f16::from_f32(1.0 + row as f32)));
    let ones = PackedMatrix::quantized(View::strided(&[1.0_f32], &[k, 1], &[0, 0])?)?;
    let a = View::strided(&rows, &[batches, m, k], &[m, 1, 0])?;
    let mut c = vec![f32::NAN; batches * m];
    Gemm::new().rounding(Rounding::I16).run(a, &ones, ViewMut::new(&mut c, &[batches, m, 1])?)?;
    assert_close(&c, &Vec::from_iter(rows.iter().map(|x| x.to_f64() * k as f64)), 2e-3);
    Ok(())
}

#[test]
fn a_batch_that_shares_its_weights_has_the_bits_of_its_matrices() -> Result<()> {
    let rng = &mut Rng::with_seed(9);
    let [n, k] = [70, 64];
    for case in 0..200 {
        let [outer, inner, m] = [(); 3].map(|()| [1, 1, 2, 3, 7][rng.usize(..5)]);
        let a = Tensor::<f32>::random(rng, &[outer, inner, m, k]);
        let residual = Tensor::<f32>::random(rng, &[[1, inner][case / 4 % 2], m, n]);
        let residual = residual.view().broadcast(&[outer, inner, m, n])?;
        let plain = Tensor::<f32>::random(rng, &[outer, 1, k, n]);
        let first = plain.view().selected(0, 0)?.selected(0, 0)?;
        let blocks = crate::blocks::random_blocks(rng, BlockFormat::Q4_0, k * n);
        let (packed, rounding) = match case % 4 {
            0 => (None, Rounding::None),
            1 => (Some(PackedMatrix::new(first)?), Rounding::None),
            2 => (Some(PackedMatrix::quantized(first)?), Rounding::I16),
            _ => {
                (Some(PackedMatrix::from_blocks(BlockFormat::Q4_0, &blocks, [k, n])?), Rounding::I8)
            }
        };
        let weights = |plain| packed.as_ref().map_or(Matrix::from(plain), Matrix::from);
        let gemm = Gemm::new().rounding(rounding);
        let mut c = Tensor::<f32>::poisoned(rng, &[outer, inner, m, n]);
        gemm.residual(residual).run(a.view(), weights(plain.view()), c.view_mut())?;
        for (index, got) in c.to_vec().chunks(m * n).enumerate() {
            let [a, residual] = [a.view(), residual]
                .map(|all| all.selected(0, index / inner)?.selected(0, index % inner));
            let b = weights(plain.view().selected(0, index / inner)?.selected(0, 0)?);
            let mut want = vec![f32::NAN; m * n];
            gemm.residual(residual?).run(a?, b, ViewMut::new(&mut want, &[m, n])?)?;
            assert_same_bits(got, &want);
        }
    }
    Ok(())
}
