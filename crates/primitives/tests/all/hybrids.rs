//! What hybrid and multimodal models add: kernels on views, gates, groups, and several position axes.

use proptest::prelude::*;
use proptest::sample::select;
use tilewise_primitives::*;
use tilewise_testkit::{Rng, Tensor, assert_close, assert_same_bits, config, indices, random};

const LENS: &[usize] = &[0, 1, 17, 130, 1025, 2100];

fn swish(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

proptest! {
    #![proptest_config(config(30))]

    #[test]
    fn views_of_any_strides_get_the_results_of_slices(rows in 0..4_usize, len in select(LENS), seed: u64) {
        let (rng, shape) = (&mut Rng::with_seed(seed), [rows, len]);
        let (mut x, row) = (Tensor::<f32>::random(rng, &shape), Tensor::<bf16>::random(rng, &[len]));
        let (mut want, mut out) = (x.to_vec(), Tensor::<f32>::poisoned(rng, &shape));
        map_in_place(Function::Softplus, &mut want);
        map_view(Function::Softplus, x.view(), out.view_mut())?;
        map_view_in_place(Function::Softplus, x.view_mut())?;
        assert_same_bits(&[out.to_vec(), x.to_vec()].concat(), &want.repeat(2));

        let operand = Vec::from_iter(row.to_vec().iter().map(|x| x.to_f32()).cycle().take(want.len()));
        combine_in_place(Op::Sub, &mut want, Operand::Slice(&operand))?;
        combine_view(Op::Sub, x.view(), row.view(), out.view_mut())?;
        combine_view_in_place(Op::Sub, x.view_mut(), row.view())?;
        assert_same_bits(&[out.to_vec(), x.to_vec()].concat(), &want.repeat(2));

        clamp_in_place(x.view_mut(), 0.25..=1.0)?;
        assert_same_bits(&x.to_vec(), &Vec::from_iter(want.iter().map(|x| x.clamp(0.25, 1.0))));
    }

    #[test]
    fn the_clamped_swiglu_reads_alternating_gates_and_ups(rows in 1..3_usize, len in select(LENS), seed: u64) {
        let mut fused = Vec::from_iter(random::<f32>(seed, rows * len * 2).iter().map(|x| f16::from_f32(12.0 * x)));
        fused.iter_mut().step_by(37).for_each(|x| *x = f16::NAN);
        let (both, mut out) = (View::new(&fused, &[rows, len, 2])?, vec![0.0_f32; rows * len]);
        clamped_swiglu(both.selected(2, 0)?, both.selected(2, 1)?, 7.0, ViewMut::new(&mut out, &[rows, len])?)?;
        let want = fused.chunks(2).map(|pair| {
            let (gate, up) = (pair[0].to_f64().clamp(f64::NEG_INFINITY, 7.0), pair[1].to_f64().clamp(-7.0, 7.0));
            swish(1.702 * gate) / 1.702 * (up + 1.0)
        });
        assert_close(&out, &Vec::from_iter(want), 2e-6);
    }

    #[test]
    fn norms_take_groups_gates_and_no_weight(
        groups in 1..4_usize, len in 2..150_usize, is_centred: bool, has_weight: bool, gating in 0..3_usize, seed: u64,
    ) {
        let (rng, shape) = (&mut Rng::with_seed(seed), [3, groups * len]);
        let (x, gate) = (Tensor::<f32>::random(rng, &shape), Tensor::<bf16>::random(rng, &shape));
        let weight = random::<f32>(seed, groups * len);
        let norm = match (is_centred, has_weight) {
            (true, true) => Norm::layer(&weight, 1e-2),
            (true, false) => Norm::layer_without_weight(1e-2),
            (false, true) => Norm::rms(&weight, 1e-2),
            (false, false) => Norm::rms_without_weight(1e-2),
        }.groups(groups);
        let norm = [norm, norm.gate_first(Function::Swish, gate.view()), norm.gate(Function::Swish, gate.view())][gating];
        let mut out = Tensor::<f32>::poisoned(rng, &shape);
        norm.run(x.view(), out.view_mut())?;

        let factor = |when: usize, index: &[usize]| if gating == when { swish(gate.at(index)) } else { 1.0 };
        let want = indices(&shape).map(|index| {
            let input = |column: usize| x.at(&[index[0], column]) * factor(1, &[index[0], column]);
            let group = (index[1] / len * len..).take(len).map(input);
            let mean = if is_centred { group.clone().sum::<f64>() / len as f64 } else { 0.0 };
            let variance = group.map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
            let weight = if has_weight { weight[index[1]].into() } else { 1.0 };
            (input(index[1]) - mean) / (variance + 1e-2).sqrt() * weight * factor(2, &index)
        });
        assert_close(&out.to_vec(), &Vec::from_iter(want), 3e-6);
    }
}

#[test]
fn each_pair_has_the_bits_of_plain_rotary_at_its_axis_position() -> Result<()> {
    let (plain, x, positions) = (Rotary::new(40, 1e4)?, random::<f32>(1, 40), [5, 70_000, 12]);
    let rotated = |rotary: &Rotary, positions: &[usize]| {
        let mut x = x.clone();
        rotary.run_in_place(ViewMut::new(&mut x, &[1, 1, 40]).unwrap(), positions).map(|()| x)
    };
    for (rotary, axes) in [
        (plain.clone().with_sections(&[9, 6, 5])?, "00000000011111122222"),
        (plain.clone().with_interleaved_sections(&[9, 6, 5])?, "01201201201201201000"),
    ] {
        let of = |index: usize| {
            rotated(&plain, &[positions[usize::from(axes.as_bytes()[index % 20] - b'0')]]).unwrap()
                [index]
        };
        assert_same_bits(&rotated(&rotary, &positions)?, &Vec::from_iter((0..40).map(of)));
        assert_eq!(
            rotated(&rotary, &[5]).unwrap_err().to_string(),
            "positions has 1 elements, but 3 are expected"
        );
    }
    assert_eq!(
        plain.with_sections(&[9, 6]).unwrap_err().to_string(),
        "sections is [9, 6], but there are 20 pairs"
    );
    Ok(())
}

#[test]
fn bad_groups_gates_and_limits_are_named() -> Result<()> {
    let (mut x, other) = ([1.0_f32; 6], View::from(&[1.0_f32; 5][..]));
    let mut refusal = |call: &dyn Fn(ViewMut<'_, f32>) -> Result<()>| {
        call(x.as_mut_slice().into()).unwrap_err().to_string()
    };
    let norm = Norm::rms_without_weight(0.0);
    assert_eq!(
        refusal(&|x| norm.groups(4).run_in_place(x)),
        "groups is 4, which does not divide a row of 6"
    );
    assert_eq!(
        refusal(&|x| norm.gate(Function::Swish, other).run_in_place(x)),
        "gate has shape [5], but [6] is expected"
    );
    assert_eq!(
        refusal(&|x| clamp_in_place(x, 1.0..=f32::NAN)),
        "range is 1.0..=NaN, which holds no number"
    );
    assert_eq!(
        refusal(&|x| clamped_swiglu(other, other, -1.0, x)),
        "limit is -1, but it must be at least 0"
    );
    assert!(
        refusal(&|x| combine_view_in_place(Op::Add, x, other)).starts_with("operand has shape [5]")
    );
    Ok(())
}
