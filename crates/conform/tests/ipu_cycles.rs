//! The cycle model against ipu-stack's four runs on a C600, all with 16 heads and 1,024 tokens.

use tilewise_ipu_sim::*;

fn assert_within(tolerance: f64, [batch, dim]: [usize; 2], measured: u64) {
    let shape = [batch, 1024, 16, dim];
    let zeros = vec![f16::ZERO; shape.iter().product()];
    let mut out = zeros.clone();
    let input = View::new(&zeros, &shape).unwrap();
    let run = Attention::new(AttentionShape::new(1024, 16, dim).batch(batch), Target::mk2())
        .and_then(|mut graph| graph.run(input, input, input, ViewMut::new(&mut out, &shape)?))
        .unwrap();
    let error = run.attention_cycles as f64 / measured as f64 - 1.0;
    assert!(error.abs() <= tolerance, "{shape:?} is estimated {:+.2}% off", 100.0 * error);
}

#[test]
#[cfg_attr(debug_assertions, ignore = "simulates a whole chip: run it with --release")]
fn the_estimates_stay_near_the_hardware() {
    assert_within(0.001, [1, 64], 426_132);
    assert_within(0.01, [1, 48], 348_378);
    assert_within(0.01, [1, 72], 524_616);
    assert_within(0.06, [8, 72], 1_903_842);
}
