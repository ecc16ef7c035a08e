//! Sequences that share pages have the bits that each has alone.

use proptest::prelude::*;
use proptest::sample::select;
use tilewise_flash_core::*;
use tilewise_testkit::{Rng, assert_same_bits, config, random, same_on_any_threads};

const KV_HEADS: usize = 2;
const DIM: usize = 16;
const STORAGES: &[Storage] = &[Storage::F32, Storage::F16, Storage::Int8, Storage::Int4];

/// A batch of `queries[i]` tokens over `keys[i]` keys, whole and then one sequence at a time.
fn check<'a>(
    group: usize,
    sizes: &[[usize; 2]],
    window: Option<usize>,
    scoring: &Scoring<'_>,
    context: impl Fn(std::ops::Range<usize>) -> Context<'a> + Sync,
) {
    let (heads, row) = (group * KV_HEADS, group * KV_HEADS * DIM);
    let visibility =
        window.map_or(Visibility::causal(), |left| Visibility::window(Some(left), Some(0)));
    let segments = Vec::from_iter(
        sizes.iter().map(|&[queries, keys]| Segment::new(queries, keys, visibility)),
    );
    let start =
        |sequence: usize| sizes[..sequence].iter().map(|[queries, _]| queries).sum::<usize>();
    let queries = random::<f32>(7, start(sizes.len()) * row);
    let run = |sequences: std::ops::Range<usize>| {
        let queries = &queries[start(sequences.start) * row..start(sequences.end) * row];
        let (shape, mut out) = ([queries.len() / row, heads, DIM], vec![f32::NAN; queries.len()]);
        let mut plan =
            Plan::new(Heads::new(heads, KV_HEADS, DIM), &segments[sequences.clone()]).unwrap();
        let view = ViewMut::new(&mut out, &shape).unwrap();
        plan.run(View::new(queries, &shape).unwrap(), context(sequences), view, scoring).unwrap();
        out
    };
    let alone = Vec::from_iter((0..sizes.len()).flat_map(|sequence| run(sequence..sequence + 1)));
    assert_same_bits(&same_on_any_threads(|| run(0..sizes.len())), &alone);
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn forks_of_forks_in_any_order(
        storage in select(STORAGES), group in 1..6_usize, count in 2..24_usize, rounds: bool, seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let mut cache = KvCache::new(CacheConfig::new(1, KV_HEADS, DIM).storage(storage))?;
        let mut sequences = Vec::<SequenceId>::new();
        for _ in 0..count {
            let parent = rng.choice(&sequences).filter(|_| rng.u8(..8) > 0);
            let sequence = parent.map_or(Ok(None), |&parent| cache.fork(parent).map(Some))?;
            let tokens = if sequence.is_none() { rng.usize(200..900) } else { rng.usize(..300) };
            let sequence = sequence.map_or_else(|| cache.create(), Ok)?;
            let rows = random::<f32>(rng.u64(..), tokens * KV_HEADS * DIM);
            let rows = View::new(&rows, &[tokens, KV_HEADS, DIM])?;
            cache.append(sequence, 0, rows, rows)?;
            sequences.push(sequence);
        }
        rng.shuffle(&mut sequences);
        let sizes = Vec::from_iter(sequences.iter().map(|&id| [rng.usize(..4), cache.positions(id).unwrap().end]));
        let slopes = random::<f32>(1, group * KV_HEADS);
        let scoring = if rounds { Scoring::new().round_to_bf16() } else { Scoring::new().alibi(&slopes) };
        let window = (rng.u8(..4) == 0).then_some(700);
        check(group, &sizes, window, &scoring, |some| Context::cached(&cache, 0, &sequences[some]));
    }

    #[test]
    fn a_block_table_that_names_pages_twice(page_tokens in select(&[16, 100, 256][..]), count in 2..9_usize, seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let entries = 1100_usize.div_ceil(page_tokens);
        let shape = [count * entries, page_tokens, KV_HEADS, DIM];
        let rows = random::<f16>(seed, shape.iter().product());
        let mut table = Vec::from_iter(0..(count * entries) as i32);
        for sequence in 1..count {
            table.copy_within(..rng.usize(entries / 2..=entries), sequence * entries);
        }
        let lens = Vec::from_iter((0..count).map(|_| rng.usize(500..1100)));
        let sizes = Vec::from_iter(lens.iter().map(|&keys| [1, keys]));
        let (pages, table) = (View::new(&rows, &shape)?, View::new(&table, &[count, entries])?);
        check(4, &sizes, None, &Scoring::new(), |some| {
            Context::paged(pages, pages, table.narrowed(0, some.clone()).unwrap(), &lens[some])
        });
    }
}

#[test]
fn each_fork_keeps_its_own_mask() {
    let (forks, keys) = (3, 600);
    let mut cache = KvCache::new(CacheConfig::new(1, KV_HEADS, DIM)).unwrap();
    let (first, rows) = (cache.create().unwrap(), random::<f32>(1, keys * KV_HEADS * DIM));
    let rows = View::new(&rows, &[keys, KV_HEADS, DIM]).unwrap();
    cache.append(first, 0, rows, rows).unwrap();
    let sequences = [first, cache.fork(first).unwrap(), cache.fork(first).unwrap()];
    let keep = Vec::from_iter((0..forks * keys).map(|index| index % 7 > index / keys));
    let queries = random::<f32>(2, KV_HEADS * DIM);
    let run = |sequences: &[SequenceId], keep: &[bool]| {
        let shape = [sequences.len(), 1, KV_HEADS, DIM];
        let queries = View::new(&queries, &shape[1..]).unwrap().broadcast(&shape).unwrap();
        let scoring = Scoring::new().mask(View::new(keep, &[sequences.len(), 1, 1, keys]).unwrap());
        let mut out = vec![f32::NAN; shape.iter().product()];
        let (context, view) =
            (Context::cached(&cache, 0, sequences), ViewMut::new(&mut out, &shape).unwrap());
        attention(queries, context, view, Visibility::causal(), &scoring).unwrap();
        out
    };
    let alone = sequences.chunks(1).zip(keep.chunks(keys)).flat_map(|(one, keep)| run(one, keep));
    assert_same_bits(&run(&sequences, &keep), &Vec::from_iter(alone));
}
