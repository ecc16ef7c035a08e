use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Guarded, Number, Rng, Tensor, assert_close, config, edge_len, indices, random,
    same_on_any_threads,
};

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

type Exact = fn(f64) -> f64;

const FUNCTIONS: [(Function, Exact); 14] = [
    (Function::Exp, f64::exp),
    (Function::Log, f64::ln),
    (Function::Sin, f64::sin),
    (Function::Cos, f64::cos),
    (Function::Tanh, f64::tanh),
    (Function::Erf, libm::erf),
    (Function::Relu, |x| x.max(0.0)),
    (Function::Sigmoid, logistic),
    (Function::Swish, |x| x * logistic(x)),
    (Function::Softplus, |x| x.exp().ln_1p()),
    (Function::SquaredRelu, |x| x.max(0.0).powi(2)),
    (Function::Gelu, |x| x * (1.0 + libm::erf(x / 2_f64.sqrt())) / 2.0),
    (Function::GeluTanh, |x| {
        x * (1.0 + (0.7978845608028654 * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
    }),
    (Function::GeluSigmoid, |x| x * logistic(1.702 * x)),
];

fn functions<T: Float + Number>(len: usize, seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let x = Guarded::new(&random::<T>(seed, len));
    let up = Tensor::<T>::random(rng, &[1, len]);
    for (function, exact) in FUNCTIONS {
        let want: Vec<f64> = x.iter().map(|x| exact(x.to_f64())).collect();
        let mut wide = Guarded::filled(f32::NAN, len);
        let mut own = Guarded::new(&x);
        let mut product = Tensor::<f32>::poisoned(rng, &[1, len]);
        map(function, &x, &mut wide)?;
        map_in_place(function, &mut own);
        gated(function, View::new(&x, &[1, len])?, up.view(), product.view_mut())?;
        assert_close(&wide, &want, 4e-7);
        assert_close(&own, &want, 4e-7 + T::ROUNDING);
        assert_close(
            &product.to_vec(),
            &want.iter().zip(up.to_vec()).map(|(y, up)| y * up.to_f64()).collect::<Vec<_>>(),
            5e-7,
        );
    }
    Ok(())
}

fn arithmetic<T: Number>(rows: usize, width: usize, seed: u64) -> Result<()> {
    let len = rows * width;
    let [x, other] = [0, 1].map(|side| {
        let mut values = Guarded::new(&random::<T>(seed ^ side, len.max(rows).max(width) + 1));
        values.iter_mut().skip(side as usize).step_by(11).for_each(|x| *x = T::from_f64(f64::NAN));
        values
    });
    let x = &x[x.len() - len..];
    let operands: [(_, &dyn Fn(usize) -> usize); 4] = [
        (Operand::Scalar(other[0]), &|_| 0),
        (Operand::Slice(&other[..len]), &|i| i),
        (Operand::Row(&other[..width]), &|i| i % width),
        (Operand::PerRow(&other[..rows]), &|i| i / width),
    ];
    for (operand, place) in operands {
        for op in [Op::Add, Op::Sub, Op::Mul, Op::Min, Op::Max] {
            let exact = |a: f64, b: f64| match op {
                Op::Add => a + b,
                Op::Sub => a - b,
                Op::Mul if T::ROUNDING == 0.0 => (a as i32).wrapping_mul(b as i32).into(),
                Op::Mul => a * b,
                _ if a.is_nan() || b.is_nan() => f64::NAN,
                Op::Min => a.min(b),
                _ => a.max(b),
            };
            let want: Vec<f64> = (0..len)
                .map(|i| T::from_f64(exact(x[i].to_f64(), other[place(i)].to_f64())).to_f64())
                .collect();
            let mut out = Guarded::filled(T::from_f64(f64::NAN), len);
            let mut own = Guarded::new(x);
            combine(op, x, operand, &mut out)?;
            combine_in_place(op, &mut own, operand)?;
            assert_close(&out, &want, 0.0);
            assert_close(&own, &want, 0.0);
        }
    }
    Ok(())
}

fn movement<T: Number>(shape: &[usize], seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let mut order = Vec::from_iter(0..shape.len());
    rng.shuffle(&mut order);
    let x = Tensor::<T>::random(rng, shape);
    let permuted = Vec::from_iter(order.iter().map(|&axis| shape[axis]));
    let mut out = Tensor::<T>::poisoned(rng, &permuted);
    transpose(x.view(), &order, out.view_mut())?;
    assert!(
        indices(shape)
            .all(|i| x.at(&i) == out.at(&order.iter().map(|&axis| i[axis]).collect::<Vec<_>>()))
    );
    fill(out.view_mut(), T::from_f64(3.0));
    assert!(out.to_vec().iter().all(|x| x.to_f64() == 3.0));
    Ok(())
}

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn maps(len in prop_oneof![9 => edge_len(), 1 => 510..515_usize], seed: u64) {
        [functions::<f32>, functions::<f16>, functions::<bf16>][seed as usize % 3](len, seed)?;
    }

    #[test]
    fn combinations(rows in 0..9_usize, width in edge_len(), seed: u64) {
        let types = [arithmetic::<f32>, arithmetic::<f16>, arithmetic::<bf16>, arithmetic::<i8>, arithmetic::<u8>, arithmetic::<i16>, arithmetic::<i32>];
        types[seed as usize % 7](rows, width, seed)?;
    }

    #[test]
    fn transposes_and_fills(mut shape in vec(prop_oneof![4 => 1..4_usize, 1 => 15..20_usize], 0..3), long in edge_len(), seed: u64) {
        shape.push(long);
        [movement::<f32>, movement::<bf16>, movement::<u8>, movement::<i32>][seed as usize % 4](&shape, seed)?;
    }

    #[test]
    fn gathers(ids in vec(0..5_u32, 0..6), width in edge_len(), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let table = Tensor::<bf16>::random(rng, &[5, width]);
        let mut out = Tensor::<f32>::poisoned(rng, &[ids.len(), width]);
        gather_rows(table.view(), &ids, out.view_mut())?;
        assert_close(&out.to_vec(), &indices(&[ids.len(), width]).map(|i| table.at(&[ids[i[0]] as usize, i[1]])).collect::<Vec<_>>(), 0.0);
        let mut flags = [0_u8; 5];
        fill_indexed(&mut flags, &ids, 1)?;
        prop_assert!((0..5).all(|id| (flags[id] == 1) == ids.contains(&(id as u32))));
    }
}

#[test]
fn large_jobs_are_the_same_on_any_threads() {
    let x = random::<f32>(1, 500 * 403);
    let got = same_on_any_threads(|| {
        let mut narrow = vec![f16::NAN; x.len()];
        let mut y = vec![f32::NAN; x.len()];
        let mut z = vec![f32::NAN; x.len()];
        convert(&x, &mut narrow).unwrap();
        map(Function::Exp, &narrow, &mut y).unwrap();
        combine_in_place(Op::Sub, &mut y, Operand::PerRow(&x[..500])).unwrap();
        transpose(
            View::new(&y, &[500, 403]).unwrap(),
            &[1, 0],
            ViewMut::new(&mut z, &[403, 500]).unwrap(),
        )
        .unwrap();
        z
    });
    let want: Vec<f64> = (0..x.len())
        .map(|i| f16::from_f32(x[i % 500 * 403 + i / 500]).to_f64().exp() - f64::from(x[i % 500]))
        .collect();
    assert_close(&got, &want, 1e-6);
}

#[test]
fn length_masks_in_either_order() -> Result<()> {
    let mut mask = [0; 6];
    length_mask(&[2], Some(0), ViewMut::new(&mut mask, &[1, 2, 3])?)?;
    assert_eq!(mask, [1, 2, 2, 1, 2, 2]);
    length_mask(&[2], Some(0), ViewMut::new(&mut mask, &[1, 3, 2])?.transposed())?;
    assert_eq!(mask, [1, 1, 2, 2, 2, 2]);
    length_mask(&[4, 5], None, ViewMut::new(&mut mask, &[2, 1, 3])?)?;
    assert_eq!(mask, [4, 4, 4, 5, 5, 5]);
    Ok(())
}

#[test]
fn short_rows_repeat_across_pieces_and_tasks() -> Result<()> {
    for width in [1, 2, 3, 4, 5, 16, 17, 1023, 1025] {
        let rows = 70_000 / width;
        let x = Vec::from_iter((0..(rows * width) as i32).map(|at| at << 12));
        let values = Vec::from_iter(0..rows.max(width) as i32);
        let mut out = [x.clone(), x.clone()];
        tilewise_testkit::on_threads(2, || {
            combine(Op::Add, &x, Operand::Row(&values[..width]), &mut out[0])?;
            combine_in_place(Op::Add, &mut out[1], Operand::PerRow(&values[..rows]))
        })?;
        for (at, x) in x.iter().enumerate() {
            assert_eq!([out[0][at], out[1][at]], [at % width, at / width].map(|i| x + i as i32));
        }
    }
    Ok(())
}

#[test]
fn interleaved_rows_are_copied_without_reading_past_the_last() -> Result<()> {
    for stride in 2..=5 {
        for (rows, columns) in (1..=stride).flat_map(|rows| [1, 16, 257, 512].map(|n| (rows, n))) {
            let x = Guarded::new(&random::<f32>(1, (columns - 1) * stride + rows));
            let mut out = vec![f32::NAN; rows * columns];
            let view = View::strided(&x, &[rows, columns], &[1, stride])?;
            copy(view, ViewMut::new(&mut out, view.shape())?)?;
            let want = (0..out.len()).map(|at| x[at / columns + at % columns * stride]);
            assert_eq!(out, Vec::from_iter(want));
        }
    }
    Ok(())
}
