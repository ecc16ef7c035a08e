//! Decoding from tensors and pages has kernels of its own, whose results must be those of our cache.

mod common;

use common::OwnPages;
use proptest::prelude::*;
use proptest::sample::select;
use tilewise_flash_core::*;
use tilewise_testkit::{Number, Rng, Tensor, assert_same_bits, config, on_threads};

#[derive(Debug)]
struct Case {
    kv_heads: usize,
    group: usize,
    dims: [usize; 2],
    lens: Vec<usize>,
    left: Option<usize>,
    /// The mask hides each run of this many keys with a probability of a third. 0 is no mask.
    hidden_run: usize,
    threads: usize,
    seed: u64,
}

fn check<T: Float + Number>(case: &Case, storage: Storage) -> Result<()> {
    let Case { kv_heads, group, dims, ref lens, left, hidden_run, threads, seed } = *case;
    let (rng, sequences, heads) = (&mut Rng::with_seed(seed), lens.len(), kv_heads * group);
    let longest = lens.iter().copied().max().unwrap();
    let runs = Vec::from_iter((0..longest).map(|_| rng.usize(..3) > 0));
    let keep = Vec::from_iter((0..longest).map(|key| hidden_run == 0 || runs[key / hidden_run]));
    let queries = Tensor::<f32>::random(rng, &[sequences, 1, heads, dims[0]]);
    let [keys, values] = dims.map(|dim| {
        let shape = [sequences, longest, kv_heads, dim];
        let finite = Tensor::<T>::random(rng, &shape);
        let element =
            |at: &[usize]| T::from_f64(if keep[at[1]] { finite.at(at) } else { f64::NAN });
        Tensor::<T>::poisoned(rng, &shape).filled(element)
    });

    let mut cache =
        KvCache::new(CacheConfig::new(1, kv_heads, dims[0]).value_dim(dims[1]).storage(storage))?;
    let mut handles = Vec::new();
    for (sequence, &len) in lens.iter().enumerate() {
        let [k, v] =
            [&keys, &values].map(|it| it.view().selected(0, sequence)?.narrowed(0, 0..len));
        handles.push(cache.create()?);
        cache.append(handles[sequence], 0, k?, v?)?;
    }
    let pages = OwnPages::new(rng, [&keys, &values], lens.clone());
    // `Tensor` picks its strides at random, and these two are the usual ones.
    let contiguous = |order: [usize; 4]| {
        [&keys, &values].map(|tensor| {
            let shape = order.map(|axis| tensor.view().shape()[axis]);
            let at = |index: usize| {
                let place = [3, 2, 1, 0]
                    .map(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
                T::from_f64(tensor.at(&order.map(|axis| place[3 - axis])))
            };
            (Vec::from_iter((0..shape.iter().product()).map(at)), shape, order)
        })
    };
    let [token_major, head_major] = [[0, 1, 2, 3], [0, 2, 1, 3]].map(contiguous);
    let plain = [&token_major, &head_major].map(|both| {
        let [k, v] =
            both.each_ref().map(|(data, shape, order)| View::new(data, shape)?.permuted(order));
        Context::tensors(k.unwrap(), v.unwrap())
    });

    let slopes = Vec::from_iter((0..heads).map(|head| 0.01 * head as f32));
    let scoring =
        Scoring::new().scale(0.5).alibi(&slopes).sinks(&slopes).mask(View::new(&keep, &[longest])?);
    let segments = Vec::from_iter(
        lens.iter().map(|&len| Segment::new(1, len, Visibility::window(left, Some(0)))),
    );
    let attend = |context| {
        let mut out = vec![f32::NAN; sequences * heads * dims[1]];
        on_threads(threads, || {
            let mut plan =
                Plan::new(Heads::new(heads, kv_heads, dims[0]).value_dim(dims[1]), &segments)?;
            plan.run(
                queries.view(),
                context,
                ViewMut::new(&mut out, &[sequences, 1, heads, dims[1]])?,
                &scoring,
            )
        })
        .map(|()| out)
    };
    let want = attend(Context::cached(&cache, 0, &handles))?;
    assert!(want.iter().all(|x| x.is_finite()));
    for context in [plain[0], plain[1], pages.context()] {
        assert_same_bits(&attend(context)?, &want);
    }
    Ok(())
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn one_query_gets_the_bits_of_our_cache(
        kv_heads in 1..8_usize, group in 1..10_usize, dims in [select(&[16_usize, 64, 80, 144]), select(&[16_usize, 48, 128, 272])],
        lens in prop::collection::vec(prop_oneof![1..70_usize, 200..700_usize], 1..3), left in prop::option::of(0..400_usize),
        hidden_run in select(&[0_usize, 0, 1, 20, 100]), threads in 1..5_usize, seed: u64,
    ) {
        let case = &Case { kv_heads, group, dims, lens, left, hidden_run, threads, seed };
        match seed % 3 {
            0 => check::<f16>(case, Storage::F16)?,
            1 => check::<bf16>(case, Storage::Bf16)?,
            _ => check::<f32>(case, Storage::F32)?,
        }
    }
}
