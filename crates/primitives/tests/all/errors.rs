use tilewise_primitives::*;
use tilewise_testkit::ones;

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
