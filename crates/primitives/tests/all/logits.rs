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
    fn draws_fall_in_the_final_distribution(
        seed: u64, len in 1..3000_usize, spread in prop_oneof![Just(0.0), 0.0..0.1_f32, 0.0..20.0_f32], k in 1..4000_usize,
        p in prop_oneof![Just(1.0), 0.01..1.0_f32], least in prop_oneof![Just(0.0), 0.0..1.0_f32], uniform in 0.0..1.0_f32,
    ) {
        // Few bits make many ties.
        let logits = Vec::from_iter(random::<f32>(seed, len).iter().map(|x| bf16::from_f32(x * spread + 0.0).to_f32()));
        let sampler = Sampler::new().top_k(k).top_p(p).min_p(least);
        let mut got = Guarded::filled(f32::NAN, len);
        sampler.probabilities(&logits, &mut got)?;

        let weights = probabilities(&logits, 1.0, k);
        let mut order = Vec::from_iter(0..len);
        order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
        let survivors = |slack: f64| {
            let floor = f64::from(least) * weights[order[0]] * (1.0 - slack) + if slack < 0.0 { 1e-29 } else { 0.0 };
            let mut before = 0.0;
            order.iter().take_while(|&&id| {
                before += weights[id];
                weights[id] >= floor && before - weights[id] < f64::from(p) + slack
            }).count()
        };
        let kept = got.iter().filter(|&&probability| probability > 0.0).count();
        prop_assert!((survivors(-1e-5)..=survivors(1e-5)).contains(&kept));
        let mass: f64 = order[..kept].iter().map(|&id| weights[id]).sum();
        for &id in &order[..kept] {
            prop_assert!((f64::from(got[id]) * mass / weights[id] - 1.0).abs() < 1e-4);
        }

        // Top-p lays the shares out from the likeliest down.
        if p == 1.0 {
            order.sort_unstable();
        }
        let id = sampler.sample(&logits, uniform)? as usize;
        let before: f64 = order.iter().take_while(|&&other| other != id).map(|&other| f64::from(got[other])).sum();
        prop_assert!(got[id] > 0.0 && (-1e-5..f64::from(got[id]) + 1e-5).contains(&(f64::from(uniform) - before)));
    }

    #[test]
    fn counts_and_biases_move_their_tokens(seed: u64, previous in vec(0..50_u32, 0..80), biases in vec((0..50_u32, -9.0..9.0_f32), 0..9)) {
        let logits = random::<f32>(seed, 50);
        let mut got = Guarded::new(&logits);
        penalize_counts(&mut got, &previous, 0.25, -0.5)?;
        bias_logits(&mut got, &biases)?;
        let want = (0..).zip(logits).map(|(id, logit)| {
            let count = previous.iter().filter(|&&other| other == id).count() as f64;
            let bias: f64 = biases.iter().filter(|bias| bias.0 == id).map(|bias| f64::from(bias.1)).sum();
            f64::from(logit) - 0.25 * count + 0.5 * count.min(1.0) + bias
        });
        assert_close(&got, &Vec::from_iter(want), 1e-5);
    }

    #[test]
    fn a_soft_cap_is_a_scaled_tanh(seed: u64, len in 0..1200_usize, cap in 0.1..50.0_f32) {
        let logits = Vec::from_iter(random::<f32>(seed, len).iter().map(|x| x * 40.0));
        let want = Vec::from_iter(logits.iter().map(|&x| (f64::from(x) / f64::from(cap)).tanh() * f64::from(cap)));
        let mut wide = Guarded::new(&logits);
        soft_cap(&mut wide, cap)?;
        assert_close(&wide, &want, 4e-7);
        let mut narrow = Guarded::new(&Vec::from_iter(logits.iter().map(|&x| f16::from_f32(x))));
        soft_cap(&mut narrow, cap)?;
        assert_close(&narrow, &want, 1e-3);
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
    assert_eq!(counts(Sampler::new().min_p(0.6)), [0, 571, 0, 0, 429]);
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

#[test]
fn a_greedy_sampler_is_certain() -> Result<()> {
    let mut got = [f32::NAN; 3];
    Sampler::new().temperature(0.0).probabilities(&[1.0_f32, 2.0, 2.0], &mut got)?;
    assert_eq!(got, [0.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn bad_adjustments_are_named_and_change_nothing() {
    let mut logits = [1.0_f32, 2.0];
    for (result, cause) in [
        (bias_logits(&mut logits, &[(0, 1.0), (2, 1.0)]), "biases[1] is for token 2"),
        (bias_logits(&mut logits, &[(0, 1.0), (1, f32::NAN)]), "biases[1] is NaN"),
        (penalize_counts(&mut logits, &[0, 2], 1.0, 1.0), "previous[1] is 2"),
        (penalize_counts(&mut logits, &[0], 1.0, f32::INFINITY), "presence penalty is inf"),
        (soft_cap(&mut logits, 0.0), "cap is 0"),
        (Sampler::new().min_p(1.5).probabilities(&[0.0_f32; 2], &mut logits), "min_p is 1.5"),
        (Sampler::new().probabilities(&[0.0_f32; 3], &mut logits), "out has 2"),
        (Sampler::new().probabilities(&[0.0, f32::NAN], &mut logits), "is NaN"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(logits, [1.0, 2.0]);
}
