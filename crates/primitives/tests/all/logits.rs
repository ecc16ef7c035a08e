use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{Guarded, assert_close, config, random};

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

    #[test]
    fn the_nucleus_is_the_shortest_head_with_enough_mass(seed: u64, len in 1..600_usize, spread in 0.0..20.0_f32, p in 0.01..1.0_f32) {
        let logits = Vec::from_iter(random::<f32>(seed, len).iter().map(|x| x * spread));
        let mut cut = logits.clone();
        let weights = probabilities(&logits, 1.0, len);
        top_p(&mut cut, p)?;
        let (kept, dropped): (Vec<_>, Vec<_>) = (0..len).partition(|&id| cut[id] == logits[id]);
        let least = kept.iter().map(|&id| weights[id]).fold(1.0, f64::min);
        let mass: f64 = kept.iter().map(|&id| weights[id]).sum();
        prop_assert!(dropped.iter().all(|&id| cut[id] == f32::NEG_INFINITY && weights[id] <= least * (1.0 + 1e-5)));
        prop_assert!(mass > f64::from(p) - 1e-5 && mass - least < f64::from(p) + 1e-5);
    }

    #[test]
    fn a_draw_falls_in_its_share(seed: u64, len in 1..600_usize, k in 1..700_usize, temperature in 0.05..3.0_f32, uniform in 0.0..1.0_f32) {
        let logits = random::<f32>(seed, len);
        let id = Sampler::new().top_k(k).temperature(temperature).sample(&logits, uniform)? as usize;
        let weights = probabilities(&logits, temperature.into(), k);
        let into_share = f64::from(uniform) - weights[..id].iter().sum::<f64>();
        prop_assert!(weights[id] > 0.0 && (-1e-5..weights[id] + 1e-5).contains(&into_share));
    }

    #[test]
    fn only_earlier_tokens_are_penalised(seed: u64, previous in vec(0..50_u32, 0..40), penalty in 0.5..2.0_f32) {
        let logits = random::<bf16>(seed, 50);
        let mut got = Guarded::new(&logits);
        penalize_repeats(&mut got, &previous, penalty)?;
        for (id, x) in logits.into_iter().map(f32::from).enumerate() {
            let factor = if previous.contains(&(id as u32)) { penalty } else { 1.0 };
            prop_assert_eq!(got[id], bf16::from_f32(if x < 0.0 { x * factor } else { x / factor }));
        }
    }
}

/// The softmax of the `k` greatest logits.
fn probabilities(logits: &[f32], temperature: f64, k: usize) -> Vec<f64> {
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let mut weights = vec![0.0; logits.len()];
    for &id in order.iter().take(k) {
        weights[id] = (f64::from(logits[id]) / temperature).exp();
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// How many of 1,000 evenly spaced draws give each token.
fn counts(sampler: Sampler) -> [usize; 5] {
    let logits = [0.1_f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
    let mut counts = [0; 5];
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
