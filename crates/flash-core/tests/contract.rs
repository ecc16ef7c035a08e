//! Edge cases, errors, plans and merging.

use tilewise_flash_core::*;
use tilewise_testkit::{assert_close, on_threads};

/// One query of size 1 against one key for each of `scores`.
fn one_row(scores: &[f32], values: &[f32], scoring: Scoring<'_>) -> Result<(f32, f32)> {
    let mut out = [7.0];
    let mut lse = [7.0];
    let shape = [scores.len(), 1, 1];
    let context = Context::tensors(View::new(scores, &shape)?, View::new(values, &shape)?);
    let output =
        Output::new(ViewMut::new(&mut out, &[1; 3])?).log_sum_exp(ViewMut::new(&mut lse, &[1; 2])?);
    attention(View::new(&[1.0_f32], &[1; 3])?, context, output, Visibility::all(), &scoring)?;
    Ok((out[0], lse[0]))
}

#[test]
fn special_scores() -> Result<()> {
    let plain = Scoring::new();
    let inf = f32::INFINITY;
    assert_eq!(one_row(&[], &[], plain)?, (0.0, -inf));
    assert_eq!(one_row(&[], &[], plain.sinks(&[3.0]))?, (0.0, 3.0));
    assert_eq!(one_row(&[f32::NAN], &[f32::NAN], plain.bias([-inf][..].into()))?, (0.0, -inf));
    assert_eq!(one_row(&[0.0; 600], &[2.0; 600], plain.bias([f32::MIN][..].into()))?.0, 2.0);
    assert!(one_row(&[f32::NAN, 1.0], &[1.0, 1.0], plain)?.0.is_nan());
    assert!(one_row(&[-200.0, 0.0], &[f32::NAN, 1.0], plain)?.0.is_nan());

    let mut scores = [-95.0; 4096];
    let mut values = [1.0; 4096];
    scores[3000] = 0.0;
    values[3000] = 5.0;
    assert_eq!(one_row(&scores, &values, plain)?, (5.0, 0.0));
    Ok(())
}

#[test]
#[cfg(all(unix, target_pointer_width = "64"))]
fn row_strides_beyond_32_bits() -> Result<()> {
    for stride in [1 << 31, 1 << 32] {
        // Two tokens of two queries, keys and values; then, in the same rows, their outputs.
        let mut memory = tilewise_testkit::Guarded::<f16>::zeroed(stride + 48);
        for (token, value) in [(0, 2.0), (1, 4.0)] {
            memory[token * stride + 32..][..16].fill(f16::from_f32(value));
        }
        let fused = View::strided(&memory, &[2, 3, 1, 16], &[stride, 16, 16, 1])?;
        let mut out = [f16::NAN; 32];
        let context = Context::tensors(fused.selected(1, 1)?, fused.selected(1, 2)?);
        attention(
            fused.selected(1, 0)?,
            context,
            ViewMut::new(&mut out, &[2, 1, 16])?,
            Visibility::causal(),
            &Scoring::new(),
        )?;
        assert_close(&[out[15], out[31]], &[2.0, 3.0], 0.0);

        let near = View::new(&out, &[2, 1, 16])?;
        let far = ViewMut::strided(&mut memory, &[2, 1, 16], &[stride, 16, 1])?;
        attention(
            near,
            Context::tensors(near, near),
            far,
            Visibility::window(Some(0), Some(0)),
            &Scoring::new(),
        )?;
        assert_close(&[memory[15], memory[stride + 15]], &[2.0, 3.0], 0.0);
    }
    Ok(())
}

#[test]
fn a_merge_skips_empty_shards_and_counts_a_sink_once() -> Result<()> {
    let scores = [0.5, -1.0, 2.0];
    let values = [1.0, 2.0, 3.0];
    let sink = [1.0];
    let parts = [
        one_row(&scores[..1], &values[..1], Scoring::new())?,
        (f32::NAN, f32::NEG_INFINITY),
        one_row(&scores[1..], &values[1..], Scoring::new())?,
    ];
    let parts = parts.map(|(value, lse)| ([value], [lse]));
    let shards = parts
        .each_ref()
        .map(|(value, lse)| Partial::new(View::new(value, &[1, 1]).unwrap(), lse[..].into()));
    let merged = |shards: &[Partial<'_>], sinks| -> Result<[f32; 2]> {
        let mut out = [7.0];
        let mut lse = [7.0];
        merge(
            shards,
            sinks,
            Output::new(ViewMut::new(&mut out, &[1, 1])?).log_sum_exp((&mut lse[..]).into()),
        )?;
        Ok([out[0], lse[0]])
    };
    let whole = one_row(&scores, &values, Scoring::new().sinks(&sink))?;
    assert_close(&merged(&shards, Some(&sink))?, &[whole.0.into(), whole.1.into()], 1e-6);
    assert_eq!(merged(&shards[1..2], None)?, [0.0, f32::NEG_INFINITY]);
    assert_eq!(merged(&[], Some(&sink))?, [0.0, 1.0]);
    assert!(merged(&shards, Some(&[1.0, 2.0])).is_err());
    Ok(())
}

#[test]
fn online_states_merge_like_one_pass() {
    let mut first = OnlineSoftmax::new();
    let mut second = OnlineSoftmax::new();
    let mut all = OnlineSoftmax::new();
    first.update(&mut [1.0, f32::NEG_INFINITY]);
    second.update(&mut [3.0, 2.0]);
    all.update(&mut [1.0, 3.0, 2.0]);
    assert_eq!(first.merge(OnlineSoftmax::new()), (1.0, 0.0));
    first.merge(second);
    let want = (1_f64.exp() + 2_f64.exp() + 3_f64.exp()).ln();
    assert_close(&[first.log_sum_exp(), all.log_sum_exp()], &[want; 2], 1e-7);
}

#[test]
#[cfg(feature = "rayon")]
fn a_ragged_batch_is_cut_into_strips_and_splits() {
    let segments = [
        Segment::new(40, 40, Visibility::causal()),
        Segment::new(1, 5000, Visibility::window(Some(2999), Some(0))),
    ];
    let plan = on_threads(2, || Plan::new(Heads::new(3, 1, 64), &segments).unwrap());
    let rows: Vec<_> = plan.strips().last().unwrap().rows().collect();
    insta::assert_snapshot!(format!("{plan}{rows:?}"));
}

#[test]
fn scratch_does_not_grow_with_queries_times_keys() {
    let scratch = |tokens| {
        on_threads(2, || {
            Plan::new(Heads::new(8, 2, 128), &[Segment::new(tokens, tokens, Visibility::causal())])
                .unwrap()
                .scratch_bytes()
        })
    };
    assert!(scratch(131_072) < 3 * scratch(2048));
}

#[test]
fn errors_name_their_cause_and_write_nothing() -> Result<()> {
    let ones = |shape: &[usize]| View::new(&[1.0_f32], &[]).unwrap().broadcast(shape).unwrap();
    let mut cache = KvCache::new(CacheConfig::new(1, 2, 8))?;
    let windowed = [cache.create_windowed(Window::new(3))?];
    let freed = [cache.create()?];
    cache.free(freed[0])?;
    for count in [100, 1] {
        cache.append(windowed[0], 0, ones(&[count, 2, 8]), ones(&[count, 2, 8]))?;
    }
    let refuse =
        |heads: usize, context: Context<'_>, visibility: Visibility<'_>, scoring: Scoring<'_>| {
            let mut out = [7.0_f32; 32];
            let error = attention(
                ones(&[1, heads, 8]),
                context,
                ViewMut::new(&mut out, &[1, 4, 8]).unwrap(),
                visibility,
                &scoring,
            )
            .unwrap_err();
            assert_eq!(out, [7.0; 32]);
            format!("{:?}: {error}", error.kind())
        };
    let kv = Context::tensors(ones(&[5, 2, 8]), ones(&[5, 2, 8]));
    let all = Visibility::all();
    let plain = Scoring::new();
    let errors = [
        refuse(3, kv, all, plain),
        refuse(2, kv, all, plain),
        refuse(4, Context::tensors(ones(&[5, 2, 8]), ones(&[6, 2, 8])), all, plain),
        refuse(4, kv, Visibility::ranges(std::slice::from_ref(&(2..6))), plain),
        refuse(4, kv, all, plain.soft_cap(0.0)),
        refuse(4, kv, all, plain.sinks(&[0.0])),
        refuse(4, kv, all, plain.bias(ones(&[1, 4]))),
        refuse(4, Context::cached(&cache, 0, &windowed), all, plain),
        refuse(4, Context::cached(&cache, 1, &windowed), all, plain),
        refuse(4, Context::cached(&cache, 0, &freed), all, plain),
    ];
    insta::assert_snapshot!(errors.join("\n"));
    Ok(())
}

#[test]
fn types_cross_threads() {
    fn shareable<T: Send + Sync + std::fmt::Debug>() {}
    shareable::<(
        Plan,
        KvCache,
        Error,
        Context<'_>,
        Scoring<'_>,
        Output<'_>,
        Partial<'_>,
        Strip<'_>,
        Segment<'_>,
    )>();
}

#[test]
fn no_finite_option_hides_a_key() -> Result<()> {
    let plain = Scoring::new();
    assert_eq!(one_row(&[-1e32; 2], &[1.0, 3.0], plain.bias([f32::MIN][..].into()))?.0, 2.0);
    let only_the_first = [true, false, false][..].into();
    let steep = plain.alibi(&[f32::MAX]).mask(only_the_first);
    assert_eq!(one_row(&[0.0; 3], &[5.0, 1.0, 1.0], steep)?.0, 5.0);
    for slope in [f32::NAN, f32::INFINITY] {
        let refused = one_row(&[0.0], &[0.0], plain.alibi(&[slope]));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Parameter);
    }
    Ok(())
}

#[test]
fn an_infinite_key_in_the_cache_spoils_the_rows_that_see_it() -> Result<()> {
    let plain = Scoring::new();
    for len in [2, 256, 300] {
        let mut keys = vec![0.0_f32; len];
        keys[len / 2] = f32::INFINITY;
        let mut cache = KvCache::new(CacheConfig::new(1, 1, 1))?;
        let id = [cache.create()?];
        let values = View::new(&[3.0_f32], &[])?.broadcast(&[len, 1, 1])?;
        cache.append(id[0], 0, View::new(&keys, &[len, 1, 1])?, values)?;
        for scoring in
            [plain, plain.soft_cap(5.0), plain.alibi(&[0.1]), plain.bias([0.0_f32][..].into())]
        {
            let attend = |ranges: &[std::ops::Range<usize>; 2]| {
                let mut out = [0.0_f32; 2];
                let queries = View::new(&[-1e-5_f32; 2], &[2, 1, 1])?;
                let view = ViewMut::new(&mut out, &[2, 1, 1])?;
                let context = Context::cached(&cache, 0, &id);
                attention(queries, context, view, Visibility::ranges(ranges), &scoring)
                    .map(|()| out)
            };
            assert_close(&attend(&[0..len, 0..len])?, &[f64::NAN; 2], 0.0);
            assert_close(&attend(&[0..len / 2, 0..len])?, &[3.0, f64::NAN], 1e-6);
        }
    }
    Ok(())
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_keys_between_two_ranges_cost_nothing() -> Result<()> {
    const KEYS: usize = 1 << 50;
    let ones =
        |tokens: usize| View::new(&[1.0_f32], &[]).unwrap().broadcast(&[tokens, 1, 1]).unwrap();
    let mut out = [0.0_f32; 2];
    let mut lse = [0.0_f32; 2];
    let output = Output::new(ViewMut::new(&mut out, &[2, 1, 1])?);
    let output = output.log_sum_exp(ViewMut::new(&mut lse, &[2, 1])?);
    let ranges = [0..3, KEYS - 300..KEYS];
    let context = Context::tensors(ones(KEYS), ones(KEYS));
    attention(ones(2), context, output, Visibility::ranges(&ranges), &Scoring::new())?;
    assert_close(&lse, &[1.0 + 3_f64.ln(), 1.0 + 300_f64.ln()], 1e-6);
    Ok(())
}

#[test]
fn bias_scales_multiply_each_heads_bias() -> Result<()> {
    let data = tilewise_testkit::random::<f32>(1, 2 * 70 * 4);
    let (queries, keys) = (View::new(&data, &[70, 2, 4])?, View::new(&data[..280], &[70, 1, 4])?);
    let shared =
        Vec::from_iter(data[..70].iter().map(|&x| if x > 0.8 { f32::NEG_INFINITY } else { x }));
    let each =
        Vec::from_iter([0.25, 8.0].iter().flat_map(|scale| shared.iter().map(move |x| x * scale)));
    let attend = |scoring: Scoring<'_>| {
        let mut out = vec![0.0_f32; data.len()];
        let view = ViewMut::new(&mut out, &[70, 2, 4])?;
        attention(queries, Context::tensors(keys, keys), view, Visibility::all(), &scoring)
            .map(|()| out)
    };
    let biased = Scoring::new().bias(View::new(&shared, &[70])?);
    assert_eq!(
        attend(biased.bias_scales(&[0.25, 8.0]))?,
        attend(Scoring::new().bias(View::new(&each, &[2, 1, 70])?))?
    );
    assert!(
        attend(biased.bias_scales(&[1.0])).is_err()
            && attend(biased.bias_scales(&[1.0, 0.0])).is_err()
    );
    Ok(())
}
