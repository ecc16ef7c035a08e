//! Attention: how its time scales, and what its options cost.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tilewise_benches::time;
use tilewise_flash_core::*;
use tilewise_testkit::random;

/// Times `queries` tokens of `[heads, kv_heads, dim]` over an f16 cache of `keys`, in FLOPs a second.
struct Case<'a> {
    heads: [usize; 3],
    queries: usize,
    keys: usize,
    scoring: Scoring<'a>,
}

impl Case<'_> {
    fn new(heads: [usize; 3], queries: usize, keys: usize) -> Self {
        Self { heads, queries, keys, scoring: Scoring::new() }
    }

    fn run(&self, criterion: &mut Criterion, group: &str, name: impl ToString) {
        let &Self { heads: [heads, kv_heads, dim], queries, keys, .. } = self;
        let mut group = criterion.benchmark_group(group);
        group
            .throughput(Throughput::Elements((4 * heads * queries * keys * dim) as u64))
            .sample_size(10);
        let mut state = None;
        group.bench_function(name.to_string(), |bencher| {
            let (cache, sequence, plan, q, out) = state.get_or_insert_with(|| {
                let mut cache = KvCache::new(CacheConfig::new(1, kv_heads, dim)).unwrap();
                let kv = random::<f16>(1, keys * kv_heads * dim);
                let sequence = cache.create().unwrap();
                let kv = View::new(&kv, &[keys, kv_heads, dim]).unwrap();
                cache.append(sequence, 0, kv, kv).unwrap();
                let plan = Plan::new(
                    Heads::new(heads, kv_heads, dim),
                    &[Segment::new(queries, keys, Visibility::all())],
                )
                .unwrap();
                println!("\nscratch: {} bytes", plan.scratch_bytes());
                (
                    cache,
                    [sequence],
                    plan,
                    random::<f32>(2, queries * heads * dim),
                    vec![0.0_f32; queries * heads * dim],
                )
            });
            let shape = [queries, heads, dim];
            time(bencher, || {
                plan.run(
                    View::new(q, &shape)?,
                    Context::cached(cache, 0, sequence),
                    ViewMut::new(out, &shape)?,
                    &self.scoring,
                )
            });
        });
    }
}

fn length(criterion: &mut Criterion) {
    for keys in [13_107, 131_072] {
        Case::new([32, 8, 128], 1, keys).run(criterion, "decode by keys", keys);
        Case::new([4, 1, 128], 256, keys).run(criterion, "prefill by keys", keys);
    }
}

/// Neighbouring shapes should do about as many FLOPs a second.
fn shapes(criterion: &mut Criterion) {
    for dim in [32, 33, 48, 63, 64, 65, 72, 80, 96, 128, 129, 256] {
        Case::new([8, 2, dim], 128, 1024).run(criterion, "prefill by head size", dim);
        Case::new([16, 4, dim], 1, 8192).run(criterion, "decode by head size", dim);
    }
    for group in [1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16] {
        Case::new([2 * group, 2, 128], 1, 2048).run(criterion, "decode by group", group);
    }
    for tokens in [63, 64, 65, 191, 193, 255, 257] {
        Case::new([12, 12, 64], tokens, tokens).run(criterion, "prefill by tokens", tokens);
    }
}

fn options(criterion: &mut Criterion) {
    const KEYS: usize = 4096;
    let keep = Vec::from_iter(random::<u8>(1, 256 * KEYS).into_iter().map(|x| x > 25));
    let bias = random::<f32>(2, 256 * KEYS);
    let peaked: Vec<f32> = (0..KEYS).map(|key| if key == 2000 { 0.0 } else { -95.0 }).collect();
    for (name, scoring) in [
        ("plain", Scoring::new()),
        ("soft cap", Scoring::new().soft_cap(50.0)),
        ("alibi", Scoring::new().alibi(&[0.01; 8])),
        ("mask", Scoring::new().mask(View::new(&keep, &[256, KEYS]).unwrap())),
        ("bias", Scoring::new().bias(View::new(&bias, &[256, KEYS]).unwrap())),
        ("one score of 0 among -95", Scoring::new().scale(0.0).bias(peaked[..].into())),
    ] {
        Case { scoring, ..Case::new([8, 2, 128], 256, KEYS) }.run(criterion, "options", name);
    }
}

fn window(criterion: &mut Criterion) {
    const LEFT: usize = 1023;
    let data = random::<f32>(1, 8 * 128);
    let mut out = vec![0.0_f32; 8 * 128];
    let q = View::new(&data, &[1, 8, 128]).unwrap();
    let token = q.narrowed(1, 0..2).unwrap();
    for start in [2048, 131_072] {
        criterion.bench_function(&format!("windowed step/from {start}"), |bencher| {
            let mut cache = KvCache::new(CacheConfig::new(1, 2, 128)).unwrap();
            let sequence = cache.create_windowed(Window::new(LEFT)).unwrap();
            (0..start).for_each(|_| cache.append(sequence, 0, token, token).unwrap());
            time(bencher, || {
                cache.append(sequence, 0, token, token)?;
                assert!(
                    cache.allocated_bytes()
                        <= (LEFT / cache.page_tokens() + 3) * cache.page_bytes()
                );
                attention(
                    q,
                    Context::cached(&cache, 0, &[sequence]),
                    ViewMut::new(&mut out, &[1, 8, 128])?,
                    Visibility::window(Some(LEFT), Some(0)),
                    &Scoring::new(),
                )?;
                cache.truncate(sequence, start)
            });
        });
    }
}

criterion_group!(benches, length, shapes, options, window);
criterion_main!(benches);
