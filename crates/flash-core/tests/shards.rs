//! The states of shards merge to the bits of one call.

use std::ops::Range;

use proptest::prelude::*;
use tilewise_flash_core::*;
use tilewise_testkit::{Rng, assert_same_bits, config, on_threads, random};

const STEP: usize = ShardState::KEY_MULTIPLE;
const HEADS: usize = 4;
const SINKS: [f32; HEADS] = [0.5, -1.0, 2.0, f32::NEG_INFINITY];
const STORAGES: [Option<Storage>; 4] =
    [None, Some(Storage::F16), Some(Storage::Int8), Some(Storage::Int4)];

fn with_context<R>(
    [keys, values]: [View<'_, f32>; 2],
    storage: Option<Storage>,
    task: impl FnOnce(Context<'_>) -> R,
) -> R {
    let Some(storage) = storage else { return task(Context::tensors(keys, values)) };
    let config = CacheConfig::new(1, keys.shape()[1], keys.shape()[2]);
    let mut cache = KvCache::new(config.value_dim(values.shape()[2]).storage(storage)).unwrap();
    let id = cache.create().unwrap();
    cache.append(id, 0, keys, values).unwrap();
    task(Context::cached(&cache, 0, &[id]))
}

/// The values, and then the log-sum-exp.
fn results(shape: [usize; 3], write: impl FnOnce(Output<'_>) -> Result<()>) -> Vec<f32> {
    let rows = shape[0] * shape[1];
    let mut all = vec![f32::NAN; rows * (shape[2] + 1)];
    let (values, log_sum_exp) = all.split_at_mut(rows * shape[2]);
    let out = Output::new(ViewMut::new(values, &shape).unwrap());
    write(out.log_sum_exp(ViewMut::new(log_sum_exp, &shape[..2]).unwrap())).unwrap();
    all
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn any_cuts_merged_in_any_order_give_the_bits_of_one_call(
        seed: u64,
        keys in 0..14 * STEP,
        queries in prop_oneof![Just(1_usize), 0..20_usize],
        shards in 1..9_usize,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let dims = [rng.usize(1..80), rng.usize(1..80)];
        let q: Vec<f32> = random(seed, queries * HEADS * dims[0]);
        let q = View::new(&q, &[queries, HEADS, dims[0]]).unwrap();
        let data = [0, 1].map(|half| random(seed ^ (half as u64 + 1), keys * 2 * dims[half]));
        let halves = [0, 1].map(|half| View::new(&data[half], &[keys, 2, dims[half]]).unwrap());
        let keep = Vec::from_iter((0..keys).map(|_| rng.u8(..10) > 0));
        let storage = STORAGES[rng.usize(..4)];
        let ranges = Vec::from_iter((0..queries).map(|_| {
            let start = rng.usize(..=keys);
            start..rng.usize(start..=keys)
        }));
        let window = Visibility::window(Some(rng.usize(..2000)), Some(3));
        let rules = [Visibility::all(), Visibility::causal(), window, Visibility::ranges(&ranges)];
        let visibility = rules[rng.usize(..4)].query_start(rng.i64(-3..=keys as i64));
        let scoring = [
            Scoring::new(),
            Scoring::new().scale(2.0).soft_cap(30.0).alibi(&[0.0, 0.001, 0.01, 0.3]),
            Scoring::new().round_to_bf16(),
        ][rng.usize(..3)];
        let is_masked = rng.bool();
        let scoring_of = |keys: Range<usize>| {
            if is_masked { scoring.mask(View::from(&keep[keys])) } else { scoring }
        };
        let shape = [queries, HEADS, dims[1]];
        let whole = results(shape, |out| {
            let scoring = scoring_of(0..keys).sinks(&SINKS);
            with_context(halves, storage, |context| attention(q, context, out, visibility, &scoring))
        });

        let mut cuts = vec![0, keys];
        cuts.extend((1..shards).map(|_| keys.min(rng.usize(..=keys.div_ceil(STEP)) * STEP)));
        cuts.sort_unstable();
        let mut states = Vec::from_iter(cuts.array_windows().map(|&[start, end]| {
            let halves = halves.map(|half| half.narrowed(0, start..end).unwrap());
            let state = on_threads(rng.usize(1..8), || {
                with_context(halves, storage, |context| {
                    ShardState::new(q, context, start, visibility, &scoring_of(start..end))
                })
            });
            ShardState::from_bytes(&state.unwrap().to_bytes().unwrap()).unwrap()
        }));
        while states.len() > 1 {
            let index = rng.usize(1..states.len());
            let later = states.remove(index);
            states[index - 1].append(later).unwrap();
        }
        let state = states.remove(0);
        prop_assert_eq!(state.keys(), 0..keys);
        assert_same_bits(&results(shape, |out| state.finish(Some(&SINKS), out)), &whole);
    }
}

fn state_of(
    keys: Range<usize>,
    dim: usize,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<ShardState> {
    let ones = View::from(&[1.0_f32][..]);
    let shard = ones.broadcast(&[keys.len(), 1, dim])?;
    let context = Context::tensors(shard, shard);
    ShardState::new(ones.broadcast(&[1, 1, dim])?, context, keys.start, visibility, scoring)
}

fn plain(keys: Range<usize>) -> ShardState {
    state_of(keys, 6, Visibility::all(), &Scoring::new()).unwrap()
}

#[test]
fn a_state_grows_with_the_logarithm_of_its_keys() {
    let header = plain(0..0).to_bytes().unwrap().len();
    let subtrees = |state: &ShardState| (state.to_bytes().unwrap().len() - header) / (8 + 8 * 4);
    assert_eq!(subtrees(&plain(64 * STEP..128 * STEP)), 1);
    let mut worst = plain(STEP..127 * STEP);
    assert_eq!(subtrees(&worst), 12);
    worst.append(plain(127 * STEP..128 * STEP)).unwrap();
    assert_eq!(subtrees(&worst), 7);
    let earlier = Visibility::causal().query_start(5);
    assert_eq!(subtrees(&state_of(STEP..9 * STEP, 6, earlier, &Scoring::new()).unwrap()), 0);
}

#[test]
fn misuse_is_refused_by_name() {
    let all = Visibility::all();
    let scoring = Scoring::new();
    let append = |later: Result<ShardState>| plain(0..STEP).append(later?);
    let mut foreign = plain(0..STEP).to_bytes().unwrap();
    foreign[9] = b'9';
    let refusals = [
        (state_of(100..200, 6, all, &scoring).map(drop), "not a multiple of 256"),
        (state_of(0..9, 6, Visibility::causal(), &scoring).map(drop), "query_start"),
        (state_of(0..9, 6, all, &scoring.alibi(&[1.0])).map(drop), "query_start"),
        (state_of(0..9, 6, Visibility::causal().tree(&[None]), &scoring).map(drop), "tree"),
        (state_of(0..9, 6, all, &scoring.sinks(&[1.0])).map(drop), "sinks"),
        (state_of(0..0, 6, all, &scoring.scale(f32::NAN)).map(drop), "scale"),
        (append(Ok(plain(2 * STEP..3 * STEP))), "do not follow"),
        (append(Ok(plain(0..STEP))), "do not follow"),
        (append(state_of(STEP..2 * STEP, 7, all, &scoring)), "[1, 1, 7]"),
        (append(state_of(STEP..2 * STEP, 6, all, &scoring.round_to_bf16())), "bf16"),
        (ShardState::from_bytes(&foreign).map(drop), "tilewise 9."),
        (plain(0..9).finish(None, ViewMut::from(&mut [0.0_f32; 6][..])), "out"),
    ];
    for (result, cause) in refusals {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn shards_of_different_calls_do_not_merge() {
    let at = |position| Visibility::causal().query_start(position);
    let plain = Scoring::new();
    let append = |visibility, scoring: Scoring<'_>| {
        state_of(0..STEP, 4, at(600), &plain)?.append(state_of(
            STEP..2 * STEP,
            4,
            visibility,
            &scoring,
        )?)
    };
    append(at(600), plain.scale(0.5)).unwrap();
    for (result, cause) in [
        (append(at(600), plain.scale(0.25)), "scale"),
        (append(at(600), plain.soft_cap(30.0)), "soft_cap"),
        (append(at(600), plain.alibi(&[0.5])), "alibi"),
        (append(at(300), plain), "query_start"),
        (append(Visibility::window(Some(400), Some(0)).query_start(600), plain), "visibility"),
        (append(Visibility::all(), plain), "visibility"),
    ] {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Parameter && error.to_string().contains(cause));
    }

    let shard = View::from(&[1.0_f32][..]).broadcast(&[STEP, 1, 2]).unwrap();
    let state = |queries: &[f32], first_key, visibility| {
        let queries = View::new(queries, &[2, 1, 2]).unwrap();
        ShardState::new(queries, Context::tensors(shard, shard), first_key, visibility, &plain)
    };
    let ranges = [[0..400, 0..500], [0..400, 9..500]];
    let first = || state(&[1.0; 4], 0, Visibility::ranges(&ranges[0])).unwrap();
    for (queries, ranges, cause) in
        [([1.0, 1.0, 1.0, 2.0], &ranges[0], "queries"), ([1.0; 4], &ranges[1], "visibility")]
    {
        let later = state(&queries, STEP, Visibility::ranges(ranges)).unwrap();
        assert!(first().append(later).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn any_cut_or_flipped_bit_is_refused() {
    let bytes = plain(STEP..7 * STEP).to_bytes().unwrap();
    for len in 0..bytes.len() {
        assert_eq!(ShardState::from_bytes(&bytes[..len]).unwrap_err().kind(), ErrorKind::Format);
    }
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(ShardState::from_bytes(&damaged).unwrap_err().kind(), ErrorKind::Format);
    }
}
