use tilewise_primitives::*;
use tilewise_testkit::{Rng, assert_close, assert_same_bits, random, same_on_any_threads};

use crate::blocks::random_blocks;

const INPUTS: usize = 256;

fn outputs_of(layer: &Linear, gemm: Gemm<'_>, x: &[f32]) -> Vec<f32> {
    let rows = x.len() / INPUTS;
    let mut out = vec![0.25; rows * layer.outputs()];
    let view = ViewMut::new(&mut out, &[rows, layer.outputs()]).unwrap();
    layer.run_with(gemm, View::new(x, &[rows, INPUTS]).unwrap(), view).unwrap();
    out
}

#[test]
fn every_type_of_weights_runs_with_its_default_and_with_wider_activations() -> Result<()> {
    const SHAPE: [usize; 2] = [70, INPUTS];
    const LEN: usize = 70 * INPUTS;
    let (x, bias) = (random::<f32>(1, 3 * INPUTS), random::<f16>(2, 70));
    let (wide, half, brain) =
        (random::<f32>(3, LEN), random::<f16>(4, LEN), random::<bf16>(5, LEN));
    let rng = &mut Rng::with_seed(6);
    let blocks = Vec::from_iter(
        BlockFormat::ALL.iter().map(|&format| (format, random_blocks(rng, format, LEN))),
    );
    let for_bf16 = if has_bf16_products() { Rounding::Bf16 } else { Rounding::None };
    let mut cases = vec![
        (Weights::from(View::new(&wide, &SHAPE)?), Rounding::None),
        (View::new(&half, &SHAPE)?.into(), Rounding::None),
        (View::new(&brain, &SHAPE)?.erased().into(), for_bf16),
    ];
    for (format, bytes) in &blocks {
        let default = if format.block_len() == 256 { Rounding::I8Per256 } else { Rounding::I8 };
        cases.push((Weights::new(*format, bytes, &SHAPE)?, default));
    }
    for (weights, default) in cases {
        let layer = || Linear::new(weights)?.with_bias(&bias[..]);
        assert_same_bits(
            &outputs_of(&layer()?, Gemm::new(), &x),
            &outputs_of(&layer()?.with_f32_activations(), Gemm::new().rounding(default), &x),
        );
        let mut values = vec![0.0_f32; LEN];
        dequantize(weights, &mut values)?;
        let size = f64::from(values.iter().fold(1.0_f32, |most, weight| most.max(weight.abs())));
        for (layer, round) in [
            (layer()?.with_f32_activations(), f64::from as fn(f32) -> f64),
            (layer()?.with_rounding(Rounding::Bf16)?, |x| bf16::from_f32(x).into()),
        ] {
            let dot = |x: &[f32], row: &[f32]| {
                x.iter().zip(row).map(|(&x, &w)| round(x) * f64::from(w)).sum::<f64>()
            };
            let want = x.chunks(INPUTS).flat_map(|x| {
                values.chunks(INPUTS).zip(&bias).map(move |(row, bias)| dot(x, row) + bias.to_f64())
            });
            assert_close(&outputs_of(&layer, Gemm::new(), &x), &Vec::from_iter(want), 1e-5 * size);
        }
    }
    Ok(())
}

#[test]
fn int8_weights_have_a_scale_for_each_row() -> Result<()> {
    let weights = [[1_i8; INPUTS], [-2; INPUTS]];
    let layer = Linear::from_int8(View::new(weights.as_flattened(), &[2, INPUTS])?, &[0.5, 3.0])?;
    assert_close(&outputs_of(&layer, Gemm::new(), &[1.0; INPUTS]), &[128.0, -1536.0], 1e-6);
    Ok(())
}

#[test]
fn parts_of_any_types_have_the_bits_of_separate_layers() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let formats = [(BlockFormat::Q4_K, 40), (BlockFormat::Q4_K, 33), (BlockFormat::Q6_K, 64)];
    let blocks = formats.map(|(format, outputs)| random_blocks(rng, format, outputs * INPUTS));
    let floats = random::<f16>(2, 9 * INPUTS);
    let mut parts = vec![
        View::new(&floats, &[INPUTS, 9])?.transposed().into(),
        View::new(&floats, &[9, INPUTS])?.into(),
    ];
    for ((format, outputs), bytes) in formats.into_iter().zip(&blocks) {
        parts.push(Weights::new(format, bytes, &[outputs, INPUTS])?);
    }
    let bias = random::<f32>(3, 155);
    let whole = Linear::from_parts(&parts)?.with_bias(&bias[..])?;
    for rows in [1, 30] {
        let (x, residual) = (random::<f32>(4, rows * INPUTS), random::<f32>(5, 155));
        let gemm = Gemm::new().beta(0.5).activation(Function::Relu);
        let got = same_on_any_threads(|| {
            outputs_of(&whole, gemm.residual(View::from(&residual[..])), &x)
        });
        let mut columns = 0..0;
        for &part in &parts {
            columns = columns.end..columns.end + part.shape()[0];
            let alone = Linear::new(part)?.with_bias(&bias[columns.clone()])?;
            let want =
                outputs_of(&alone, gemm.residual(View::from(&residual[columns.clone()])), &x);
            let got =
                Vec::from_iter(got.chunks(155).flat_map(|row| &row[columns.clone()]).copied());
            assert_same_bits(&got, &want);
        }
    }
    Ok(())
}

#[test]
fn any_leading_axes_and_float_types_give_the_same_rows() -> Result<()> {
    let blocks = random_blocks(&mut Rng::with_seed(1), BlockFormat::Q8_0, 5 * INPUTS);
    let layer = Linear::new(Weights::new(BlockFormat::Q8_0, &blocks, &[5, INPUTS])?)?;
    let narrow = random::<bf16>(2, 4 * 3 * INPUTS);
    let want = outputs_of(&layer, Gemm::new(), &Vec::from_iter(narrow.iter().map(|x| x.to_f32())));
    let x = View::new(&narrow, &[4, 3, INPUTS])?.erased();

    let mut one = [0.0_f32; 5];
    layer.run(x.selected(0, 1)?.selected(0, 0)?, ViewMut::from(&mut one[..]).erased())?;
    assert_same_bits(&one, &want[15..20]);
    // The last two tokens of each sequence are not evenly spaced.
    let mut last = [0.0_f32; 4 * 2 * 5];
    layer.run(x.narrowed(1, 1..3)?, ViewMut::new(&mut last, &[4, 2, 5])?)?;
    assert_same_bits(&last, &Vec::from_iter(want.chunks(15).flat_map(|rows| &rows[5..]).copied()));
    Ok(())
}

#[test]
fn misfits_are_named_before_anything_is_written() -> Result<()> {
    let floats = View::new(&[1.0_f32; 64], &[2, 32])?;
    let blocks = Weights::new(BlockFormat::Q4_0, &[0; 36], &[2, 32])?;
    let mixed = Linear::from_parts(&[blocks, floats.into()])?;
    let mut out = [7.0_f32; 8];
    let mut view = ViewMut::new(&mut out, &[2, 4])?;
    let errors = [
        Weights::new(BlockFormat::Q4_0, &[0; 36], &[32, 2]).map(drop),
        Weights::new(FloatType::F16, &[0; 36], &[2, 32]).map(drop),
        Linear::new(&[1.0_f32][..]).map(drop),
        Linear::from_parts(&[]).map(drop),
        Linear::from_parts(&[blocks, floats.transposed().into()]).map(drop),
        Linear::from_packed(PackedMatrix::new(View::new(&[1_i8], &[1, 1])?)?).map(drop),
        Linear::new(blocks)?.with_bias(&[1.0_f32][..]).map(drop),
        Linear::new(floats)?.with_rounding(Rounding::I8).map(drop),
        mixed.run(floats.transposed(), view.reborrow()),
        mixed.run(floats.narrowed(0, 0..1)?, view.reborrow()),
        mixed.run_with(Gemm::new().bias(&[0.0_f32; 4]), floats, view.reborrow()),
        mixed.run_with(Gemm::new().rounding(Rounding::I8), floats, view.reborrow()),
        mixed.run_with(Gemm::new().residual(floats), floats, view.reborrow()),
        mixed.gather_rows(&[0, 1], view),
    ];
    insta::assert_snapshot!(errors.map(|result| result.unwrap_err().to_string()).join("\n"));
    assert_eq!(out, [7.0; 8]);
    Ok(())
}

#[test]
fn a_layer_gives_back_the_very_blocks_that_it_was_made_from() -> Result<()> {
    for &format in BlockFormat::ALL {
        // A narrow last panel, and for blocks of 32 a short last chunk.
        let shape = [70, 512 + format.block_len()];
        let blocks = tilewise_testkit::random::<u8>(1, format.size_bytes(shape[0] * shape[1])?);
        let layer = Linear::new(Weights::new(format, &blocks, &shape)?)?;
        let mut copy = vec![0xFF; blocks.len()];
        layer.to_blocks(&mut copy)?;
        assert!(copy == blocks, "{format}");
        assert!(layer.to_blocks(&mut copy[1..]).is_err());
    }
    assert!(Linear::new(View::new(&[1.0_f32], &[1, 1])?)?.to_blocks(&mut [0; 4]).is_err());
    Ok(())
}
