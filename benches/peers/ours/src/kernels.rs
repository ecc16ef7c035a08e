use anyhow::{Result, bail};
use protocol::{Call, Variants, Workload};
use tilewise_primitives::{
    BlockFormat, Function, Gemm, Matrix, Norm, PackedMatrix, Rounding, Routing, Softmax, View,
    ViewMut, bf16, f16, map,
};
use tilewise_reduce::{Reducible, Reduction, argmax};

fn converted<T>(values: &[f32], convert: impl Fn(f32) -> T) -> Vec<T> {
    values.iter().copied().map(convert).collect()
}

pub fn gemm(workload: &Workload) -> Result<Variants> {
    let mut variants = vec![("f32", product(workload, Rounding::None)?)];
    if workload.dtype == "bf16" {
        variants.push(("bf16", product(workload, Rounding::Bf16)?));
    }
    Ok(variants)
}

fn product(workload: &Workload, rounding: Rounding) -> Result<Call> {
    let [m, n, k] = workload.dims()?;
    let a = workload.input("a")?;
    let b = workload.input("b")?;
    let narrow = converted(&b, bf16::from_f32);
    let mut c = vec![0.0; m * n];
    let pack = |_| match &*workload.dtype {
        "bf16" => Ok(PackedMatrix::new(View::new(&narrow, &[n, k])?.transposed())?),
        _ => Ok(PackedMatrix::new(View::new(&b, &[n, k])?.transposed())?),
    };
    let packed = if workload.prepacked { workload.rotation(pack)? } else { Vec::new() };
    let call: Call = Box::new(move |copy, answer| {
        let b = packed
            .get(copy)
            .map_or(Matrix::from(View::new(&b, &[n, k])?.transposed()), Matrix::from);
        let gemm = Gemm::new().rounding(rounding);
        gemm.run(View::new(&a, &[m, k])?, b, ViewMut::new(&mut c, &[m, n])?)?;
        Ok(answer.then(|| c.clone()))
    });
    Ok(call)
}

/// As ggml rounds for this format, and as `Linear` does.
fn rounding_for(format: BlockFormat) -> Rounding {
    if format.block_len() == 256 { Rounding::I8Per256 } else { Rounding::I8 }
}

pub fn blocks(workload: &Workload) -> Result<Variants> {
    let [m, n, k] = workload.dims()?;
    let a = workload.input("a")?;
    let blocks = workload.blocks()?;
    let format = workload.dtype.parse()?;
    let packed = workload.rotation(|_| Ok(PackedMatrix::from_blocks(format, &blocks, [k, n])?))?;
    let mut c = vec![0.0; m * n];
    let call: Call = Box::new(move |copy, answer| {
        let gemm = Gemm::new().rounding(rounding_for(format));
        gemm.run(View::new(&a, &[m, k])?, &packed[copy], ViewMut::new(&mut c, &[m, n])?)?;
        Ok(answer.then(|| c.clone()))
    });
    Ok(vec![("default", call)])
}

pub fn experts(workload: &Workload) -> Result<Variants> {
    let [m, n, k, choices, experts] = workload.dims()?;
    let a = workload.input("a")?;
    let all_ids = converted(&workload.input("ids")?, |id| id as u32);
    let blocks = workload.blocks()?;
    let format = workload.dtype.parse()?;
    let slots = m * choices;
    let routings = all_ids.len() / slots;
    let pack = |_| PackedMatrix::from_blocks(format, &blocks, [k, experts * n]);
    let packed = (0..workload.copies / routings).map(pack).collect::<Result<Vec<_>, _>>()?;
    let mut routing = Routing::new();
    let mut c = vec![0.0; slots * n];
    let call: Call = Box::new(move |copy, answer| {
        let ids = &all_ids[copy % routings * slots..][..slots];
        routing.assign(ids, choices, experts)?;
        let out = ViewMut::new(&mut c, &[slots, n])?;
        let gemm = Gemm::new().rounding(rounding_for(format));
        gemm.run_routed(View::new(&a, &[m, k])?, &routing, &packed[copy / routings], out)?;
        // The answer is in the order of the choices, and slots are in that of the experts.
        Ok(answer.then(|| {
            let mut order = Vec::from_iter(0..slots);
            order.sort_by_key(|&choice| ids[choice]);
            let mut rows = Vec::from_iter(order.into_iter().zip(c.chunks(n)));
            rows.sort_by_key(|&(choice, _)| choice);
            rows.into_iter().flat_map(|(_, row)| row).copied().collect()
        }))
    });
    Ok(vec![("default", call)])
}

pub fn maths(workload: &Workload) -> Result<Variants> {
    let x = workload.input("x")?;
    let weight = workload.input("weight")?;
    let bias = workload.input("bias")?;
    let op = workload.op.clone();
    let mut out = vec![0.0; x.len()];
    let shape = workload.dims::<2>()?;
    let call: Call = Box::new(move |_, answer| {
        let rows = View::new(&x, &shape)?;
        match &*op {
            "exp" => map(Function::Exp, &x, &mut out),
            "log" => map(Function::Log, &x, &mut out),
            "sin" => map(Function::Sin, &x, &mut out),
            "tanh" => map(Function::Tanh, &x, &mut out),
            "gelu" => map(Function::Gelu, &x, &mut out),
            "gelu_tanh" => map(Function::GeluTanh, &x, &mut out),
            "swish" => map(Function::Swish, &x, &mut out),
            "softmax" => Softmax::new().run(rows, ViewMut::new(&mut out, &shape)?),
            "layer_norm" => {
                Norm::layer(&weight, 1e-5).bias(&bias).run(rows, ViewMut::new(&mut out, &shape)?)
            }
            "rms_norm" => Norm::rms(&weight, 1e-5).run(rows, ViewMut::new(&mut out, &shape)?),
            other => bail!("unknown function {other}"),
        }?;
        Ok(answer.then(|| out.clone()))
    });
    Ok(vec![("default", call)])
}

pub fn reduce(workload: &Workload) -> Result<Variants> {
    let x = workload.input("x")?;
    let call: Call = match (&*workload.op, &*workload.dtype) {
        ("argmax", _) => Box::new(move |_, answer| {
            Ok(answer.then_some(argmax(&x)?).map(|index| vec![index as f32]))
        }),
        (_, "f16") => along_axis(workload, converted(&x, f16::from_f32))?,
        (_, "bf16") => along_axis(workload, converted(&x, bf16::from_f32))?,
        (_, "i8") => along_axis(workload, converted(&x, |x| x as i8))?,
        _ => along_axis(workload, x)?,
    };
    Ok(vec![("default", call)])
}

fn along_axis<T: Reducible<Sum: Into<f64>> + Into<f64>>(
    workload: &Workload,
    x: Vec<T>,
) -> Result<Call> {
    let shape = workload.dims::<2>()?;
    let axes = [workload.axis];
    let is_sum = workload.op == "sum";
    let copies = workload.rotation(|_| Ok(x.clone()))?;
    let len = shape[1 - workload.axis];
    let mut sums = vec![T::Sum::default(); len];
    let mut maxima = vec![T::default(); len];
    Ok(Box::new(move |copy, answer| {
        let how = Reduction::over(&axes);
        let x = View::new(&copies[copy], &shape)?;
        if is_sum {
            how.sum(x, sums.as_mut_slice().into())
        } else {
            how.max(x, maxima.as_mut_slice().into())
        }?;
        Ok(answer.then(|| {
            (0..len)
                .map(|i| if is_sum { sums[i].into() } else { maxima[i].into() } as f32)
                .collect()
        }))
    }))
}
