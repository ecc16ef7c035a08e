//! Cases for block weights.

use anyhow::{Context, Result, bail, ensure};
use tilewise_primitives::{
    BlockFormat, Gemm, PackedMatrix, Rounding, View, ViewMut, dequantize_blocks,
};

use crate::case::{Case, Data, widen};

/// The format, the bytes, and the `[k, n]` of the tensor `blocks`.
fn weights(case: &Case) -> Result<(BlockFormat, &[u8], [usize; 2])> {
    let format: BlockFormat = case.param::<String>("format")?.parse()?;
    let blocks = case.tensor("blocks")?;
    let (Data::U8(bytes), &[n, row_bytes]) = (&blocks.data, &blocks.shape[..]) else {
        bail!("blocks is not a matrix of u8");
    };
    Ok((format, bytes, [row_bytes / format.block_bytes() * format.block_len(), n]))
}

pub(crate) fn dequantize(case: &Case) -> Result<()> {
    let (format, bytes, [k, n]) = weights(case)?;
    let run = |job: &dyn Fn(&mut [f32]) -> tilewise_primitives::Result<()>| {
        let mut out = vec![f32::NAN; n * k];
        case.judge(job(&mut out).map(|()| vec![widen(out)]).map_err(Into::into))
    };
    run(&|out| dequantize_blocks(format, bytes, out)).context("as a conversion")?;
    let ids = Vec::from_iter(0..n as u32);
    run(&|out| {
        PackedMatrix::from_blocks(format, bytes, [k, n])?
            .gather_columns(&ids, ViewMut::new(out, &[n, k])?)
    })
    .context("as a gather")
}

pub(crate) fn gemm(case: &Case) -> Result<()> {
    let (format, bytes, [k, n]) = weights(case)?;
    let roundings: &[Rounding] = match &*case.param::<String>("activations")? {
        "f32" => &[Rounding::None],
        "int8" if format.block_len() == 256 => &[Rounding::I8, Rounding::I8Per256],
        "int8" => &[Rounding::I8],
        other => bail!("unknown activations {other}"),
    };
    let a = case.tensor("a")?;
    let values = a.floats()?;
    let a = View::new(&values, &a.shape)?;
    let multiply = |gemm: Gemm<'_>| {
        let b = PackedMatrix::from_blocks(format, bytes, [k, n])?;
        let m = a.shape()[0];
        let mut whole = vec![f32::NAN; m * n];
        gemm.run(a, &b, ViewMut::new(&mut whole, &[m, n])?)?;
        for row in 0..m {
            let mut alone = vec![f32::NAN; n];
            gemm.run(a.narrowed(0, row..row + 1)?, &b, ViewMut::new(&mut alone, &[1, n])?)?;
            let same = alone.iter().zip(&whole[row * n..]).all(|(a, b)| a.to_bits() == b.to_bits());
            ensure!(same, "row {row} has other bits alone");
        }
        Ok(vec![widen(whole)])
    };
    roundings.iter().try_for_each(|&rounding| {
        case.judge(multiply(Gemm::new().rounding(rounding)))
            .with_context(|| format!("with {rounding:?}"))
    })
}
