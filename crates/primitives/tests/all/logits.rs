use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{Guarded, assert_close, config};

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn top_k_is_a_stable_sort(values in vec(-20..20_i8, 0..600), share in 0..=100_usize) {
        let logits = Guarded::new(&Vec::from_iter(values.iter().map(|&x| if x == 19 { -f16::NAN } else { f16::from(x) })));
        let mut order = Vec::from_iter(0..values.len() as u32);
        order.sort_by_key(|&id| -values[id as usize]);
        let mut ids = vec![u32::MAX; values.len() * share * share / 10_000];
        top_k(&logits, &mut ids)?;
        prop_assert_eq!(&ids, &order[..ids.len()]);
    }
}

/// How many of 1,000 evenly spaced draws give each token.
fn counts(sampler: Sampler) -> [usize; 5] {
    let (logits, mut counts) = ([0.1_f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln), [0; 5]);
    (0..1000).for_each(|i| {
        counts[sampler.sample(&logits, (i as f32 + 0.5) / 1000.0).unwrap() as usize] += 1
    });
    counts
}

#[test]
fn draws_follow_the_distribution() {
    assert_eq!(counts(Sampler::new()), [100, 400, 0, 200, 300]);
    assert_eq!(counts(Sampler::new().temperature(0.0)), [0, 1000, 0, 0, 0]);
    assert_eq!(counts(Sampler::new().temperature(0.5)), [33, 534, 0, 133, 300]);
    assert_eq!(counts(Sampler::new().top_k(2)), [0, 571, 0, 0, 429]);
    assert_eq!(counts(Sampler::new().top_p(0.75)), [0, 444, 0, 222, 334]);
    assert_eq!(counts(Sampler::new().top_k(2).top_p(0.5)), [0, 1000, 0, 0, 0]);
}

#[test]
fn top_p_keeps_the_token_that_crosses() -> Result<()> {
    let mut logits = [0.0_f32, 3.0, 2.0, 1.0];
    top_p(&mut logits, 0.7)?;
    assert_eq!(logits, [f32::NEG_INFINITY, 3.0, 2.0, f32::NEG_INFINITY]);
    Ok(())
}

#[test]
fn a_repeated_token_is_penalised_once() -> Result<()> {
    let mut logits = [0.3_f32, 0.5, -1.3, 0.0];
    penalize_repeats(&mut logits, &[1, 2, 2, 3], 1.2)?;
    assert_close(&logits, &[0.3, 0.5 / 1.2, -1.56, 0.0], 1e-7);
    Ok(())
}
