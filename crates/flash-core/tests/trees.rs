//! Each node of a tree gets the bits of its branch alone.

mod common;

use common::OwnPages;
use proptest::prelude::*;
use proptest::sample::select;
use tilewise_flash_core::*;
use tilewise_testkit::{Rng, Tensor, assert_same_bits, config, on_threads};

const STORAGES: [Storage; 5] =
    [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8, Storage::Int4];

/// The keys from the first to `key`, on its branch.
fn branch_of(key: usize, prefix: usize, parents: &[Option<usize>]) -> Vec<usize> {
    let nodes = std::iter::successors(key.checked_sub(prefix), |&node| parents[node]);
    let mut keys = Vec::from_iter((0..prefix.min(key + 1)).chain(nodes.map(|node| prefix + node)));
    keys.sort_unstable();
    keys
}

fn cache_of(
    storage: Storage,
    [keys, values]: &[Tensor<f32>; 2],
) -> Result<(KvCache, [SequenceId; 1])> {
    let [keys, values] = [keys.view().selected(0, 0)?, values.view().selected(0, 0)?];
    let config = CacheConfig::new(1, keys.shape()[1], keys.shape()[2]).value_dim(values.shape()[2]);
    let mut cache = KvCache::new(config.storage(storage))?;
    let id = cache.create()?;
    cache.append(id, 0, keys, values)?;
    Ok((cache, [id]))
}

proptest! {
    #![proptest_config(config(70))]

    #[test]
    fn a_node_is_as_its_branch_alone(
        prefix in select(vec![0, 3, 60, 250, 256, 505, 700]), nodes in prop_oneof![6 => 1..14_usize, 1 => 90..110_usize],
        dims in select(vec![[8, 8], [20, 70], [72, 3]]), group in 1..6_usize, origin in 0..7_usize,
        left in proptest::option::of(select(vec![0, 2, 70, 300])), seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let reach = if nodes > 20 { 2 } else { nodes };
        let parents = Vec::from_iter((0..nodes).map(|node| node.checked_sub(rng.usize(1..=reach))));
        let keys = prefix + nodes;
        let queries = rng.usize(1..=keys.min(nodes + 3));
        let heads = 2 * group;
        let q = Tensor::<f32>::random(rng, &[queries, heads, dims[0]]);
        // One node is NaN, and must reach only its descendants.
        let spoiled = prefix + rng.usize(..3 * nodes);
        let halves = dims.map(|dim| {
            Tensor::<f32>::poisoned(rng, &[1, keys, 2, dim]).filled(|i| if i[1] == spoiled { f32::NAN } else { rng.f32() - 0.5 })
        });
        let slopes = vec![0.1; heads];
        let keep = Vec::from_iter((0..keys).map(|_| rng.usize(..9) > 0));
        let scoring = [Scoring::new(), Scoring::new().alibi(&slopes).mask(keep[..].into()), Scoring::new().round_to_bf16()][rng.usize(..3)];
        let visibility = Visibility::window(left, Some(0));

        let storage = STORAGES.get(origin).copied().unwrap_or(Storage::F32);
        let (cache, id) = cache_of(storage, &halves)?;
        let pages = OwnPages::new(rng, halves.each_ref(), vec![keys]);
        let context = match origin {
            5 => Context::tensors(halves[0].view(), halves[1].view()),
            6 => pages.context(),
            _ => Context::cached(&cache, 0, &id),
        };
        let mut got = vec![0.0_f32; queries * heads * dims[1]];
        let out = ViewMut::new(&mut got, &[queries, heads, dims[1]])?;
        on_threads(rng.usize(1..8), || attention(q.view(), context, out, visibility.tree(&parents), &scoring))?;

        for query in (0..queries).rev().step_by(queries.div_ceil(6)) {
            let branch = branch_of(keys - queries + query, prefix, &parents);
            let alone = [0, 1].map(|half| {
                let shape = [1, branch.len(), 2, dims[half]];
                Tensor::<f32>::poisoned(rng, &shape).filled(|i| halves[half].at(&[0, branch[i[1]], i[2], i[3]]) as f32)
            });
            let (cache, id) = cache_of(storage, &alone)?;
            let mut want = vec![0.0_f32; heads * dims[1]];
            let out = ViewMut::new(&mut want, &[1, heads, dims[1]])?;
            attention(q.view().narrowed(0, query..query + 1)?, Context::cached(&cache, 0, &id), out, visibility, &scoring)?;
            let plain = |row: &[f32]| Vec::from_iter(row.iter().map(|&x| if x.is_nan() { f32::NAN } else { x }));
            assert_same_bits(&plain(&got[query * want.len()..][..want.len()]), &plain(&want));
        }
    }
}

#[test]
fn a_bad_tree_is_refused() {
    let plan = |visibility| {
        let error = Plan::new(Heads::new(1, 1, 8), &[Segment::new(2, 2, visibility)]).unwrap_err();
        format!("{:?}: {error}", error.kind())
    };
    let errors = [
        plan(Visibility::all().tree(&[None, None])),
        plan(Visibility::causal().query_start(0).tree(&[None, None])),
        plan(Visibility::causal().tree(&[None; 3])),
        plan(Visibility::causal().tree(&[None, Some(1)])),
    ];
    insta::assert_snapshot!(errors.join("\n"));
}
