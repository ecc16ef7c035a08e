//! Cases for `tilewise-primitives`.

use anyhow::{Context, Result, bail};
use tilewise_primitives::{
    self as ours, Function, Gemm, IntegerGemm, Matrix, Norm, PackedMatrix, Softmax, View, ViewMut,
};

use crate::case::{Case, Data, Tensor, elements, widen, with_view};

/// Runs `job` on an output of NaNs that is shaped like `x`.
fn like(x: &Tensor, job: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<Vec<Vec<f64>>> {
    let mut out = vec![f32::NAN; x.shape.iter().product()];
    job(&mut out).map(|()| vec![widen(out)])
}

fn oriented<T>(view: View<'_, T>, transpose: bool) -> View<'_, T> {
    if transpose { view.transposed() } else { view }
}

pub(crate) fn gemm(case: &Case) -> Result<()> {
    let b = case.tensor("b")?;
    let transpose = case.param("transpose_b")?;
    let (plain, packed) = with_view!(b, numbers, |b| (
        Matrix::from(oriented(b, transpose)),
        PackedMatrix::new(oriented(b, transpose))
    ));
    case.judge(multiply(case, plain)).context("with plain B")?;
    case.judge(packed.map_err(Into::into).and_then(|packed| multiply(case, (&packed).into())))
        .context("with packed B")
}

fn multiply(case: &Case, b: Matrix<'_>) -> Result<Vec<Vec<f64>>> {
    let a = case.tensor("a")?;
    let c = case.tensor("c")?;
    let transpose = case.param("transpose_a")?;
    let alpha: f32 = case.param("alpha")?;
    let beta: f32 = case.param("beta")?;
    if let Data::I32(old) = &c.data {
        let gemm = IntegerGemm::new().alpha(alpha).beta(beta);
        let mut out = old.clone();
        with_view!(a, numbers, |a| gemm.run(
            oriented(a, transpose),
            b,
            ViewMut::new(&mut out, &c.shape)?
        )?);
        return Ok(vec![widen(out)]);
    }
    let mut out = c.floats()?;
    with_view!(a, floats, |a| Gemm::new().alpha(alpha).beta(beta).run(
        oriented(a, transpose),
        b,
        ViewMut::new(&mut out, &c.shape)?
    )?);
    Ok(vec![widen(out)])
}

pub(crate) fn map(case: &Case) -> Result<()> {
    let function = match &*case.param::<String>("function")? {
        "exp" => Function::Exp,
        "log" => Function::Log,
        "sin" => Function::Sin,
        "cos" => Function::Cos,
        "tanh" => Function::Tanh,
        "erf" => Function::Erf,
        "relu" => Function::Relu,
        "sigmoid" => Function::Sigmoid,
        "swish" => Function::Swish,
        "gelu" => Function::Gelu,
        "gelu_tanh" => Function::GeluTanh,
        "gelu_sigmoid" => Function::GeluSigmoid,
        other => bail!("unknown function {other}"),
    };
    let x = case.tensor("x")?;
    case.judge(like(x, |out| {
        Ok(with_view!(x, floats, |x| ours::map(function, &elements(x), out))?)
    }))
}

pub(crate) fn softmax(case: &Case) -> Result<()> {
    let x = case.tensor("x")?;
    let softmax = if case.op == "softmax" { Softmax::new() } else { Softmax::new().log() };
    case.judge(like(x, |out| {
        Ok(with_view!(x, floats, |x| softmax.run(x, ViewMut::new(out, x.shape())?))?)
    }))
}

pub(crate) fn norm(case: &Case) -> Result<()> {
    let x = case.tensor("x")?;
    let weight = case.tensor("weight")?;
    let bias = case.optional_tensor("bias");
    let epsilon = case.param("eps")?;
    let bias = bias.map(Tensor::floats).transpose()?;
    case.judge(like(x, |out| {
        with_view!(weight, floats, |weight| {
            let weight = elements(weight);
            let norm = if case.op == "rms_norm" {
                Norm::rms(&weight, epsilon)
            } else {
                Norm::layer(&weight, epsilon)
            };
            let norm = bias.as_ref().map_or(norm, |bias| norm.bias(bias));
            Ok(with_view!(x, floats, |x| norm.run(x, ViewMut::new(out, x.shape())?))?)
        })
    }))
}

pub(crate) fn transpose(case: &Case) -> Result<()> {
    let x = case.tensor("x")?;
    let order: Vec<usize> = case.param("perm")?;
    let shape: Vec<usize> =
        order.iter().map(|&axis| x.shape.get(axis).copied().unwrap_or(1)).collect();
    case.judge(with_view!(x, numbers, |x| {
        let mut out = vec![Default::default(); shape.iter().product()];
        ours::transpose(x, &order, ViewMut::new(&mut out, &shape)?)
            .map(|()| vec![widen(out)])
            .map_err(Into::into)
    }))
}
