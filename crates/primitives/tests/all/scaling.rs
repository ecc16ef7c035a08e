use tilewise_primitives::*;
use tilewise_testkit::{assert_close, random};

const DIVISORS: [f64; 8] = [1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0];

/// The figures are those of transformers 5.27.
#[test]
fn scalings_match_transformers() -> Result<()> {
    let narrower = Yarn::new(32.0, 4096).betas(16.0, 2.0).untruncated();
    for (rotary, frequencies, magnitude) in [
        (
            Rotary::yarn(16, 1e4, Yarn::new(4.0, 4096))?,
            [1.0, 0.3162278, 0.1, 0.02569351, 0.00625, 0.001383497, 0.00025, 7.905695e-5],
            1.138_629_44,
        ),
        (
            Rotary::yarn(16, 1e4, narrower)?,
            [1.0, 0.3162278, 0.1, 0.03162278, 0.005817091, 1.434289e-4, 3.125e-5, 9.882118e-6],
            1.346_573_59,
        ),
        (
            Rotary::long_rope(16, 1e4, &DIVISORS, 32.0, 4096)?,
            [1.0, 0.2108185, 0.05, 0.01054092, 0.002, 3.952847e-4, 7.692308e-5, 1.505847e-5],
            1.190_238_07,
        ),
    ] {
        for (got, want) in rotary.frequencies().iter().zip(frequencies) {
            assert!((got / want - 1.0).abs() < 2e-6, "{got} is not {want}");
        }
        assert!((rotary.magnitude() - magnitude).abs() < 1e-7);
    }
    assert_eq!(Rotary::linear(4, 100.0, 4.0)?.frequencies(), [0.25, 0.025]);
    Ok(())
}

#[test]
fn the_magnitude_is_on_the_rotated_dimensions_alone() -> Result<()> {
    for plain in [Rotary::new(34, 1e4)?, Rotary::new(34, 1e4)?.interleaved()] {
        let rotated = |rotary: Rotary| {
            let mut x = random::<f32>(1, 40);
            rotary.run_in_place(ViewMut::new(&mut x, &[1, 1, 40])?, &[77]).map(|()| x)
        };
        let unit = rotated(plain.clone())?.into_iter().enumerate();
        let want = unit.map(|(dim, x)| f64::from(x) * if dim < 34 { 1.5 } else { 1.0 });
        assert_close(&rotated(plain.with_magnitude(1.5)?)?, &Vec::from_iter(want), 3e-7);
    }
    Ok(())
}

#[test]
fn bad_options_are_named() {
    let yarn = Yarn::new(4.0, 4096);
    for (result, cause) in [
        (Rotary::linear(16, 1e4, 0.0), "factor is 0"),
        (Rotary::yarn(16, 1.0, yarn), "base is 1"),
        (Rotary::yarn(16, 1e4, Yarn::new(4.0, 0)), "trained_positions is 0"),
        (Rotary::yarn(16, 1e4, yarn.betas(1.0, 2.0)), "the slow beta is 2"),
        (Rotary::long_rope(18, 1e4, &DIVISORS, 2.0, 4096), "divisors has 8"),
        (Rotary::long_rope(2, 1e4, &[-1.0], 2.0, 4096), "a divisor is -1"),
        (Rotary::long_rope(16, 1e4, &DIVISORS, 2.0, 1), "trained_positions is 1"),
        (Rotary::new(2, 1e4).and_then(|plain| plain.with_magnitude(1e99)), "magnitude is 1"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
