use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Number, Rng, Tensor, assert_close, assert_same_bits, config, edge_len, indices, random,
    same_on_any_threads,
};

fn softmaxes_and_norms<T: Float + Number>(rows: usize, width: usize, seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let shape = [rows, width];
    let x = Tensor::<T>::poisoned(rng, &shape).filled(|_| T::from_f64(rng.f64() * 12.0 - 6.0));
    let lengths = Vec::from_iter((0..rows).map(|_| rng.usize(..=width)));
    let weight = random::<T>(seed, width);
    let bias = random::<f32>(!seed, width);
    let values: Vec<Vec<f64>> =
        (0..rows).map(|row| (0..width).map(|i| x.at(&[row, i])).collect()).collect();

    macro_rules! expect {
        ($kernel:expr, |$row:ident, $i:ident| $exact:expr) => {{
            let want: Vec<f64> = indices(&shape)
                .map(|index| (index[0], index[1]))
                .map(|($row, $i)| $exact)
                .collect();
            let mut out = Tensor::<f32>::poisoned(rng, &shape);
            let mut own = Tensor::<T>::poisoned(rng, &shape).filled(|i| T::from_f64(x.at(i)));
            $kernel.run(x.view(), out.view_mut())?;
            $kernel.run_in_place(own.view_mut())?;
            assert_close(&out.to_vec(), &want, 1e-6);
            assert_close(&own.to_vec(), &want, 1e-6 + T::ROUNDING);
        }};
    }
    let log_sums = |lengths: &[usize]| {
        Vec::from_iter(
            values
                .iter()
                .zip(lengths)
                .map(|(row, &len)| row[..len].iter().map(|x| x.exp()).sum::<f64>().ln()),
        )
    };
    let whole = log_sums(&vec![width; rows]);
    let cut = log_sums(&lengths);
    let log_cut = |row: usize, i: usize| {
        if i < lengths[row] { values[row][i] - cut[row] } else { f64::NEG_INFINITY }
    };
    expect!(Softmax::new(), |row, i| (values[row][i] - whole[row]).exp());
    expect!(Softmax::new().lengths(&lengths), |row, i| log_cut(row, i).exp());
    expect!(Softmax::new().log().lengths(&lengths), |row, i| log_cut(row, i));

    let means = Vec::from_iter(values.iter().map(|row| row.iter().sum::<f64>() / width as f64));
    let spreads = |centred: f64| {
        Vec::from_iter(values.iter().zip(&means).map(|(row, mean)| {
            (row.iter().map(|x| (x - centred * mean).powi(2)).sum::<f64>() / width as f64 + 0.125)
                .sqrt()
        }))
    };
    let rms = spreads(0.0);
    let deviation = spreads(1.0);
    expect!(Norm::rms(&weight, 0.125), |row, i| values[row][i] / rms[row] * weight[i].to_f64());
    expect!(Norm::rms(&weight, 0.125).one_plus_weight(), |row, i| values[row][i] / rms[row]
        * (1.0 + weight[i].to_f64()));
    expect!(Norm::layer(&weight, 0.125).bias(&bias), |row, i| (values[row][i] - means[row])
        / deviation[row]
        * weight[i].to_f64()
        + f64::from(bias[i]));
    Ok(())
}

fn rotations<T: Float + Number>(pairs: usize, rest: usize, seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let shape = [3, 2, 2 * pairs + rest];
    let positions = [0, 131_071, 9_999_999];
    let x = Tensor::<T>::random(rng, &shape);
    let interleaved = rng.bool();
    let rotary = Rotary::new(2 * pairs, 1e4)?;
    let mut out = Tensor::<T>::poisoned(rng, &shape).filled(|i| T::from_f64(x.at(i)));
    if interleaved { rotary.interleaved() } else { rotary }
        .run_in_place(out.view_mut(), &positions)?;
    let exact = |i: Vec<usize>| {
        if i[2] >= 2 * pairs {
            return x.at(&i);
        }
        let (pair, partner, second) = if interleaved {
            (i[2] / 2, i[2] ^ 1, i[2] % 2 == 1)
        } else {
            (i[2] % pairs, (i[2] + pairs) % (2 * pairs), i[2] >= pairs)
        };
        let (sin, cos) =
            (positions[i[0]] as f64 * 1e4_f64.powf(-(pair as f64) / pairs as f64)).sin_cos();
        x.at(&i) * cos + x.at(&[i[0], i[1], partner]) * if second { sin } else { -sin }
    };
    assert_close(
        &out.to_vec(),
        &indices(&shape).map(exact).collect::<Vec<_>>(),
        3e-7 + T::ROUNDING,
    );
    Ok(())
}

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn along_rows(rows in 0..4_usize, width in prop_oneof![9 => edge_len(), 1 => 1020..1030_usize], seed: u64) {
        [softmaxes_and_norms::<f32>, softmaxes_and_norms::<f16>, softmaxes_and_norms::<bf16>][seed as usize % 3](rows, width, seed)?;
    }

    #[test]
    fn rotary(pairs in 0..70_usize, rest in 0..4_usize, seed: u64) {
        [rotations::<f32>, rotations::<f16>, rotations::<bf16>][seed as usize % 3](pairs, rest, seed)?;
    }
}

#[test]
fn layer_norm_survives_a_mean_far_above_the_spread() -> Result<()> {
    let mut x: Vec<f32> = (0..1002).map(|i| 8e6 + (i % 2) as f32 * 0.5).collect();
    Norm::layer(&[1.0_f32; 1002], 0.0).run_in_place((&mut x[..]).into())?;
    assert_close(&x, &[-1.0, 1.0].repeat(501), 1e-6);
    Ok(())
}

#[test]
fn softmax_keeps_nan_and_hides_negative_infinity() -> Result<()> {
    let mut x = [1.0, f32::NAN, f32::NEG_INFINITY, 1e4, f32::MIN, f32::MIN];
    Softmax::new().run_in_place(ViewMut::new(&mut x, &[3, 2])?)?;
    assert_close(&x, &[f64::NAN, f64::NAN, 0.0, 1.0, 0.5, 0.5], 0.0);
    Ok(())
}

#[test]
fn a_row_ignores_its_neighbours_and_the_threads() {
    let x = random::<f32>(1, 600 * 210);
    let rotary = Rotary::new(210, 1e4).unwrap();
    let from = |first: usize| {
        same_on_any_threads(|| {
            let mut y = x[first * 210..].to_vec();
            let mut view = ViewMut::new(&mut y, &[600 - first, 1, 210]).unwrap();
            Norm::layer(&x[..210], 1e-5).run_in_place(view.reborrow()).unwrap();
            rotary.run_in_place(view.reborrow(), &Vec::from_iter(first..600)).unwrap();
            Softmax::new().run_in_place(view).unwrap();
            y
        })
    };
    assert_same_bits(&from(599), &from(0)[599 * 210..]);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_far_rotation_is_right_or_refused() -> Result<()> {
    // Python's mpmath gives these for the frequency 10^-0.5.
    let rotary = Rotary::new(16, 1e4)?;
    let turned = |position: usize| {
        let mut x = [0.0_f32; 16];
        x[1] = 1.0;
        rotary.run_in_place(ViewMut::new(&mut x, &[1, 1, 16])?, &[position]).map(|()| [x[1], x[9]])
    };
    assert_close(&turned(1 << 28)?, &[0.999961934, 0.008725329], 2e-7);
    assert_close(&turned(1 << 34)?, &[0.848089006, 0.529853789], 4e-6);
    assert_eq!(turned(1 << 40).unwrap_err().kind(), ErrorKind::Overflow);
    Ok(())
}
