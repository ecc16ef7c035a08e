//! Attention cases, on plain tensors and through the cache.

use anyhow::{Context as _, Result, ensure};
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Output, Plan, Scoring, Segment, Storage, ViewMut,
    Visibility,
};

use crate::case::{Case, Data, Tensor, widen, with_view};

/// From the cases' `[batch, heads, tokens, dim]` to ours.
const TOKEN_MAJOR: [usize; 4] = [0, 2, 1, 3];

pub(crate) fn run(case: &Case) -> Result<()> {
    case.judge(attend(case, false)).context("on plain tensors")?;
    case.judge(attend(case, true)).context("through the cache")
}

fn four(tensor: &Tensor) -> Result<[usize; 4]> {
    Ok(tensor.shape.as_slice().try_into()?)
}

fn attend(case: &Case, cached: bool) -> Result<Vec<Vec<f64>>> {
    let q = case.tensor("q")?;
    let k = case.tensor("k")?;
    let v = case.tensor("v")?;
    let [batch, heads, queries, dim] = four(q)?;
    let [_, kv_heads, keys, _] = four(k)?;
    let [.., value_dim] = four(v)?;
    let starts = case.tensor("q_start")?.numbers()?;
    let lens =
        case.optional_tensor("kv_len").map_or(Ok(vec![keys as f64; batch]), Tensor::numbers)?;
    ensure!(
        starts.len() == batch && lens.len() == batch,
        "q_start and kv_len need one entry a sequence"
    );
    let window = Visibility::window(case.param("left")?, case.param("right")?);
    let segments: Vec<_> = starts
        .iter()
        .zip(&lens)
        .map(|(&start, &len)| Segment::new(queries, len as usize, window.query_start(start as i64)))
        .collect();

    let [slopes, sinks] =
        ["alibi", "sinks"].map(|name| case.optional_tensor(name).map(Tensor::floats).transpose());
    let slopes = slopes?;
    let sinks = sinks?;
    let mut scoring = Scoring::new().scale(case.param("scale")?);
    scoring = case.param::<Option<f32>>("softcap")?.map_or(scoring, |cap| scoring.soft_cap(cap));
    scoring = slopes.as_ref().map_or(scoring, |slopes| scoring.alibi(slopes));
    scoring = sinks.as_ref().map_or(scoring, |sinks| scoring.sinks(sinks));
    if let Some(keep) = case.optional_tensor("keep") {
        scoring = with_view!(keep, [Bool], |keep| scoring.mask(keep));
    }
    if let Some(bias) = case.optional_tensor("bias") {
        scoring = with_view!(bias, floats, |bias| scoring.bias(bias));
    }

    let storage = match (&k.data, &v.data) {
        (Data::F16(_), Data::F16(_)) => Storage::F16,
        (Data::Bf16(_), Data::Bf16(_)) => Storage::Bf16,
        _ => Storage::F32,
    };
    let mut cache =
        KvCache::new(CacheConfig::new(1, kv_heads, dim).value_dim(value_dim).storage(storage))?;
    let mut sequences = Vec::new();
    let plain = with_view!(k, floats, |k| with_view!(v, floats, |v| {
        let k = k.permuted(&TOKEN_MAJOR)?;
        let v = v.permuted(&TOKEN_MAJOR)?;
        for sequence in (0..batch).filter(|_| cached) {
            sequences.push(cache.create()?);
            cache.append(
                sequences[sequence],
                0,
                k.selected(0, sequence)?,
                v.selected(0, sequence)?,
            )?;
        }
        Context::tensors(k, v)
    }));
    let context = if cached { Context::cached(&cache, 0, &sequences) } else { plain };

    let rows = batch * heads * queries;
    let mut values = vec![f32::NAN; rows * value_dim];
    let mut log_sum_exp = vec![f32::NAN; rows];
    let out = Output::new(
        ViewMut::new(&mut values, &[batch, heads, queries, value_dim])?.permuted(&TOKEN_MAJOR)?,
    );
    let out =
        out.log_sum_exp(ViewMut::new(&mut log_sum_exp, &[batch, heads, queries])?.transposed());
    let mut plan = Plan::new(Heads::new(heads, kv_heads, dim).value_dim(value_dim), &segments)?;
    with_view!(q, floats, |q| plan.run(q.permuted(&TOKEN_MAJOR)?, context, out, &scoring)?);
    Ok(vec![widen(values), widen(log_sum_exp)])
}
