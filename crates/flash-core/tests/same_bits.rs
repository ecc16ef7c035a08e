//! A row's bits depend on nothing but its own query, keys and values.

use rayon::prelude::*;
use tilewise_flash_core::*;
use tilewise_testkit::{assert_same_bits, on_threads, random, same_on_any_threads};

const KEYS: usize = 1350;
const HEADS: usize = 3;
const DIM: usize = 72;

struct Sequence {
    q: Vec<f32>,
    kv: [Vec<f32>; 2],
}

fn tokens(data: &[f32], heads: usize, range: std::ops::Range<usize>) -> View<'_, f32> {
    View::new(data, &[KEYS, heads, DIM]).unwrap().narrowed(0, range).unwrap()
}

fn scoring() -> Scoring<'static> {
    Scoring::new().scale(2.0).soft_cap(30.0).alibi(&[0.0, 0.01, 0.3]).sinks(&[0.5, -1.0, 2.0])
}

impl Sequence {
    fn new(seed: u64) -> Self {
        Self {
            q: random(seed, KEYS * HEADS * DIM),
            kv: [1, 2].map(|half| random(seed + half, KEYS * DIM)),
        }
    }

    fn append(&self, cache: &mut KvCache, id: SequenceId, range: std::ops::Range<usize>) {
        cache
            .append(id, 0, tokens(&self.kv[0], 1, range.clone()), tokens(&self.kv[1], 1, range))
            .unwrap();
    }

    /// Takes the first `dim` of each head.
    fn in_chunks(
        &self,
        storage: Storage,
        dim: usize,
        left: Option<usize>,
        chunk: usize,
        scoring: &Scoring<'_>,
    ) -> Vec<f32> {
        let mut cache = KvCache::new(CacheConfig::new(1, 1, dim).storage(storage)).unwrap();
        let id =
            left.map_or(cache.create(), |left| cache.create_windowed(Window::new(left))).unwrap();
        let mut out = vec![f32::NAN; KEYS * HEADS * dim];
        for (index, out) in out.chunks_mut(chunk * HEADS * dim).enumerate() {
            let range = index * chunk..KEYS.min((index + 1) * chunk);
            let [q, k, v] =
                [(&self.q, HEADS), (&self.kv[0], 1), (&self.kv[1], 1)].map(|(data, heads)| {
                    tokens(data, heads, range.clone()).narrowed(2, 0..dim).unwrap()
                });
            cache.append(id, 0, k, v).unwrap();
            let out = ViewMut::new(out, q.shape()).unwrap();
            attention(
                q,
                Context::cached(&cache, 0, &[id]),
                out,
                Visibility::window(left, Some(0)),
                scoring,
            )
            .unwrap();
        }
        out
    }

    fn last_on_tensors(&self, count: usize) -> Vec<f32> {
        let mut out = vec![f32::NAN; count * HEADS * DIM];
        let [k, v] = self.kv.each_ref().map(|half| tokens(half, 1, 0..KEYS));
        let view = ViewMut::new(&mut out, &[count, HEADS, DIM]).unwrap();
        attention(
            tokens(&self.q, HEADS, KEYS - count..KEYS),
            Context::tensors(k, v),
            view,
            Visibility::causal(),
            &scoring(),
        )
        .unwrap();
        out
    }
}

#[test]
fn whole_in_chunks_or_token_by_token_on_any_threads() {
    in_any_chunks(&scoring());
}

#[test]
fn in_any_chunks_when_rounded_to_bf16() {
    in_any_chunks(&scoring().round_to_bf16());
}

fn in_any_chunks(scoring: &Scoring<'_>) {
    let sequence = Sequence::new(1);
    // Long ranges cover the tree of steps, and wide heads the panels.
    for (storage, dim, left) in [
        (Storage::F16, 12, None),
        (Storage::Int8, 12, Some(600)),
        (Storage::Bf16, DIM, Some(40)),
        (Storage::Int4, 70, Some(300)),
    ] {
        let whole = on_threads(1, || sequence.in_chunks(storage, dim, left, KEYS, scoring));
        assert!(whole.iter().all(|x| x.is_finite()));
        for (threads, chunk) in [(2, 1), (7, 37), (2, 700)] {
            assert_same_bits(
                &on_threads(threads, || sequence.in_chunks(storage, dim, left, chunk, scoring)),
                &whole,
            );
        }
    }
}

#[test]
fn beside_other_sequences_and_on_scattered_pages() {
    let ours = Sequence::new(1);
    let other = Sequence::new(9);
    let mut cache = KvCache::new(CacheConfig::new(1, 1, DIM).storage(Storage::F32)).unwrap();
    let ids = [cache.create().unwrap(), cache.create().unwrap()];
    other.append(&mut cache, ids[1], 0..700);
    cache.truncate(ids[1], 0).unwrap();
    for first in (0..KEYS).step_by(50) {
        other.append(&mut cache, ids[0], first..first + 50);
        ours.append(&mut cache, ids[1], first..first + 50);
    }
    let got = same_on_any_threads(|| {
        let segments =
            [Segment::new(40, 900, Visibility::all()), Segment::new(5, KEYS, Visibility::causal())];
        let mut plan = Plan::new(Heads::new(HEADS, 1, DIM), &segments).unwrap();
        let mut out = vec![f32::NAN; 45 * HEADS * DIM];
        let view = ViewMut::new(&mut out, &[45, HEADS, DIM]).unwrap();
        plan.run(
            tokens(&ours.q, HEADS, KEYS - 45..KEYS),
            Context::cached(&cache, 0, &ids),
            view,
            &scoring(),
        )
        .unwrap();
        out
    });
    assert_same_bits(&got[40 * HEADS * DIM..], &same_on_any_threads(|| ours.last_on_tensors(5)));
}

#[test]
fn split_at_any_size() {
    let kv = random::<f16>(1, 40_000 * 16);
    let q = random::<f32>(2, 4 * 16);
    let kv = View::new(&kv, &[40_000, 1, 16]).unwrap();
    same_on_any_threads(|| {
        let mut plan = Plan::new(
            Heads::new(4, 1, 16),
            &[Segment::new(1, 40_000, Visibility::window(Some(35_001), None))],
        )
        .unwrap();
        let threads = rayon::current_num_threads();
        assert!(
            !cfg!(feature = "rayon") || plan.strips().next().unwrap().splits().len() >= threads
        );
        let mut out = vec![f32::NAN; 4 * 16];
        plan.run(
            View::new(&q, &[1, 4, 16]).unwrap(),
            Context::tensors(kv, kv),
            ViewMut::new(&mut out, &[1, 4, 16]).unwrap(),
            &Scoring::new().scale(3.0),
        )
        .unwrap();
        out
    });
}

#[test]
fn whatever_hidden_keys_hold() {
    with_poisoned_keys(scoring());
}

#[test]
fn whatever_hidden_keys_hold_when_rounded_to_bf16() {
    with_poisoned_keys(scoring().round_to_bf16());
}

fn with_poisoned_keys(scoring: Scoring<'_>) {
    let mut sequence = Sequence::new(1);
    let keep = Vec::from_iter((0..KEYS).map(|key| key % 7 != 3));
    let run = |sequence: &Sequence| {
        let mut out = vec![f32::NAN; 9 * HEADS * DIM];
        let [k, v] = sequence.kv.each_ref().map(|half| tokens(half, 1, 0..KEYS));
        let view = ViewMut::new(&mut out, &[9, HEADS, DIM]).unwrap();
        let scoring = scoring.mask(keep[..].into());
        attention(
            tokens(&sequence.q, HEADS, 0..9),
            Context::tensors(k, v),
            view,
            Visibility::causal(),
            &scoring,
        )
        .unwrap();
        out
    };
    let clean = run(&sequence);
    for (key, poison) in (3..KEYS).step_by(7).zip([f32::NAN, f32::INFINITY].into_iter().cycle()) {
        sequence.kv.iter_mut().for_each(|half| half[key * DIM + key % DIM] = poison);
    }
    assert_same_bits(&run(&sequence), &clean);

    // Only the last query sees the last key.
    sequence.kv[1][KEYS * DIM - 1] = f32::NAN;
    let spoiled = run(&sequence);
    assert_same_bits(&spoiled[..8 * HEADS * DIM], &clean[..8 * HEADS * DIM]);
    assert!(spoiled[9 * HEADS * DIM - 1].is_nan());
}

#[test]
fn in_64_calls_at_once_from_a_parallel_iterator() {
    let sequence = Sequence::new(1);
    let want = sequence.last_on_tensors(8);
    on_threads(7, || {
        (0..64).into_par_iter().for_each(|call| {
            let got = sequence.last_on_tensors(1 + call % 8);
            assert_same_bits(&got, &want[want.len() - got.len()..]);
        });
    });
}

/// One tile takes a step's blocks in one call, and a taller strip takes them one by one.
#[test]
fn decoded_alone_or_last_of_a_chunk_at_any_head_size() -> Result<()> {
    const CHUNK: usize = 8;
    const KEYS: usize = 600;
    for storage in [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8] {
        for (group, dim, value_dim) in
            [(1, 64, 64), (3, 192, 128), (4, 65, 65), (5, 96, 136), (6, 64, 128), (2, 20, 3)]
        {
            let config = CacheConfig::new(1, 1, dim).value_dim(value_dim).storage(storage);
            let mut cache = KvCache::new(config)?;
            let id = cache.create()?;
            let k = random::<f32>(1, KEYS * dim);
            let v = random::<f32>(2, KEYS * value_dim);
            cache.append(
                id,
                0,
                View::new(&k, &[KEYS, 1, dim])?,
                View::new(&v, &[KEYS, 1, value_dim])?,
            )?;
            let q = random::<f32>(3, CHUNK * group * dim);
            let last_of = |queries: usize| -> Result<Vec<f32>> {
                let mut out = vec![f32::NAN; queries * group * value_dim];
                attention(
                    View::new(&q, &[CHUNK, group, dim])?.narrowed(0, CHUNK - queries..CHUNK)?,
                    Context::cached(&cache, 0, &[id]),
                    ViewMut::new(&mut out, &[queries, group, value_dim])?,
                    Visibility::causal(),
                    &Scoring::new(),
                )?;
                Ok(out.split_off((queries - 1) * group * value_dim))
            };
            let alone = last_of(1)?;
            assert!(alone.iter().all(|x| x.is_finite()));
            assert_same_bits(&alone, &last_of(CHUNK)?);
        }
    }
    Ok(())
}
