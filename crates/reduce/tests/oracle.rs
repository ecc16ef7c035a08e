//! Every reduction, over any axes and layout, against naive arithmetic.

use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_reduce::*;
use tilewise_testkit::{
    Number, Rng, Tensor, WildLayout, assert_close, assert_successes, config, edge_len, indices,
    random, same_on_any_threads, wild_layout, wild_size,
};

/// The first NaN, or else the first extreme.
fn first_extreme(values: &[f64], sign: f64) -> usize {
    let best = values.iter().map(|x| x * sign).fold(f64::NEG_INFINITY, f64::max);
    values
        .iter()
        .position(|x| x.is_nan())
        .or_else(|| values.iter().position(|x| x * sign == best))
        .unwrap()
}

fn check<T: Reducible<Sum: Number, Magnitude: Into<f64>> + Number>(
    shape: &[usize],
    seed: u64,
    range: [f64; 2],
) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let float = T::ROUNDING > 0.0;
    let mut axes: Vec<usize> = (0..shape.len()).filter(|_| rng.bool()).collect();
    rng.shuffle(&mut axes);
    let specials = [f64::NAN, -f64::NAN, range[0], range[1], 0.0, -0.0];
    let rarity = [1, 40, usize::MAX][rng.usize(..3)];
    let pool = &specials[rng.usize(..6)..];
    let x = Tensor::<T>::poisoned(rng, shape).filled(|_| {
        if rng.usize(..rarity) == 0 {
            T::from_f64(pool[rng.usize(..pool.len())])
        } else {
            T::random(rng)
        }
    });

    let kept_axes: Vec<usize> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let kept: Vec<usize> = kept_axes.iter().map(|&axis| shape[axis]).collect();
    let mut groups = vec![Vec::new(); kept.iter().product()];
    for index in indices(shape) {
        groups[kept_axes.iter().fold(0, |flat, &axis| flat * shape[axis] + index[axis])]
            .push(x.at(&index));
    }
    let want = |reduce: &dyn Fn(&[f64]) -> f64| -> Vec<f64> {
        groups.iter().map(|group| reduce(group)).collect()
    };
    let extreme = |group: &[f64], sign: f64, empty: f64| {
        if group.is_empty() { empty } else { group[first_extreme(group, sign)] }
    };
    let total = |group: &[f64], power: u32, times: i128| match float {
        true => times as f64 * group.iter().map(|x| x.powi(power as i32)).sum::<f64>(),
        false => {
            f64::from((times * group.iter().map(|&x| (x as i128).pow(power)).sum::<i128>()) as i32)
        }
    };
    let once = Reduction::over(&axes);
    let x = x.view();
    let out_shape = if rng.bool() {
        kept.clone()
    } else {
        (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect()
    };

    macro_rules! expect {
        ($method:ident -> $type:ty, $tolerance:expr, $($how:expr => $oracle:expr),+) => {{
            let mut out = Tensor::<$type>::poisoned(rng, &out_shape);
            $(
                $how.$method(x, out.view_mut())?;
                assert_close(&out.to_vec(), &want(&$oracle), $tolerance);
            )+
        }};
    }
    let twice = once.accumulate();
    let slack = if float { 1e-5 } else { 0.0 };
    expect!(sum -> T::Sum, slack, once => |g| total(g, 1, 1), twice => |g| total(g, 1, 2));
    expect!(sum_squares -> T::Sum, slack, once => |g| total(g, 2, 1), twice => |g| total(g, 2, 2));
    expect!(mean -> f32, 1e-6, once => |g| g.iter().sum::<f64>() / g.len() as f64);
    expect!(min -> T, 0.0, once => |g| extreme(g, -1.0, range[1]), twice => |g| extreme(g, -1.0, range[1]));
    expect!(max -> T, 0.0, once => |g| extreme(g, 1.0, range[0]), twice => |g| extreme(g, 1.0, range[0]));
    let log_sum = |group: &[f64], times: f64| match extreme(group, 1.0, f64::NEG_INFINITY) {
        max if max.is_finite() => {
            max + (times * group.iter().map(|x| (x - max).exp()).sum::<f64>()).ln()
        }
        special => special,
    };
    expect!(log_sum_exp -> f32, 1e-6, once => |g| log_sum(g, 1.0), twice => |g| log_sum(g, 2.0));

    let [mut least, mut greatest] = [(); 2].map(|()| Tensor::<T>::poisoned(rng, &out_shape));
    for how in [once, twice] {
        how.min_max(x, least.view_mut(), greatest.view_mut())?;
        assert_close(&least.to_vec(), &want(&|g| extreme(g, -1.0, range[1])), 0.0);
        assert_close(&greatest.to_vec(), &want(&|g| extreme(g, 1.0, range[0])), 0.0);
    }
    let mut magnitudes = vec![T::Magnitude::default(); groups.len()];
    once.abs_max(x, ViewMut::new(&mut magnitudes, &kept)?)?;
    for (got, want) in magnitudes
        .into_iter()
        .map(Into::into)
        .zip(want(&|g| extreme(&g.iter().map(|x| x.abs()).collect::<Vec<_>>(), 1.0, 0.0)))
    {
        assert!(got == want || (want.is_nan() && got.is_nan()), "{got} is not {want}");
    }
    for (method, sign) in
        [(Reduction::argmin as fn(_, _, ViewMut<'_, usize>) -> _, -1.0), (Reduction::argmax, 1.0)]
    {
        let mut places = vec![usize::MAX; groups.len()];
        match method(&once, x, ViewMut::new(&mut places, &kept)?) {
            Ok(()) => assert_eq!(
                places,
                groups.iter().map(|group| first_extreme(group, sign)).collect::<Vec<_>>()
            ),
            Err(_) => assert!(axes.iter().any(|&axis| shape[axis] == 0)),
        }
    }
    Ok(())
}

fn check_type(index: usize, shape: &[usize], seed: u64) -> Result<()> {
    let floats = [f64::NEG_INFINITY, f64::INFINITY];
    match index {
        0 => check::<f32>(shape, seed, floats),
        1 => check::<f16>(shape, seed, floats),
        2 => check::<bf16>(shape, seed, floats),
        3 => check::<i8>(shape, seed, [-128.0, 127.0]),
        4 => check::<u8>(shape, seed, [0.0, 255.0]),
        5 => check::<i16>(shape, seed, [-32768.0, 32767.0]),
        _ => check::<i32>(shape, seed, [i32::MIN.into(), i32::MAX.into()]),
    }
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn any_axes_of_any_view(mut shape in vec(prop_oneof![1 => Just(0), 20 => 1..5_usize, 3 => 15..19_usize], 0..3), long in edge_len(), kind in 0..7_usize, seed: u64) {
        shape.insert(seed as usize % (shape.len() + 1), long);
        check_type(kind, &shape, seed)?;
    }

    fn wild_case(x in wild_layout(0..5), axes in vec(wild_size(), 0..3), out in wild_layout(0..4), fit: bool) {
        let kept = Vec::from_iter((0..x.shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| x.shape[axis]));
        let count = axes.iter().filter_map(|&axis| x.shape.get(axis)).fold(1_usize, |count, &extent| count.saturating_mul(extent));
        let out = if fit { out.reshaped(&kept) } else { out };
        let ones = WildLayout::memory(1_i8);
        let how = Reduction::over(&axes);
        // A valid reduction that is this long would never end.
        let (Ok(x), ..10_000) = (x.view(&ones), count) else { return Ok(()) };
        out.check_output(-7, |sum| sum as usize == count, |out| how.sum(x, out));
        out.check_output(-7, |sum| sum + 7 == count as i32, |out| how.accumulate().sum_squares(x, out));
        out.check_output(-7.0, |mean| mean == 1.0 || count == 0, |out| how.mean(x, out));
        out.check_output(-7.0, |y| (y - 1.0 - (count as f32).ln()).abs() < 1e-5 || count == 0, |out| how.log_sum_exp(x, out));
        out.check_output(-7, |min| min == 1 || count == 0, |out| how.min(x, out));
        out.check_output(-7, |max| max == 1 || count == 0, |out| how.max(x, out));
        out.check_output(-7, |min| min == 1 || count == 0, |out| how.min_max(x, out, ViewMut::new(&mut [0; 1000][..kept.iter().product::<usize>().min(1000)], &kept)?));
        out.check_output(7, |max| max == 1 || count == 0, |out| how.abs_max(x, out));
        out.check_output(7, |index| index == 0, |out| how.argmin(x, out));
        out.check_output(7, |index| index == 0, |out| how.argmax(x, out));
    }
}

#[test]
fn reductions_that_are_cut_into_parts() -> Result<()> {
    let shapes = [[70_000, 5], [2, 140_000], [130, 2100], [70_000, 5], [1, 400_000]];
    for (seed, shape) in shapes.iter().enumerate() {
        check_type([0, 3][seed % 2], shape, seed as u64)?;
    }
    Ok(())
}

#[test]
fn long_sums_are_accurate_along_either_axis() -> Result<()> {
    let pi: Vec<f32> =
        (0..1_000_000).map(f64::from).map(|i| (0.5 / ((i + 0.25) * (i + 0.75))) as f32).collect();
    let ones = vec![f16::ONE; (1 << 24) + 2];
    let columns: Vec<f32> = pi.iter().flat_map(|&term| [term; 4]).collect();
    let mut out = [0.0_f32; 4];
    Reduction::over(&[0]).sum(View::new(&columns, &[pi.len(), 4])?, (&mut out[..]).into())?;
    for got in out.into_iter().chain([sum(&pi)]) {
        assert!(
            (f64::from(got) - (std::f64::consts::PI - 5e-7)).abs() <= 8.0 * f64::from(f32::EPSILON)
        );
    }
    assert_eq!(sum(&ones), 16_777_218.0);
    let tall = vec![f16::ONE; 4 * ones.len()];
    Reduction::over(&[0]).sum(View::new(&tall, &[ones.len(), 4])?, (&mut out[..]).into())?;
    assert_eq!(out, [16_777_218.0; 4]);
    Ok(())
}

#[test]
fn columns_do_not_depend_on_where_a_matrix_starts() -> Result<()> {
    let (rows, columns) = (400, 96);
    let data = random::<i16>(1, rows * columns + 32);
    for start in 0..32 {
        let x = &data[start..][..rows * columns];
        let mut sums = vec![0; columns];
        Reduction::over(&[0]).sum(View::new(x, &[rows, columns])?, (&mut sums[..]).into())?;
        let sum = |column: usize| x[column..].iter().step_by(columns).map(|&x| i32::from(x)).sum();
        assert_eq!(sums, Vec::<i32>::from_iter((0..columns).map(sum)), "from {start}");
    }
    Ok(())
}

#[test]
fn extreme_bytes_add_up_exactly() -> Result<()> {
    let len = 10_007;
    let mut sums = [0, 0];
    let how = Reduction::over(&[0]);
    how.sum(View::new(&vec![u8::MAX; len], &[len])?, (&mut sums[..1]).into())?;
    how.sum(View::new(&vec![i8::MIN; len], &[len])?, (&mut sums[1..]).into())?;
    assert_eq!(sums, [255 * 10_007, -128 * 10_007]);
    Ok(())
}

#[test]
fn a_large_input_is_taken_in_wide_tiles() -> Result<()> {
    let [rows, columns] = [2048, 8200];
    let values = random::<i8>(1, 2 * rows + columns);
    let mut sums = vec![0; columns];
    let x = View::strided(&values, &[rows, columns], &[2, 1])?;
    Reduction::over(&[0]).sum(x, sums.as_mut_slice().into())?;
    let want = |column| values[column..].iter().step_by(2).take(rows).map(|&x| i32::from(x)).sum();
    assert_eq!(sums, Vec::<i32>::from_iter((0..columns).map(want)));
    Ok(())
}

#[test]
fn long_rows_of_a_large_input_lose_no_element() -> Result<()> {
    // Rows of one chunk and of several, with each row's extreme in another column.
    for [rows, columns] in [[1500, 1499], [600, 5200]] {
        let mut values = vec![-3_i8; rows * columns];
        let peak = |row: usize| (row % 100) as i8;
        for row in 0..rows {
            let column = if rows >= columns { row % columns } else { columns - 1 - 8 * row };
            values[row * columns + column] = peak(row);
        }
        let x = View::new(&values, &[rows, columns])?;
        let how = Reduction::over(&[1]);
        let mut maxima = vec![0; rows];
        let mut sums = vec![0; rows];
        how.max(x, maxima.as_mut_slice().into())?;
        how.sum(x, sums.as_mut_slice().into())?;
        assert_eq!(maxima, Vec::from_iter((0..rows).map(peak)));
        let sum = |row| i32::from(peak(row)) - 3 * (columns as i32 - 1);
        assert_eq!(sums, Vec::from_iter((0..rows).map(sum)));
    }
    Ok(())
}

#[test]
fn extremes_of_long_rows_hold_for_any_mixture_of_signs() -> Result<()> {
    let negative_nan = f32::from_bits(0xFFC0_0001);
    let kinds = [f32::NEG_INFINITY, -3.0, -1e-40, -0.0, 0.0, 1e-40, 3.0, f32::INFINITY];
    let kinds = [&kinds[..], &[f32::NAN, negative_nan]].concat();
    for picks in indices(&[kinds.len(); 3]) {
        let [common, first, second] = [0, 1, 2].map(|place| kinds[picks[place]]);
        let mut row = vec![common; 3001];
        row[700] = first;
        row[3000] = second;
        let mut sorted = [common, first, second];
        sorted.sort_by(f32::total_cmp);
        if let Some(place) = row.iter().position(|x| x.is_nan()) {
            assert!(min(&row).is_nan() && max(&row).is_nan());
            assert_eq!([argmin(&row)?, argmax(&row)?], [place; 2]);
        } else {
            assert_eq!(
                [min(&row), max(&row)].map(f32::to_bits),
                [sorted[0], sorted[2]].map(f32::to_bits)
            );
            assert_eq!(Some(argmax(&row)?), row.iter().position(|&x| x == sorted[2]));
        }
    }
    Ok(())
}

#[test]
fn threads_change_nothing() {
    let x = random::<f32>(1, 1 << 20);
    same_on_any_threads(|| {
        let mut out = vec![f32::NAN; 64];
        Reduction::over(&[0])
            .sum(View::new(&x, &[1 << 14, 64]).unwrap(), (&mut out[..]).into())
            .unwrap();
        out.extend([
            sum(&x),
            mean(&x),
            sum_squares(&x),
            log_sum_exp(&x),
            argmin(&x).unwrap() as f32,
        ]);
        out
    });
}

#[test]
fn each_row_of_an_input_beyond_the_caches_has_its_own_result() -> Result<()> {
    for shape @ [rows, len] in [[3853, 1101], [467, 9001], [103, 41_003]] {
        let x = random::<f32>(1, rows * len);
        let view = View::new(&x, &shape)?;
        let mut sums = vec![f32::NAN; rows];
        let mut maxima = vec![f32::NAN; rows];
        Reduction::over(&[1]).sum(view, (&mut sums[..]).into())?;
        Reduction::over(&[1]).max(view, (&mut maxima[..]).into())?;
        assert_eq!(sums, Vec::from_iter(x.chunks(len).map(sum)));
        assert_eq!(maxima, Vec::from_iter(x.chunks(len).map(max)));
    }
    Ok(())
}

#[test]
fn errors_name_their_cause() {
    let x = View::new(&[1.0_f32; 6], &[2, 3]).unwrap();
    let mut out = [7.0; 2];
    let hows = [
        Reduction::over(&[2]),
        Reduction::over(&[1, 1]),
        Reduction::over(&[0]),
        Reduction::over(&[1]).accumulate(),
    ];
    let errors = hows.map(|how| how.mean(x, (&mut out[..]).into()).unwrap_err().to_string());
    assert_eq!(out, [7.0; 2]);
    insta::assert_snapshot!(format!("{}\n{}", errors.join("\n"), argmax::<f32>(&[]).unwrap_err()));
}

#[test]
fn wild_arguments_give_an_error_or_the_right_answer() {
    assert_successes(10, wild_case);
}
