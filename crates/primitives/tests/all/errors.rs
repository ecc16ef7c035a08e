use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{config, wild_size};

fn ones(shape: &[usize]) -> View<'static, f32> {
    View::new(&[1.0_f32], &[]).unwrap().broadcast(shape).unwrap()
}

#[test]
fn errors_name_their_cause_and_write_nothing() {
    let refuse = |call: &dyn Fn(&mut [f32]) -> Result<()>| {
        let mut out = [7.0; 6];
        let error = call(&mut out).unwrap_err();
        assert_eq!(out, [7.0; 6]);
        format!("{:?}: {error}", error.kind())
    };
    let errors = [
        refuse(&|out| map(Function::Exp, &[1.0_f32; 5], out)),
        refuse(&|out| combine_in_place(Op::Add, out, Operand::Row(&[1.0; 4]))),
        refuse(&|out| fill_indexed(out, &[0, 6], 1.0)),
        refuse(&|out| transpose(ones(&[2, 3]), &[0, 2], ViewMut::new(out, &[3, 2])?)),
        refuse(&|out| gather_rows(ones(&[4, 3]), &[0, 4], ViewMut::new(out, &[2, 3])?)),
        refuse(&|out| Gemm::new().run(ones(&[2, 4]), ones(&[5, 3]), ViewMut::new(out, &[2, 3])?)),
        refuse(&|out| Gemm::new().run(ones(&[2, 4]), ones(&[4, 2]), ViewMut::new(out, &[2, 3])?)),
        refuse(&|out| {
            Gemm::new().run(
                ones(&[2, 1]),
                View::new(&[1_i8; 3], &[1, 3])?,
                ViewMut::new(out, &[2, 3])?,
            )
        }),
        refuse(&|out| Softmax::new().lengths(&[3, 4]).run_in_place(ViewMut::new(out, &[2, 3])?)),
        refuse(&|out| Norm::rms(&[1.0_f32; 2], 0.0).run_in_place(ViewMut::new(out, &[2, 3])?)),
        refuse(&|out| Rotary::new(4, 1e4)?.run_in_place(ViewMut::new(out, &[2, 1, 3])?, &[0, 1])),
        refuse(&|out| penalize_repeats(out, &[0, 9], 2.0)),
        refuse(&|out| top_p(out, 0.0)),
        refuse(&|_| Sampler::new().sample(&[f32::NAN, 1.0], 0.5).map(drop)),
    ];
    insta::assert_snapshot!(errors.join("\n"));
}

proptest! {
    #![proptest_config(config(3000))]

    /// An input of ones has a known answer whatever its shape.
    #[test]
    fn wild_arguments_give_an_error_or_the_right_answer(
        shapes in [vec(wild_size(), 0..4), vec(wild_size(), 2..4), vec(wild_size(), 0..4)], same: bool, list in vec(wild_size(), 0..3), len in 0..5_usize,
    ) {
        let out_shape = &shapes[if same { 0 } else { 2 }];
        let view = |shape: &[usize]| View::new(&[1.0_f32], &[])?.broadcast(shape);
        let (Ok(x), Ok(other), Ok(like_out)) = (view(&shapes[0]), view(&shapes[1]), view(out_shape)) else { return Ok(()) };
        let count = like_out.shape().iter().product::<usize>();
        if count > 5000 {
            return Ok(());
        }
        let (ids, weights, width) = (Vec::from_iter(list.iter().map(|&id| id as u32)), vec![1.0_f32; len], x.shape().last().map_or(0.0, |&n| n as f32));
        let check = |allowed: &dyn Fn(f32) -> bool, call: &dyn Fn(ViewMut<'_, f32>) -> Result<()>| {
            let mut out = vec![-7.0; count];
            let accepted = call(ViewMut::new(&mut out, out_shape).unwrap()).is_ok();
            assert!(out.iter().all(|&y| if accepted { allowed(y) } else { y == -7.0 }), "{out:?}");
        };
        let one = |y: f32| y == 1.0;
        check(&one, &|out| copy(x, out));
        check(&one, &|out| transpose(x, &list, out));
        check(&one, &|out| gather_rows(x, &ids, out));
        check(&one, &|out| gated(Function::Relu, x, other, out));
        check(&one, &|out| Norm::rms(&weights, 0.0).run(x, out));
        check(&|y| (0.0..=1.0).contains(&y), &|out| Softmax::new().lengths(&list).run(x, out));
        check(&|y| y.abs() < 10.0, &|out| Rotary::new(2 * len, 1e4)?.run_in_place(out, &vec![9; list.len()]));
        if width < 100.0 {
            check(&|y| y == width, &|out| Gemm::new().run(x, other, out));
            check(&|y| y == width + 1.0, &|out| Gemm::new().residual(other).run(x, &PackedMatrix::new(other)?, out));
            check(&one, &|out| PackedMatrix::quantized(other)?.gather_columns(&ids, out));
        }
    }
}

#[test]
fn types_cross_threads() {
    fn shareable<T: Send + Sync + std::fmt::Debug>() {}
    shareable::<(
        Gemm<'_>,
        IntegerGemm<'_>,
        Matrix<'_>,
        PackedMatrix,
        Norm<'_>,
        Rotary,
        Sampler,
        Softmax<'_>,
    )>();
}
