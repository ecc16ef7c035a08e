use anyhow::Result;
use protocol::{Call, Variants, Workload};
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, Storage, View, ViewMut,
    Visibility, attention,
};

/// From the files' `[batch, heads, tokens, dim]` to ours.
const ORDER: [usize; 4] = [0, 2, 1, 3];

fn options(workload: &Workload, is_rounded: bool) -> (Visibility<'static>, Scoring<'static>) {
    let visibility =
        Visibility::window(workload.window.checked_sub(1), workload.causal.then_some(0));
    let scoring = if is_rounded { Scoring::new().round_to_bf16() } else { Scoring::new() };
    let cap = workload.soft_cap;
    (visibility, if cap > 0.0 { scoring.soft_cap(cap) } else { scoring })
}

pub fn prefill(workload: &Workload) -> Result<Variants> {
    Ok(vec![("f32", on_tensors(workload, false)?), ("bf16", on_tensors(workload, true)?)])
}

fn on_tensors(workload: &Workload, is_rounded: bool) -> Result<Call> {
    let [batch, heads, kv_heads, queries, keys, dim] = workload.dims()?;
    let q = workload.input("q")?;
    let k = workload.input("k")?;
    let v = workload.input("v")?;
    let (visibility, scoring) = options(workload, is_rounded);
    let mut out = vec![0.0; q.len()];
    let q_shape = [batch, heads, queries, dim];
    let kv_shape = [batch, kv_heads, keys, dim];
    let call: Call = Box::new(move |_, answer| {
        let context = Context::tensors(
            View::new(&k, &kv_shape)?.permuted(&ORDER)?,
            View::new(&v, &kv_shape)?.permuted(&ORDER)?,
        );
        attention(
            View::new(&q, &q_shape)?.permuted(&ORDER)?,
            context,
            ViewMut::new(&mut out, &q_shape)?.permuted(&ORDER)?,
            visibility,
            &scoring,
        )?;
        Ok(answer.then(|| out.clone()))
    });
    Ok(call)
}

pub fn decode(workload: &Workload) -> Result<Variants> {
    Ok(vec![
        ("f16", cached(workload, Storage::F16, 1)?),
        ("bf16", cached(workload, Storage::Bf16, 1)?),
        ("int8", cached(workload, Storage::Int8, 2)?),
    ])
}

/// Each copy of the inputs is a layer. A narrower cache takes more of them to fill as much memory.
fn cached(workload: &Workload, storage: Storage, more_layers: usize) -> Result<Call> {
    let [batch, heads, kv_heads, queries, keys, dim] = workload.dims()?;
    let q = workload.input("q")?;
    let k = workload.input("k")?;
    let v = workload.input("v")?;
    let (visibility, scoring) = options(workload, storage == Storage::Bf16);
    let layers = if workload.copies > 1 { workload.copies * more_layers } else { 1 };
    let mut cache = KvCache::new(CacheConfig::new(layers, kv_heads, dim).storage(storage))?;
    let mut sequences = Vec::new();
    for sequence in 0..batch {
        sequences.push(cache.create()?);
        let [k, v] = [&k, &v].map(|data| {
            View::new(data, &[batch, kv_heads, keys, dim])?.permuted(&ORDER)?.selected(0, sequence)
        });
        let k = k?;
        let v = v?;
        (0..layers).try_for_each(|layer| cache.append(sequences[sequence], layer, k, v))?;
    }
    let mut out = vec![0.0; q.len()];
    let shape = [batch, heads, queries, dim];
    let mut layer = 0;
    let mut plan = Plan::default();
    let segments = vec![Segment::new(queries, keys, visibility); batch];
    Ok(Box::new(move |_, answer| {
        layer = (layer + 1) % layers;
        plan.rebuild(Heads::new(heads, kv_heads, dim), &segments)?;
        let context = Context::cached(&cache, layer, &sequences);
        plan.run(
            View::new(&q, &shape)?.permuted(&ORDER)?,
            context,
            ViewMut::new(&mut out, &shape)?.permuted(&ORDER)?,
            &scoring,
        )?;
        Ok(answer.then(|| out.clone()))
    }))
}
