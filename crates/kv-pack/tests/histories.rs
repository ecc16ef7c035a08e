//! Random histories of a cache, against plain vectors.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tilewise_kv_pack::{
    CacheConfig, ErrorKind, KvCache, SequenceId, Storage, Team, View, ViewMut, Window, bf16, f16,
    with_executor,
};
use tilewise_testkit::{
    Rng, Tensor, assert_close, assert_successes, config, edge_len, rotate_key, tally, unrotate_key,
    wild_size,
};

const LAYERS: usize = 4;
const HEADS: usize = 2;
const STORAGES: [Storage; 5] =
    [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8, Storage::Int4];

#[derive(Clone, Debug)]
enum Action {
    Create(Option<(usize, usize)>),
    Step(usize),
    StepAll(usize),
    ReserveAll(usize),
    RollBack(usize),
    KeepBranch(usize),
    Fork,
    SaveAndRestore,
    Free,
    Shrink,
}

#[derive(Clone)]
struct Model {
    id: SequenceId,
    live: bool,
    /// The `left` and the margin that hold in each layer.
    windows: [Option<(usize, usize)>; LAYERS],
    /// The longest that the sequence has been since it was last empty.
    peak: usize,
    /// For each token, the keys and values of each layer.
    tokens: Vec<Vec<[Vec<f64>; 2]>>,
}

/// Windows that make one table, two of two layers, or four of one.
fn layer_windows() -> impl Strategy<Value = [Option<(usize, usize)>; LAYERS]> {
    let [near, far] = [Some((10, 0)), Some((70, 5))];
    select(vec![[None; _], [near; _], [near, None, near, None], [far, near, None, far]])
}

fn window((left, margin): (usize, usize)) -> Window {
    Window::new(left).margin(margin)
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        1 => proptest::option::of((0..100_usize, 0..20_usize)).prop_map(Action::Create),
        6 => (0..140_usize).prop_map(Action::Step),
        2 => wild_size().prop_map(Action::ReserveAll),
        3 => edge_len().prop_map(Action::RollBack),
        2 => (0..70_usize).prop_map(Action::StepAll),
        3 => edge_len().prop_map(Action::KeepBranch),
        2 => Just(Action::SaveAndRestore),
        2 => Just(Action::Fork),
        1 => Just(Action::Free),
        1 => Just(Action::Shrink),
    ]
}

/// What a row reads back as. An int8 cache rotates its elements from `first_rotated` on.
fn stored(storage: Storage, half: usize, row: &[f32], first_rotated: usize) -> Vec<f64> {
    let mut row = row.to_vec();
    match storage {
        Storage::F16 => row.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32()),
        Storage::Bf16 => row.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
        Storage::Int8 => {
            rotate_key(&mut row, first_rotated);
            let scale = row.iter().fold(0.0_f32, |max, x| max.max(x.abs())) / 127.0;
            row.iter_mut().for_each(|x| *x = (*x / scale).round_ties_even() * scale);
            unrotate_key(&mut row, first_rotated);
        }
        Storage::Int4 => row = in_four_bits(&row)[half].clone(),
        _ => {}
    }
    row.into_iter().map(f64::from).collect()
}

/// A row as a key and as a value, from a cache that holds nothing else.
fn in_four_bits(row: &[f32]) -> [Vec<f32>; 2] {
    let shape = [1, 1, row.len()];
    let mut cache = KvCache::new(CacheConfig::new(1, 1, row.len()).storage(Storage::Int4)).unwrap();
    let id = cache.create().unwrap();
    let view = View::new(row, &shape).unwrap();
    cache.append(id, 0, view, view).unwrap();
    let mut halves = [row.to_vec(), row.to_vec()];
    let [keys, values] = halves.each_mut().map(|half| ViewMut::new(half, &shape).unwrap());
    cache.export(id, 0, 0, keys, values).unwrap();
    halves
}

/// Appends `count` random tokens to every layer of each model's sequence.
fn step(
    cache: &mut KvCache,
    models: &mut [&mut Model],
    count: usize,
    is_latent: bool,
    rng: &mut Rng,
) -> tilewise_kv_pack::Result<()> {
    let dims = [cache.head_dim(), cache.value_dim()];
    let steps = Vec::from_iter(models.iter().map(|model| (model.id, count)));
    for layer in 0..LAYERS {
        let tensors =
            dims.map(|dim| Tensor::<f32>::random(rng, &[steps.len() * count, HEADS, dim]));
        let keys = tensors[0].view();
        let values = if is_latent { keys.narrowed(2, 0..dims[1])? } else { tensors[1].view() };
        let appended = match steps[..] {
            [(id, _)] => cache.append(id, layer, keys, values),
            _ => cache.append_batch(&steps, layer, keys, values),
        };
        assert!(appended.is_ok() || layer == 0, "only the first layer may fail");
        appended?;
        let rows = tensors.map(|tensor| tensor.to_vec());
        for (index, model) in models.iter_mut().enumerate() {
            if layer == 0 {
                model.tokens.resize(model.tokens.len() + count, Vec::new());
                model.peak = model.peak.max(model.tokens.len());
            }
            let first = model.tokens.len() - count;
            for (i, token) in (index * count..).zip(&mut model.tokens[first..]) {
                token.push([0, 1].map(|half| {
                    let source = if is_latent { 0 } else { half };
                    let heads = rows[source].chunks(dims[source]).skip(i * HEADS).take(HEADS);
                    let first_rotated = if is_latent || half == 1 { dims[1] } else { 0 };
                    heads
                        .map(|row| stored(cache.storage(), half, row, first_rotated))
                        .flat_map(|row| row.into_iter().take(dims[half]))
                        .collect()
                }));
            }
        }
    }
    Ok(())
}

/// Whether every layer still holds what a query at `position` sees.
fn reaches(cache: &KvCache, model: &Model, position: usize) -> bool {
    position == 0
        || model.windows.iter().enumerate().all(|(layer, window)| {
            let [keys, values] = [cache.head_dim(), cache.value_dim()]
                .map(|dim| ViewMut::<f32>::new(&mut [], &[0, HEADS, dim]).unwrap());
            cache
                .export(
                    model.id,
                    layer,
                    window.map_or(0, |(left, _)| position.saturating_sub(left)),
                    keys,
                    values,
                )
                .is_ok()
        })
}

fn check_contents(cache: &KvCache, model: &Model, dims: [usize; 2], rng: &mut Rng) {
    let kept = cache.positions(model.id).unwrap();
    assert_eq!(kept.end, model.tokens.len());
    let promised = model
        .windows
        .map(|w| w.map_or(0, |(left, margin)| model.peak.saturating_sub(left + margin)));
    assert!(promised.iter().any(|&first| kept.start <= first), "{kept:?} lacks {promised:?}");
    for layer in 0..LAYERS {
        let held = cache.layer_positions(model.id, layer).unwrap();
        assert!(held.start <= promised[layer].min(kept.start) && held.end == kept.end);
        let kept = promised[layer].min(kept.start)..kept.end;
        let [mut keys, mut values] =
            dims.map(|dim| Tensor::<f32>::poisoned(rng, &[kept.len(), HEADS, dim]));
        cache.export(model.id, layer, kept.start, keys.view_mut(), values.view_mut()).unwrap();
        for (half, got) in [keys, values].iter().enumerate() {
            let want: Vec<f64> = model.tokens[kept.clone()]
                .iter()
                .flat_map(|token| token[layer][half].clone())
                .collect();
            assert_close(&got.to_vec(), &want, 0.0);
        }
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn a_cache_follows_its_model(
        actions in vec((action(), 0..100_usize), 1..30), storage in 0..5_usize, pages in 3..20_usize, own_windows in layer_windows(),
        dims in prop_oneof![Just([5, 3]), Just([16, 20]), Just([66, 1]), Just([2, 70]), Just([330, 100])], is_latent: bool, seed: u64,
    ) {
        let storage = STORAGES[storage];
        let rng = &mut Rng::with_seed(seed);
        let is_latent = is_latent && dims[1] <= dims[0] && storage != Storage::Int4;
        let shape = CacheConfig::new(LAYERS, HEADS, dims[0]).storage(storage);
        let shape = if is_latent { shape.latent(dims[1]) } else { shape.value_dim(dims[1]) };
        let capacity = pages * KvCache::new(shape)?.page_bytes();
        let mut cache = KvCache::with_layer_windows(shape.capacity_bytes(capacity), &own_windows.map(|own| own.map(window)))?;
        let fresh = |id, common: Option<(usize, usize)>| {
            let windows = own_windows.map(|own| own.into_iter().chain(common).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))));
            Model { id, live: true, windows, peak: 0, tokens: Vec::new() }
        };
        let mut models = vec![fresh(cache.create()?, None), fresh(cache.create_windowed(Window::new(30).margin(3))?, Some((30, 3)))];

        for (action, pick) in actions {
            let before = cache.used_bytes();
            let free = cache.free_pages();
            prop_assert_eq!(free * cache.page_bytes(), capacity - before);
            let index = pick % models.len();
            let everyone: Vec<_> = models.iter().filter(|model| model.live).map(|model| model.id).collect();
            let model = &mut models[index];
            let id = model.id;
            let live = model.live;
            let len = model.tokens.len();
            let outcome = match action {
                Action::Create(window) => {
                    let id = match window {
                        Some((left, margin)) => cache.create_windowed(Window::new(left).margin(margin))?,
                        None => cache.create()?,
                    };
                    models.push(fresh(id, window));
                    Ok(())
                }
                Action::Step(count) => step(&mut cache, &mut [model], count, is_latent, rng),
                Action::StepAll(count) => step(&mut cache, &mut Vec::from_iter(models.iter_mut().filter(|model| model.live)), count, is_latent, rng),
                Action::ReserveAll(count) => {
                    let steps = Vec::from_iter(everyone.iter().map(|&id| (id, count)));
                    let needed = cache.pages_needed(&steps)?;
                    let outcome = cache.reserve(&steps);
                    prop_assert_eq!(outcome.is_ok(), needed <= free);
                    prop_assert!(outcome.is_err() || free.saturating_sub(cache.free_pages()) == needed);
                    outcome
                }
                Action::RollBack(count) => {
                    let target = len.saturating_sub(count);
                    let reachable = reaches(&cache, model, target);
                    let outcome = cache.truncate(id, target).map(|()| model.tokens.truncate(target));
                    prop_assert_eq!(outcome.is_ok(), live && reachable);
                    model.peak = if model.tokens.is_empty() { 0 } else { model.peak };
                    outcome
                }
                Action::KeepBranch(nodes) => {
                    let start = len.saturating_sub(nodes);
                    let kept = Vec::from_iter((0..len - start).filter(|_| rng.bool()));
                    let must_work = live && start > 0 && reaches(&cache, model, start) && free >= 6 * LAYERS;
                    let outcome = cache.keep_branch(id, start, &kept).map(|()| {
                        let nodes = model.tokens.split_off(start);
                        model.tokens.extend(kept.iter().map(|&node| nodes[node].clone()));
                    });
                    prop_assert!(outcome.is_ok() || !must_work);
                    model.peak = if model.tokens.is_empty() { 0 } else { model.peak };
                    outcome
                }
                Action::SaveAndRestore => {
                    let mut bytes = Vec::new();
                    cache.save(id, &mut bytes).and_then(|()| cache.restore(&bytes[..])).map(|restored| {
                        assert_eq!(cache.positions(restored), cache.positions(id));
                        assert_eq!(cache.pages_freed(restored), Ok(free - cache.free_pages()));
                        models.push(Model { id: u64::from(restored).into(), ..models[index].clone() });
                    })
                }
                Action::Fork => cache.fork(id).map(|id| {
                    assert_eq!(cache.used_bytes(), before);
                    models.push(Model { id, ..models[index].clone() });
                }),
                Action::Free => {
                    let promised = cache.pages_freed(id);
                    let outcome = cache.free(id).map(|()| model.live = false);
                    prop_assert_eq!(promised, outcome.clone().map(|()| cache.free_pages() - free));
                    outcome
                }
                Action::Shrink => {
                    cache.shrink_to_fit();
                    prop_assert_eq!(cache.allocated_bytes(), before);
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                prop_assert_eq!(cache.used_bytes(), before, "{}", error);
                prop_assert!(!live || error.kind() != ErrorKind::StaleHandle);
            }
            prop_assert!(cache.allocated_bytes() <= capacity);
            prop_assert_eq!(cache.positions(id).is_ok(), models[index].live);
        }
        for model in models.iter().filter(|model| model.live) {
            check_contents(&cache, model, dims, rng);
            let expected = cache.free_pages() + cache.pages_freed(model.id)?;
            cache.free(model.id)?;
            prop_assert_eq!(cache.free_pages(), expected);
        }
        prop_assert_eq!(cache.used_bytes(), 0);
    }
}

proptest! {
    #![proptest_config(config(500))]

    fn wild_case(sizes in [wild_size(), wild_size(), wild_size(), wild_size(), wild_size(), wild_size()], storage in 0..5_usize) {
        let [layers, heads, dim, tokens, layer, start] = sizes;
        let Ok(mut cache) = KvCache::new(CacheConfig::new(layers, heads, dim).storage(STORAGES[storage]).capacity_bytes(1 << 22)) else { return Ok(()) };
        let (Ok(id), Ok(ones)) = (cache.create(), View::strided(&[1.0_f32], &[tokens, heads, dim], &[0; 3])) else { return Ok(()) };
        let appended = tally(cache.append(id, layer, ones, ones).is_ok());
        prop_assert!(!appended || layer < layers);
        let mut out = [vec![0.0_f32; 400], vec![0.0; 400]];
        if let [Ok(keys), Ok(values)] = out.each_mut().map(|out| ViewMut::strided(out, &[1, heads, dim], &[0, dim, 1])) {
            prop_assert_eq!(tally(cache.export(id, layer, start, keys, values).is_ok()), appended && start < tokens);
        }
    }
}

#[test]
fn a_full_cache_of_forks_takes_exactly_the_copies_that_it_needs() {
    let shape = CacheConfig::new(1, 1, 16);
    let mut cache =
        KvCache::new(shape.capacity_bytes(2 * KvCache::new(shape).unwrap().page_bytes())).unwrap();
    let first = cache.create().unwrap();
    let token = View::new(&[1.0_f32; 16], &[1, 1, 16]).unwrap();
    cache.append(first, 0, token, token).unwrap();
    let second = cache.fork(first).unwrap();
    cache.reserve(&[(first, 1), (second, 1)]).unwrap();
    assert_eq!(cache.used_bytes(), 2 * cache.page_bytes());
}

#[test]
fn a_local_layer_holds_only_its_window() -> tilewise_kv_pack::Result<()> {
    let local = Some(Window::new(63));
    let config = CacheConfig::new(6, 1, 16);
    let mut cache = KvCache::with_layer_windows(config, &[local, local, None, local, local, None])?;
    assert_eq!(3 * cache.page_bytes(), KvCache::new(config)?.page_bytes());
    let id = cache.create()?;
    let tokens = View::new(&[1.0_f32], &[])?.broadcast(&[64, 1, 16])?;
    for _ in 0..100 {
        (0..6).try_for_each(|layer| cache.append(id, layer, tokens, tokens))?;
    }
    // The global table has every page, and the two local ones have the last step's and one more.
    assert_eq!(cache.allocated_bytes(), (100 + 2 * 2) * cache.page_bytes());
    assert_eq!(cache.positions(id)?, 98 * 64..100 * 64);
    assert_eq!(KvCache::with_layer_windows(config, &[local]).unwrap_err().kind(), ErrorKind::Shape);
    Ok(())
}

#[test]
fn errors_name_their_cause() {
    let shape = CacheConfig::new(2, 1, 16);
    let mut cache = KvCache::new(shape.capacity_bytes(40_000)).unwrap();
    let id = cache.create_windowed(Window::new(9)).unwrap();
    let foreign = KvCache::new(shape).unwrap().create().unwrap();
    let tokens = |count| View::new(&[1.0_f32], &[]).unwrap().broadcast(&[count, 1, 16]).unwrap();
    for (layer, count) in [(0, 200), (1, 200), (0, 1)] {
        cache.append(id, layer, tokens(count), tokens(count)).unwrap();
    }
    let errors = [
        cache.append(id, 0, tokens(500), tokens(500)),
        cache.append(id, 2, tokens(1), tokens(1)),
        cache.append(id, 0, tokens(1), tokens(2)),
        cache.append(foreign, 0, tokens(1), tokens(1)),
        cache.fork(id).map(drop),
        cache.truncate(id, 130),
        cache.reserve(&[(id, 1), (id, 1)]),
        cache.append_batch(&[(id, 2)], 1, tokens(1), tokens(1)),
        cache.keep_branch(id, 199, &[0]),
        cache.append(id, 1, tokens(1), tokens(1)),
        cache.keep_branch(id, 202, &[]),
        cache.keep_branch(id, 198, &[1, 1]),
        cache.keep_branch(id, 198, &[3]),
        cache.keep_branch(id, 100, &[99]),
        cache.keep_branch(id, 127, &Vec::from_iter(1..74)),
        cache.free(0.into()),
        KvCache::new(shape.latent(17)).map(drop),
        KvCache::new(shape.latent(8).storage(Storage::Int4)).map(drop),
        KvCache::new(shape.value_dim(1025).storage(Storage::Int4)).map(drop),
        KvCache::new(shape.latent(16)).and_then(|mut cache| {
            let id = cache.create()?;
            cache.append(id, 0, tokens(1), View::new(&[2.0_f32; 16], &[1, 1, 16])?)
        }),
    ];
    insta::assert_snapshot!(
        errors
            .map(|result| result.map_or_else(
                |error| format!("{:?}: {error}", error.kind()),
                |()| "accepted".into()
            ))
            .join("\n")
    );
}

#[test]
fn wild_sizes_give_errors() {
    assert_successes(2, wild_case);
}

#[test]
fn an_empty_step_leaves_the_last_one_to_be_rolled_back() -> tilewise_kv_pack::Result<()> {
    let tokens = |count| View::new(&[1.0_f32], &[]).unwrap().broadcast(&[count, 1, 4]).unwrap();
    let mut cache = KvCache::new(CacheConfig::new(1, 1, 4))?;
    let id = cache.create_windowed(Window::new(3))?;
    for count in [63, 4, 0] {
        cache.append(id, 0, tokens(count), tokens(count))?;
    }
    cache.reserve(&[(id, 0)])?;
    cache.truncate(id, 63)?;
    assert_eq!(cache.positions(id)?, 0..63);
    Ok(())
}

/// At a cost that grew with their square, this would take most of an hour.
#[test]
fn half_a_million_sequences_are_made_forked_and_grown() -> tilewise_kv_pack::Result<()> {
    let mut cache = KvCache::new(CacheConfig::new(1, 1, 1).value_dim(0))?;
    let first = cache.create()?;
    let [key, value] = [1, 0].map(|dim| View::new(&[1.0_f32][..dim], &[1, 1, dim]).unwrap());
    cache.append(first, 0, key, value)?;
    let mut steps = vec![(first, 1)];
    for _ in 0..250_000 {
        steps.extend([(cache.fork(first)?, 1), (cache.create()?, 1)]);
    }
    cache.reserve(&steps)?;
    assert_eq!(cache.used_bytes(), steps.len() * cache.page_bytes());
    Ok(())
}

#[test]
fn four_bits_lose_a_tenth_of_a_row_even_with_outliers() {
    let rng = &mut Rng::with_seed(1);
    for dim in [64, 80, 128, 576] {
        let mut energies = [0.0; 3];
        for _ in 0..50 {
            let row = Vec::from_iter(
                (0..dim).map(|i| (rng.f32() - 0.5) * if i % 29 == 3 { 20.0 } else { 1.0 }),
            );
            let [key, value] = in_four_bits(&row);
            for (energy, other) in energies.iter_mut().zip([vec![0.0; dim], key, value]) {
                *energy += row.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
            }
        }
        let losses = [1, 2].map(|half| (energies[half] / energies[0]).sqrt());
        assert!(losses[0] < 0.09 && losses[1] < 0.12, "{dim}: {losses:?}");
    }
    assert_eq!(in_four_bits(&[0.0; 40]), [[0.0; 40]; 2]);
    for bad in [f32::NAN, f32::INFINITY] {
        let row = Vec::from_iter((0..40).map(|i| if i == 39 { bad } else { 1.0 }));
        assert!(in_four_bits(&row).concat().iter().all(|x| x.is_nan()), "{bad}");
    }
}

#[test]
fn a_large_batch_is_the_same_on_any_threads() {
    let rows = tilewise_testkit::random::<f32>(1, 70 * 100 * 3 * 16);
    let rows = View::new(&rows, &[70 * 100, 3, 16]).unwrap();
    let saved = |threads, at_once: usize| {
        let mut cache = KvCache::new(CacheConfig::new(1, 3, 16).storage(Storage::Int8)).unwrap();
        let steps = Vec::from_iter((0..100).map(|_| (cache.create().unwrap(), 70)));
        with_executor(&Team::new(threads).unwrap(), || {
            for (index, steps) in steps.chunks(at_once).enumerate() {
                let rows =
                    rows.narrowed(0, index * at_once * 70..(index + 1) * at_once * 70).unwrap();
                cache.append_batch(steps, 0, rows, rows).unwrap();
            }
        });
        let mut bytes = Vec::new();
        steps.iter().for_each(|step| cache.save(step.0, &mut bytes).unwrap());
        bytes
    };
    assert!(saved(5, 100) == saved(1, 1));
}
