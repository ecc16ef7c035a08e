//! Every option, shape and layout against naive `f64` attention.

mod common;

use std::ops::Range;

use common::OwnPages;
use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_flash_core::*;
use tilewise_testkit::{Number, Rng, Tensor, assert_close, config, edge_len, indices, on_threads};

#[derive(Clone, Debug)]
struct Problem {
    /// Queries and keys of each sequence.
    sequences: Vec<(usize, usize)>,
    kv_heads: usize,
    group: usize,
    dims: [usize; 2],
    seed: u64,
}

fn problem() -> impl Strategy<Value = Problem> {
    let dim = || prop_oneof![4 => 0..20_usize, 1 => Just(48), 1 => 63..66_usize, 1 => Just(72), 1 => Just(130)];
    let sequence = (
        prop_oneof![3 => 0..4_usize, 1 => 4..30_usize],
        prop_oneof![3 => edge_len(), 1 => 500..800_usize],
    );
    (vec(sequence, 1..3), 1..3_usize, 1..8_usize, [dim(), dim()], any::<u64>()).prop_map(
        |(sequences, kv_heads, group, dims, seed)| Problem {
            sequences,
            kv_heads,
            group,
            dims,
            seed,
        },
    )
}

/// One row's values and log-sum-exp, from its visible scores and their values.
fn softmax_row(entries: &[(f64, Vec<f64>)], sink: f64, dim: usize) -> (Vec<f64>, f64) {
    let max = entries.iter().map(|entry| entry.0).fold(sink, f64::max);
    if max == f64::NEG_INFINITY {
        return (vec![0.0; dim], max);
    }
    let weights: Vec<f64> = entries.iter().map(|entry| (entry.0 - max).exp()).collect();
    let sum = weights.iter().sum::<f64>() + (sink - max).exp();
    (
        (0..dim)
            .map(|d| {
                entries.iter().zip(&weights).map(|(entry, w)| w * entry.1[d]).sum::<f64>() / sum
            })
            .collect(),
        max + sum.ln(),
    )
}

/// A query is rounded to bf16 in the basis that the keys are stored in.
fn rounded(mut query: Vec<f32>, storage: Option<Storage>) -> Vec<f64> {
    let first_rotated = if storage == Some(Storage::Int8) { 0 } else { query.len() };
    tilewise_testkit::rotate_key(&mut query, first_rotated);
    query.iter_mut().for_each(|q| *q = bf16::from_f32(*q).to_f32());
    tilewise_testkit::unrotate_key(&mut query, first_rotated);
    query.into_iter().map(f64::from).collect()
}

fn check<Q: Float + Number, K: Float + Number, O: Float + Number>(
    problem: &Problem,
    storage: Option<Storage>,
    is_rounded: bool,
) -> Result<()> {
    let &Problem { ref sequences, kv_heads, group, dims: [dim, value_dim], seed } = problem;
    let rng = &mut Rng::with_seed(seed);
    let batch = sequences.len();
    let heads = kv_heads * group;
    let (queries, keys) =
        sequences.iter().fold((0, 0), |most, &(n, s)| (n.max(most.0), s.max(most.1)));
    let chance = |rng: &mut Rng| rng.usize(..3) == 0;
    let per_head = |rng: &mut Rng| {
        chance(rng).then(|| (0..heads).map(|_| rng.f32() * 0.2).collect::<Vec<_>>())
    };
    let scale = rng.f32();
    let cap = chance(rng).then(|| 0.5 + rng.f32() * 5.0);
    let slopes = per_head(rng);
    let sinks = per_head(rng);

    // Keys that the mask or the bias hides from every row hold NaN, and so does the padding.
    let masked = chance(rng);
    let biased = chance(rng);
    let hole = rng.usize(..=keys)..rng.usize(..=keys);
    let dead: Vec<bool> = (0..keys)
        .map(|key| (masked || biased) && (hole.contains(&key) || rng.usize(..20) == 0))
        .collect();
    let broadcast = |rng: &mut Rng| {
        [
            if rng.bool() { batch } else { 1 },
            if rng.bool() { heads } else { 1 },
            if rng.bool() { queries } else { 1 },
            keys,
        ]
    };
    let keep_shape = broadcast(rng);
    let bias_shape = broadcast(rng);
    let full = [batch, heads, queries, keys];
    let keep: Vec<bool> = indices(&keep_shape).map(|i| !dead[i[3]] && rng.usize(..8) > 0).collect();
    let keep = View::new(&keep, &keep_shape)?;
    let bias = Tensor::<Q>::poisoned(rng, &bias_shape).filled(|i| {
        if dead[i[3]] || rng.usize(..8) == 0 {
            Q::from_f64(f64::NEG_INFINITY)
        } else {
            Q::random(rng)
        }
    });
    let q = Tensor::<Q>::random(rng, &[batch, queries, heads, dim]);
    let [k, v] = [dim, value_dim].map(|dim| {
        Tensor::<K>::poisoned(rng, &[batch, keys, kv_heads, dim]).filled(|i| {
            if dead[i[1]] || i[1] >= sequences[i[0]].1 {
                K::from_f64(f64::NAN)
            } else {
                K::random(rng)
            }
        })
    });

    let mut scoring = Scoring::new().scale(scale);
    scoring = cap.map_or(scoring, |cap| scoring.soft_cap(cap));
    scoring = slopes.as_ref().map_or(scoring, |slopes| scoring.alibi(slopes));
    scoring = sinks.as_ref().map_or(scoring, |sinks| scoring.sinks(sinks));
    scoring = if is_rounded { scoring.round_to_bf16() } else { scoring };
    scoring = if masked { scoring.mask(keep) } else { scoring };
    scoring = if biased { scoring.bias(bias.view()) } else { scoring };

    let any_range = |rng: &mut Rng, keys: usize| (rng.usize(..=keys), rng.usize(..=keys));
    let ranges: Vec<Vec<Range<usize>>> = sequences
        .iter()
        .map(|&(n, s)| (0..n).map(|_| any_range(rng, s)).map(|(a, b)| a.min(b)..a.max(b)).collect())
        .collect();
    let ranged = rng.usize(..5) == 0;
    let left = chance(rng).then(|| rng.usize(..300));
    let right = rng.bool().then(|| rng.usize(..2) * rng.usize(..70));
    let start = chance(rng).then(|| rng.i64(-5..keys as i64 + 5));
    let segments: Vec<_> = (0..batch)
        .map(|b| {
            let visibility = if ranged {
                Visibility::ranges(&ranges[b])
            } else {
                Visibility::window(left, right)
            };
            Segment::new(
                sequences[b].0,
                sequences[b].1,
                start.map_or(visibility, |start| visibility.query_start(start)),
            )
        })
        .collect();

    // The oracle reads what the cache stores, so that only the kernel's error is measured.
    let mut cache = KvCache::new(
        CacheConfig::new(1, kv_heads, dim)
            .value_dim(value_dim)
            .storage(storage.unwrap_or(Storage::F32)),
    )?;
    let mut handles = Vec::new();
    let mut stored = Vec::new();
    for b in 0..batch {
        handles.push(cache.create()?);
        cache.append(handles[b], 0, k.view().selected(0, b)?, v.view().selected(0, b)?)?;
        let [mut k, mut v] = [dim, value_dim].map(|dim| vec![0.0_f32; keys * kv_heads * dim]);
        cache.export(
            handles[b],
            0,
            0,
            ViewMut::new(&mut k, &[keys, kv_heads, dim])?,
            ViewMut::new(&mut v, &[keys, kv_heads, value_dim])?,
        )?;
        // bf16 holds an int8 cache's integers, and their scales are applied apart.
        if is_rounded && storage != Some(Storage::Int8) {
            k.iter_mut().chain(&mut v).for_each(|x| *x = bf16::from_f32(*x).to_f32());
        }
        stored.push((k, v));
    }
    let lens = sequences.iter().map(|sequence| sequence.1).collect();
    let pages = (storage.is_none() && rng.bool()).then(|| OwnPages::new(rng, [&k, &v], lens));
    let context = match (storage, &pages) {
        (Some(_), _) => Context::cached(&cache, 0, &handles),
        (None, Some(pages)) => pages.context(),
        (None, None) => Context::tensors(k.view(), v.view()),
    };
    let mut out = Tensor::<O>::poisoned(rng, &[batch, queries, heads, value_dim]);
    let mut lse = Tensor::<f32>::poisoned(rng, &[batch, queries, heads]);
    on_threads(rng.usize(1..4), || {
        let mut plan = Plan::new(Heads::new(heads, kv_heads, dim).value_dim(value_dim), &segments)?;
        plan.run(
            q.view(),
            context,
            Output::new(out.view_mut()).log_sum_exp(lse.view_mut()),
            &scoring,
        )
    })?;

    let keep = keep.broadcast(&full)?;
    let bias = bias.view().broadcast(&full)?;
    let mut want_out = Vec::new();
    let mut want_lse = Vec::new();
    for index in indices(&[batch, queries, heads]) {
        let [b, n, h] = index[..] else { unreachable!() };
        if n >= sequences[b].0 {
            want_out.extend(vec![f64::NAN; value_dim]);
            want_lse.push(f64::NAN);
            continue;
        }
        let position = start.unwrap_or(sequences[b].1 as i64 - sequences[b].0 as i64) + n as i64;
        let query = (0..dim).map(|d| q.at(&[b, n, h, d]));
        let query = match is_rounded {
            true => rounded(query.map(|q| q as f32 * scale).collect(), storage),
            false => query.map(|q| q * f64::from(scale)).collect(),
        };
        let entry = |key: usize| {
            let ahead = key as i64 - position;
            let row = key * kv_heads + h / group;
            let in_window = left.is_none_or(|left| -ahead <= left as i64)
                && right.is_none_or(|right| ahead <= right as i64);
            let bias = if biased { bias.get(&[b, h, n, key])?.to_f64() } else { 0.0 };
            let visible = if ranged { ranges[b][n].contains(&key) } else { in_window }
                && (!masked || *keep.get(&[b, h, n, key])?)
                && bias.is_finite();
            let score = query
                .iter()
                .zip(&stored[b].0[row * dim..])
                .map(|(q, &k)| q * f64::from(k))
                .sum::<f64>();
            let score = cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let score = score
                - slopes.as_ref().map_or(0.0, |slopes| f64::from(slopes[h])) * ahead.abs() as f64
                + bias;
            visible.then(|| {
                (
                    score,
                    stored[b].1[row * value_dim..][..value_dim].iter().map(|&x| x.into()).collect(),
                )
            })
        };
        let entries: Vec<_> = (0..sequences[b].1).filter_map(entry).collect();
        let (values, lse) = softmax_row(
            &entries,
            sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks[h].into()),
            value_dim,
        );
        want_out.extend(values);
        want_lse.push(lse);
    }
    // The oracle does not round the weights, which depend on each step's maximum. Values are within ±1.
    let of_weights = if is_rounded { 1.0 / 256.0 } else { 0.0 };
    assert_close(&out.to_vec(), &want_out, 1e-5 + O::ROUNDING + of_weights);
    assert_close(&lse.to_vec(), &want_lse, 1e-5);
    Ok(())
}

proptest! {
    #![proptest_config(config(90))]

    #[test]
    fn on_plain_tensors_or_pages(problem in problem()) {
        [check::<f32, f32, f32>, check::<f16, bf16, f32>, check::<bf16, f16, f16>][problem.seed as usize % 3](&problem, None, false)?;
    }

    #[test]
    fn through_the_cache(problem in problem(), storage in 0..5_usize) {
        let storage = [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8, Storage::Int4][storage];
        [check::<f32, f32, f32>, check::<f32, f16, bf16>][problem.seed as usize % 2](&problem, Some(storage), false)?;
    }

    #[test]
    fn rounded_to_bf16(problem in problem(), storage in 0..6_usize) {
        let storage = [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8].get(storage).copied();
        [check::<f32, f32, f32>, check::<f16, bf16, f32>][problem.seed as usize % 2](&problem, storage, true)?;
    }
}

#[test]
fn at_the_sizes_of_latent_attention() {
    for (seed, storage) in [(1, None), (2, Some(Storage::F16))] {
        check::<f32, f16, f32>(
            &Problem { sequences: vec![(1, 270)], kv_heads: 1, group: 128, dims: [576, 512], seed },
            storage,
            false,
        )
        .unwrap();
    }
}
