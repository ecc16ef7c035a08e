//! The cache against a model that keeps every sequence's tokens, and recomputes from the start.

use std::panic::{AssertUnwindSafe, catch_unwind};

use proptest::prelude::*;
use proptest::sample::select;
use tilewise_recurrent::*;
use tilewise_testkit::{Rng, assert_close, assert_same_bits, config, random};

const LAYERS: usize = 2;
const HEADS: usize = 2;
const KEY_DIM: usize = 5;
const VALUE_DIM: usize = 35;
const TAPS: usize = 3;
const ROW: usize = HEADS * VALUE_DIM;

fn shape(margin: usize) -> StateConfig {
    StateConfig::new(LAYERS, HEADS, KEY_DIM, VALUE_DIM).convolution(ROW, TAPS).margin(margin)
}

type Kernel<'a> = &'a mut dyn FnMut(State<'_>) -> Result<()>;

/// Takes some tokens through a layer's convolution, and then through its attention.
fn layer(
    x: &[f32],
    by_channel: bool,
    run: &mut dyn FnMut(usize, Kernel<'_>) -> Result<()>,
) -> Result<Vec<f32>> {
    let (tokens, weight) = (x.len() / ROW, random::<f32>(1, ROW * TAPS));
    let (mut convolved, mut out) = (vec![f32::NAN; x.len()], vec![f32::NAN; x.len()]);
    let conv = CausalConv::new(View::new(&weight, &[ROW, TAPS])?);
    run(0, &mut |state| {
        conv.run(
            View::new(x, &[tokens, ROW])?,
            state,
            ViewMut::new(&mut convolved, &[tokens, ROW])?,
        )
    })?;
    let decays = Vec::from_iter(x.iter().map(|x| -x.abs()));
    let [v, g] =
        [&convolved, &decays].map(|all| View::new(all, &[tokens, HEADS, VALUE_DIM]).unwrap());
    let g = if by_channel { g.narrowed(2, 0..KEY_DIM)? } else { g.selected(2, 0)? };
    let beta = View::new(&[0.8_f32], &[1])?.broadcast(&[tokens, HEADS])?;
    let inputs = Tokens::new(v.narrowed(2, 1..1 + KEY_DIM)?, v.narrowed(2, 9..9 + KEY_DIM)?, v, g)
        .beta(beta);
    run(1, &mut |state| {
        LinearAttention::new().normalize(1e-6).run(
            inputs,
            state,
            ViewMut::new(&mut out, v.shape())?,
        )
    })?;
    Ok(out)
}

fn embedded(tokens: &[u64]) -> Vec<f32> {
    tokens.iter().flat_map(|&token| random::<f32>(token, ROW)).collect()
}

fn step(
    cache: &mut StateCache,
    steps: &[(StateId, usize)],
    tokens: &[u64],
    by_channel: bool,
) -> Result<Vec<f32>> {
    (0..LAYERS).try_fold(embedded(tokens), |x, index| {
        layer(&x, by_channel, &mut |_, kernel| kernel(State::cached(cache, index, steps)))
    })
}

/// The outputs for all of a sequence's tokens, on fresh states of the caller's.
fn from_the_start(tokens: &[u64], by_channel: bool) -> Vec<f32> {
    let shapes = [&[TAPS - 1, ROW][..], &[HEADS, KEY_DIM, VALUE_DIM]];
    let on_zeros = &mut |part: usize, kernel: Kernel<'_>| {
        kernel(ViewMut::new(&mut vec![0.0; shapes[part].iter().product()], shapes[part])?.into())
    };
    (0..LAYERS).fold(embedded(tokens), |x, _| layer(&x, by_channel, on_zeros).unwrap())
}

fn saved(cache: &StateCache, id: StateId) -> Vec<u8> {
    let mut bytes = Vec::new();
    cache.save(id, &mut bytes).unwrap();
    bytes
}

#[derive(Clone)]
struct Model {
    id: StateId,
    tokens: Vec<u64>,
    longest: usize,
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn mixed_histories_have_the_bits_of_a_fresh_run(margin in select(&[0, 1, 4, 20][..]), by_channel: bool, seed: u64) {
        const ROOM: usize = 4;
        let rng = &mut Rng::with_seed(seed);
        let config = if by_channel { shape(margin).decay_by_channel() } else { shape(margin) };
        let mut cache = StateCache::new(config.capacity_bytes(ROOM * StateCache::new(config)?.sequence_bytes()))?;
        let mut live = Vec::<Model>::new();
        for _ in 0..60 {
            rng.shuffle(&mut live);
            match (rng.u8(..12), live.last_mut()) {
                (0, _) | (_, None) => live.push(Model { id: cache.create()?, tokens: Vec::new(), longest: 0 }),
                (1, Some(parent)) => {
                    let (used, child) = (cache.used_bytes(), Model { id: cache.fork(parent.id)?, ..parent.clone() });
                    prop_assert_eq!(cache.used_bytes(), used);
                    live.push(child);
                }
                (2, Some(&mut Model { id, .. })) => {
                    cache.free(id)?;
                    prop_assert_eq!(cache.len(id).unwrap_err().kind(), ErrorKind::StaleHandle);
                    live.pop();
                }
                (3, Some(model)) => {
                    let bytes = saved(&cache, model.id);
                    if let Ok(id) = cache.restore(&bytes[..]) {
                        prop_assert!(saved(&cache, id) == bytes);
                        cache.free(std::mem::replace(&mut model.id, id))?;
                    } else {
                        prop_assert_eq!(cache.free_sequences(), 0);
                    }
                }
                (4..=6, Some(model)) => {
                    let len = model.tokens.len().saturating_sub(rng.usize(..margin + 3));
                    let is_allowed = len == 0 || len + margin >= model.longest;
                    let outcome = cache.truncate(model.id, len).map_err(|error| error.kind());
                    prop_assert_eq!(outcome, if is_allowed { Ok(()) } else { Err(ErrorKind::DroppedKeys) });
                    if is_allowed {
                        model.tokens.truncate(len);
                        model.longest *= usize::from(len > 0);
                    }
                }
                _ => {
                    let count = rng.usize(1..=live.len().min(3));
                    let steps = Vec::from_iter(live[..count].iter().map(|model| (model.id, [0, 1, 1, 3, 7, 45][rng.usize(..6)])));
                    let tokens = Vec::from_iter((0..steps.iter().map(|step| step.1).sum()).map(|_| rng.u64(..)));
                    let used = cache.used_bytes();
                    match step(&mut cache, &steps, &tokens, by_channel) {
                        Err(error) => prop_assert_eq!((error.kind(), cache.used_bytes()), (ErrorKind::CacheFull, used)),
                        Ok(out) => {
                            let (mut tokens, mut out) = (&tokens[..], &out[..]);
                            for (model, &(_, new)) in live.iter_mut().zip(&steps) {
                                let old = model.tokens.len();
                                model.tokens.extend(tokens.split_off(..new).unwrap());
                                model.longest = model.longest.max(old + new);
                                assert_same_bits(out.split_off(..new * ROW).unwrap(), &from_the_start(&model.tokens, by_channel)[old * ROW..]);
                            }
                        }
                    }
                }
            }
            prop_assert!(live.iter().all(|model| cache.len(model.id) == Ok(model.tokens.len())));
        }
        live.iter().try_for_each(|model| cache.free(model.id))?;
        cache.shrink_to_fit();
        prop_assert_eq!([cache.used_bytes(), cache.allocated_bytes(), cache.free_sequences()], [0, 0, ROOM]);
    }
}

/// It was written by the first release with its version, after the tokens 0 to 8 with a margin of 2.
/// It must never be written again.
const SAMPLE: &[u8] = include_bytes!("samples/v1.state");

#[test]
fn the_stored_sample_opens_and_rolls_back() -> Result<()> {
    let mut cache = StateCache::new(shape(2))?;
    let id = cache.restore(SAMPLE)?;
    assert_eq!([cache.len(id)?, cache.least_len(id)?], [9, 7]);
    cache.truncate(id, 8)?;
    let want = from_the_start(&[0, 1, 2, 3, 4, 5, 6, 7, 50], false);
    let want = Vec::from_iter(want[8 * ROW..].iter().copied().map(f64::from));
    assert_close(&step(&mut cache, &[(id, 1)], &[50], false)?, &want, 1e-5);
    Ok(())
}

#[test]
fn damaged_data_and_other_caches_are_refused() -> Result<()> {
    let mut cache = StateCache::new(shape(2))?;
    for at in (0..SAMPLE.len()).step_by(13) {
        let mut damaged = SAMPLE.to_vec();
        damaged[at] ^= 4;
        for bytes in [&damaged[..], &SAMPLE[..at]] {
            assert_eq!(cache.restore(bytes).unwrap_err().kind(), ErrorKind::Format);
        }
    }
    assert_eq!(cache.allocated_bytes(), 0);
    let error = StateCache::new(shape(3))?.restore(SAMPLE).unwrap_err().to_string();
    assert!(
        error.ends_with(
            "of [2, 2, 5, 35, 0, 70, 3, 2], but the cache has [2, 2, 5, 35, 0, 70, 3, 3]"
        ),
        "{error}"
    );
    Ok(())
}

#[test]
fn bad_steps_are_named_and_change_nothing() -> Result<()> {
    let mut cache = StateCache::new(shape(2))?;
    let (id, foreign) = (cache.restore(SAMPLE)?, StateCache::new(shape(2))?.create()?);
    let mut refusal = |steps: &[(StateId, usize)]| {
        step(&mut cache, steps, &[1, 2], false).unwrap_err().to_string()
    };
    assert_eq!(refusal(&[(id, 1), (id, 1)]), "steps names one sequence twice, again at 1");
    assert_eq!(
        refusal(&[(id, 1), (foreign, 1)]),
        "the sequence was freed, or belongs to another cache"
    );
    assert_eq!(refusal(&[(id, 3)]), "the sequences have 3 tokens in all, but the inputs have 2");
    assert_eq!(
        cache.truncate(id, 10).unwrap_err().to_string(),
        "len is 10, but the sequence has 9 tokens"
    );
    assert!(saved(&cache, id) == SAMPLE);

    let error = step(&mut cache, &[(id, 1)], &[1], true).unwrap_err().to_string();
    assert!(error.ends_with("the cache was made without decay_by_channel"), "{error}");
    assert_eq!(
        cache.fork(id).unwrap_err().to_string(),
        "a fork needs equal layers, but they have from 9 to 10 tokens"
    );
    cache.truncate(id, 9)?;
    cache.fork(id)?;
    assert_eq!(
        StateCache::new(StateConfig::new(1, 1 << 30, 1 << 30, 1 << 30)).unwrap_err().kind(),
        ErrorKind::Overflow
    );
    Ok(())
}

#[test]
fn a_sequence_that_a_panic_left_half_written_is_refused() -> Result<()> {
    struct Panicking;
    impl Executor for Panicking {
        fn threads(&self) -> usize {
            2
        }
        fn run(&self, _: usize, run_task: &(dyn Fn(usize) -> bool + Sync)) {
            run_task(0);
            panic!("on purpose");
        }
    }
    let mut cache = StateCache::new(shape(2))?;
    let (id, tokens) = (cache.create()?, Vec::from_iter(0..400));
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        with_executor(&Panicking, || step(&mut cache, &[(id, 400)], &tokens, false))
    }));
    // While other tests hold the shared scratch, the step may run on this thread alone.
    if panicked.is_err() {
        assert!(
            cache
                .fork(id)
                .unwrap_err()
                .to_string()
                .starts_with("a panic left the sequence half written")
        );
    }
    cache.truncate(id, 0)?;
    assert_same_bits(
        &step(&mut cache, &[(id, 3)], &tokens[..3], false)?,
        &from_the_start(&tokens[..3], false),
    );
    Ok(())
}
