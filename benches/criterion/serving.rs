//! What a server adds to plain attention: narrow and latent caches, trees, its own pages, swapping.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tilewise_flash_core::*;
use tilewise_simd::{Simd, dispatch};
use tilewise_testkit::random;

const KV_HEADS: usize = 8;
const DIM: usize = 128;
const STORAGES: [Storage; 3] = [Storage::F16, Storage::Int8, Storage::Int4];
/// Enough that keys come from memory, not from the CPU's caches.
const MEMORY_BYTES: usize = 256 << 20;

/// A sequence of random `keys` in every layer.
fn filled(config: CacheConfig, keys: usize) -> (KvCache, [SequenceId; 1]) {
    let mut cache = KvCache::new(config).unwrap();
    let sequence = cache.create().unwrap();
    let shape = [keys, cache.kv_heads(), cache.head_dim()];
    let data = random::<f16>(1, shape.iter().product());
    let rows = View::new(&data, &shape).unwrap();
    let values = rows.narrowed(2, 0..cache.value_dim()).unwrap();
    (0..cache.layers()).for_each(|layer| cache.append(sequence, layer, rows, values).unwrap());
    (cache, [sequence])
}

/// Times attention on a team, in FLOPs a second. `context` is given the number of the call.
fn time_attention<'a>(
    criterion: &mut Criterion,
    [group, name]: [&str; 2],
    heads: [usize; 4],
    segment: (usize, usize, Visibility<'_>),
    context: impl Fn(usize) -> Context<'a>,
) {
    let [heads, kv_heads, dim, value_dim] = heads;
    let (queries, keys, visibility) = segment;
    let q = random::<f32>(2, queries * heads * dim);
    let q = View::new(&q, &[queries, heads, dim]).unwrap();
    let mut out = vec![0.0_f32; queries * heads * value_dim];
    let flops = 2 * heads * queries * keys * (dim + value_dim);
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Elements(flops as u64)).sample_size(20);
    with_executor(&Team::new(0).unwrap(), || {
        let shape = Heads::new(heads, kv_heads, dim).value_dim(value_dim);
        let mut plan = Plan::new(shape, &[Segment::new(queries, keys, visibility)]).unwrap();
        let mut call = 0;
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                call += 1;
                let out = ViewMut::new(&mut out, &[queries, heads, value_dim]).unwrap();
                plan.run(q, context(call), out, &Scoring::new()).unwrap();
            });
        });
    });
}

fn long_decode(criterion: &mut Criterion) {
    const KEYS: usize = 32_768;
    let (heads, segment) = ([32, KV_HEADS, DIM, DIM], (1, KEYS, Visibility::causal()));
    for storage in STORAGES {
        let one_layer = KvCache::new(CacheConfig::new(1, KV_HEADS, DIM).storage(storage)).unwrap();
        let layers = MEMORY_BYTES.div_ceil(KEYS / one_layer.page_tokens() * one_layer.page_bytes());
        let (cache, sequence) =
            filled(CacheConfig::new(layers, KV_HEADS, DIM).storage(storage), KEYS);
        time_attention(
            criterion,
            ["long decode", &format!("{storage:?}")],
            heads,
            segment,
            |call| Context::cached(&cache, call % layers, &sequence),
        );
    }

    const PAGE: usize = 16;
    const ENTRIES: usize = KEYS / PAGE;
    let memory = random::<f16>(1, (MEMORY_BYTES + 64) / size_of::<f16>());
    let pages = MEMORY_BYTES / size_of::<f16>() / (2 * PAGE * KV_HEADS * DIM);
    // On a cache line, as PyTorch's tensors are.
    let aligned = &memory[memory.as_ptr().align_offset(64)..][..MEMORY_BYTES / size_of::<f16>()];
    let memory = View::new(aligned, &[2, pages, PAGE, KV_HEADS, DIM]).unwrap();
    let [keys, values] = [0, 1].map(|half| memory.selected(0, half).unwrap());
    let scattered = Vec::from_iter((0..pages).map(|entry| (entry * 1237 % pages) as i32));
    let tables = scattered.as_chunks::<ENTRIES>().0;
    time_attention(criterion, ["long decode", "own pages of 16"], heads, segment, |call| {
        let table = View::new(&tables[call % tables.len()], &[1, ENTRIES]).unwrap();
        Context::paged(keys, values, table, &[KEYS])
    });
}

/// Independent chains of multiply-adds, that do so many `flops` in all.
#[inline(always)]
fn multiply_add<S: Simd>(s: S, flops: usize) {
    const CHAINS: usize = 12;
    let factor = s.splat(black_box(0.5));
    let mut sums = black_box([factor; CHAINS]);
    for _ in 0..flops / (2 * CHAINS * S::LANES) {
        for sum in &mut sums {
            *sum = s.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums);
}

/// Runs just before `latent`, since a shared machine's peak drifts.
fn peak(criterion: &mut Criterion) {
    const FLOPS: usize = 1 << 30;
    let mut group = criterion.benchmark_group("latent");
    group.throughput(Throughput::Elements((FLOPS * rayon::current_num_threads()) as u64));
    group.bench_function("the FMA peak", |bencher| {
        bencher.iter(|| rayon::broadcast(|_| dispatch!(|s| multiply_add(s, FLOPS))));
    });
}

fn latent(criterion: &mut Criterion) {
    const KEYS: usize = 8192;
    let (cache, sequence) = filled(CacheConfig::new(1, 1, 576).latent(512), KEYS);
    let segment = (1, KEYS, Visibility::causal());
    time_attention(criterion, ["latent", "128 heads"], [128, 1, 576, 512], segment, |_| {
        Context::cached(&cache, 0, &sequence)
    });
}

fn trees(criterion: &mut Criterion) {
    const KEYS: usize = 4096;
    let (cache, sequence) = filled(CacheConfig::new(1, KV_HEADS, DIM), KEYS);
    let parents = Vec::from_iter((0..15_usize).map(|node| Some(node.checked_sub(1)? / 2)));
    let causal = Visibility::causal();
    for (name, visibility) in [("a chain", causal), ("a binary tree", causal.tree(&parents))] {
        let segment = (parents.len(), KEYS, visibility);
        time_attention(criterion, ["15 drafts", name], [32, KV_HEADS, DIM, DIM], segment, |_| {
            Context::cached(&cache, 0, &sequence)
        });
    }
}

fn moving_tokens(criterion: &mut Criterion) {
    const TOKENS: usize = 512;
    let data = random::<f32>(1, TOKENS * KV_HEADS * DIM);
    let rows = View::new(&data, &[TOKENS, KV_HEADS, DIM]).unwrap();
    let mut group = criterion.benchmark_group("512 tokens");
    with_executor(&Team::new(0).unwrap(), || {
        for storage in STORAGES {
            let config = CacheConfig::new(1, KV_HEADS, DIM).storage(storage);
            let (mut cache, [sequence]) = filled(config, TOKENS);
            group.bench_function(format!("append/{storage:?}"), |bencher| {
                bencher.iter(|| {
                    cache.truncate(sequence, 0).unwrap();
                    cache.append(sequence, 0, rows, rows).unwrap();
                });
            });
            group.bench_function(format!("append one by one/{storage:?}"), |bencher| {
                bencher.iter(|| {
                    cache.truncate(sequence, 0).unwrap();
                    for row in (0..TOKENS).map(|at| rows.narrowed(0, at..at + 1).unwrap()) {
                        cache.append(sequence, 0, row, row).unwrap();
                    }
                });
            });
            let mut saved = Vec::new();
            group.bench_function(format!("save and restore/{storage:?}"), |bencher| {
                bencher.iter(|| {
                    saved.clear();
                    cache.save(sequence, &mut saved).unwrap();
                    let restored = cache.restore(black_box(&saved[..])).unwrap();
                    cache.free(restored).unwrap();
                });
            });
        }
    });
}

/// One decode step of 16 sequences after a prompt of 4,096 tokens, which they share or each have a copy of.
fn shared_prefix(criterion: &mut Criterion) {
    const BATCH: usize = 16;
    const PROMPT: usize = 4096;
    const OWN: usize = 32;
    let data = random::<f16>(1, PROMPT * KV_HEADS * DIM);
    let prompt = View::new(&data, &[PROMPT, KV_HEADS, DIM]).unwrap();
    let own = prompt.narrowed(0, 0..OWN).unwrap();
    let q = random::<f32>(2, BATCH * 32 * DIM);
    let (q, mut out) = (View::new(&q, &[BATCH, 32, DIM]).unwrap(), vec![0.0_f32; q.len()]);
    let mut group = criterion.benchmark_group("shared prefix");
    for (name, copies) in [("forks", 1), ("separate", BATCH)] {
        let layers = MEMORY_BYTES.div_ceil(copies * 2 * size_of_val(&data[..]));
        let mut cache = KvCache::new(CacheConfig::new(layers, KV_HEADS, DIM)).unwrap();
        let mut sequences = Vec::new();
        for index in 0..BATCH {
            let sequence =
                if index < copies { cache.create() } else { cache.fork(sequences[0]) }.unwrap();
            for layer in 0..if index < copies { layers } else { 0 } {
                cache.append(sequence, layer, prompt, prompt).unwrap();
            }
            sequences.push(sequence);
        }
        for &sequence in &sequences {
            (0..layers).for_each(|layer| cache.append(sequence, layer, own, own).unwrap());
        }
        with_executor(&Team::new(0).unwrap(), || {
            let segments = [Segment::new(1, PROMPT + OWN, Visibility::causal()); BATCH];
            let mut plan = Plan::new(Heads::new(32, KV_HEADS, DIM), &segments).unwrap();
            let mut layers = (0..layers).cycle();
            group.sample_size(20).bench_function(name, |bencher| {
                bencher.iter(|| {
                    let context = Context::cached(&cache, layers.next().unwrap(), &sequences);
                    plan.run(
                        q,
                        context,
                        ViewMut::new(&mut out, q.shape()).unwrap(),
                        &Scoring::new(),
                    )
                    .unwrap();
                });
            });
        });
    }
}

criterion_group!(benches, long_decode, shared_prefix, peak, latent, trees, moving_tokens);
criterion_main!(benches);
