use std::sync::Arc;

use anyhow::Result;
use protocol::{Call, Variants, Workload};
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, Storage, Team, View, ViewMut,
    Visibility, attention, f16, with_executor,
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
    let variants = [
        ("f16", cached(workload, Storage::F16, 1)?),
        ("bf16", cached(workload, Storage::Bf16, 1)?),
        ("int8", cached(workload, Storage::Int8, 2)?),
        ("paged", paged(workload)?),
    ];
    let team = Arc::new(Team::new(workload.threads)?);
    Ok(Vec::from(variants.map(|(name, mut call)| {
        let team = team.clone();
        let call: Call = Box::new(move |copy, answer| with_executor(&*team, || call(copy, answer)));
        (name, call)
    })))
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

/// On f16 pages of 16 tokens in vLLM's layout, which lie in no order.
fn paged(workload: &Workload) -> Result<Call> {
    const PAGE_TOKENS: usize = 16;
    const LINE: usize = 64;
    /// A prime, so that its multiples reach every page.
    const SCATTER: usize = 1_000_003;
    let [batch, heads, kv_heads, queries, keys, dim] = workload.dims()?;
    let q = workload.input("q")?;
    let entries = keys.div_ceil(PAGE_TOKENS);
    let pages = workload.copies * batch * entries;
    let tables = Vec::from_iter((0..pages).map(|entry| (entry * SCATTER % pages) as i32));
    let pages_shape = [pages, PAGE_TOKENS, kv_heads, dim];
    let len = pages_shape.iter().product();

    let lay_out = |name: &str| -> Result<_> {
        let mut memory = vec![f16::ZERO; len + LINE];
        // On a cache line, as PyTorch's tensors are.
        let start = memory.as_ptr().align_offset(LINE);
        let data = workload.input(name)?;
        for (index, row) in
            data.chunks(dim).cycle().take(workload.copies * data.len() / dim).enumerate()
        {
            let [sequence, head, key] =
                [index / keys / kv_heads, index / keys % kv_heads, index % keys];
            let page = tables[sequence * entries + key / PAGE_TOKENS] as usize;
            let place = ((page * PAGE_TOKENS + key % PAGE_TOKENS) * kv_heads + head) * dim;
            memory[start + place..].iter_mut().zip(row).for_each(|(x, &y)| *x = f16::from_f32(y));
        }
        Ok((memory, start))
    };
    let halves = [lay_out("k")?, lay_out("v")?];
    let (visibility, scoring) = options(workload, false);
    let mut out = vec![0.0; q.len()];
    let shape = [batch, heads, queries, dim];
    let mut plan = Plan::default();
    let segments = vec![Segment::new(queries, keys, visibility); batch];
    let lens = vec![keys; batch];
    Ok(Box::new(move |copy, answer| {
        let [k, v] = halves
            .each_ref()
            .map(|(memory, start)| View::new(&memory[*start..][..len], &pages_shape));
        let table =
            View::new(&tables[copy * batch * entries..][..batch * entries], &[batch, entries])?;
        plan.rebuild(Heads::new(heads, kv_heads, dim), &segments)?;
        plan.run(
            View::new(&q, &shape)?.permuted(&ORDER)?,
            Context::paged(k?, v?, table, &lens),
            ViewMut::new(&mut out, &shape)?.permuted(&ORDER)?,
            &scoring,
        )?;
        Ok(answer.then(|| out.clone()))
    }))
}
