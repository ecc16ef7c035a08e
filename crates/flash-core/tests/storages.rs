//! The caller's own pages, and latent values, give the bits of a plain cache.

mod common;

use common::OwnPages;
use tilewise_flash_core::*;
use tilewise_testkit::{Number, Rng, Tensor, assert_close, assert_same_bits};

const HEADS: usize = 8;

fn attend(
    q: &Tensor<f32>,
    context: Context<'_>,
    value_dim: usize,
    scoring: &Scoring<'_>,
) -> Vec<f32> {
    let shape = [q.view().shape()[0], HEADS, value_dim];
    let mut out = vec![f32::NAN; shape.iter().product()];
    let view = ViewMut::new(&mut out, &shape).unwrap();
    attention(q.view(), context, view, Visibility::causal(), scoring).unwrap();
    out
}

fn own_pages_match<T: Float + Number>(storage: Storage) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    for (queries, keys, dim) in [(1, 700, 128), (1, 65, 80), (40, 300, 64), (3, 3, 7)] {
        let [k, v] = [(); 2].map(|()| Tensor::<T>::random(rng, &[1, keys, 2, dim]));
        let q = Tensor::random(rng, &[queries, HEADS, dim]);
        let mut cache = KvCache::new(CacheConfig::new(1, 2, dim).storage(storage))?;
        let id = [cache.create()?];
        cache.append(id[0], 0, k.view().selected(0, 0)?, v.view().selected(0, 0)?)?;
        for scoring in [Scoring::new(), Scoring::new().round_to_bf16()] {
            let pages = OwnPages::new(rng, [&k, &v], vec![keys]);
            let want = attend(&q, Context::cached(&cache, 0, &id), dim, &scoring);
            assert_same_bits(&attend(&q, pages.context(), dim, &scoring), &want);
        }
    }
    Ok(())
}

#[test]
fn own_pages_give_the_bits_of_the_cache() -> Result<()> {
    own_pages_match::<f32>(Storage::F32)?;
    own_pages_match::<f16>(Storage::F16)?;
    own_pages_match::<bf16>(Storage::Bf16)
}

#[test]
fn a_block_table_is_checked_only_where_it_is_seen() -> Result<()> {
    let ones = |shape: &[usize]| View::new(&[1.0_f32], &[])?.broadcast(shape);
    let run = |pages: &[usize], table: &[i32], len: usize| {
        let mut out = [0.0_f32; 4];
        let table = View::new(table, &[1, table.len()])?;
        let lens = [len];
        let context = Context::paged(ones(pages)?, ones(pages)?, table, &lens);
        let view = ViewMut::new(&mut out, &[1, 1, 4])?;
        let visibility = Visibility::window(Some(19), Some(0));
        attention(ones(&[1, 1, 4])?, context, view, visibility, &Scoring::new()).map(|()| out)
    };
    let pages = &[3, 16, 1, 4];
    assert_close(&run(pages, &[-1, 2, 0, 99], 36)?, &[1.0; 4], 1e-6);
    let errors = [
        run(pages, &[-1, 2, 0], 35),
        run(pages, &[0, 1, 3], 35),
        run(pages, &[0, 1], 35),
        run(&[3, 0, 1, 4], &[0], 1),
        run(&[48, 1, 4], &[0], 1),
        run(&[3, 16, 1, 5], &[0], 1),
    ];
    let errors = errors.map(Result::unwrap_err).map(|error| format!("{:?}: {error}", error.kind()));
    insta::assert_snapshot!(errors.join("\n"));
    Ok(())
}

#[test]
fn latent_values_give_the_bits_of_stored_ones() -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    for storage in [Storage::F32, Storage::F16, Storage::Bf16] {
        for (queries, dim, value_dim) in [(1, 576, 512), (9, 90, 70), (2, 16, 16)] {
            let k = Tensor::<f32>::random(rng, &[300, 1, dim]);
            let q = Tensor::random(rng, &[queries, HEADS, dim]);
            let config = CacheConfig::new(1, 1, dim).storage(storage);
            let [once, twice] =
                [config.latent(value_dim), config.value_dim(value_dim)].map(|config| {
                    let mut cache = KvCache::new(config).unwrap();
                    let id = [cache.create().unwrap()];
                    cache
                        .append(id[0], 0, k.view(), k.view().narrowed(2, 0..value_dim).unwrap())
                        .unwrap();
                    let scorings = [Scoring::new(), Scoring::new().round_to_bf16()];
                    scorings
                        .map(|s| attend(&q, Context::cached(&cache, 0, &id), value_dim, &s))
                        .concat()
                });
            assert_same_bits(&once, &twice);
        }
    }
    let deepseek = KvCache::new(CacheConfig::new(1, 1, 576).latent(512))?;
    assert_eq!(deepseek.page_bytes() / deepseek.page_tokens(), 1152);
    Ok(())
}

/// An oracle cannot round queries as the kernel does, which rotates them first.
#[test]
fn four_bits_rounded_to_bf16_stay_near_the_exact_result() -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let [k, v] = [(); 2].map(|()| Tensor::<f32>::random(rng, &[300, 2, 75]));
    let q = Tensor::random(rng, &[5, HEADS, 75]);
    let mut cache = KvCache::new(CacheConfig::new(1, 2, 75).storage(Storage::Int4))?;
    let id = [cache.create()?];
    cache.append(id[0], 0, k.view(), v.view())?;
    let [exact, rounded] = [Scoring::new(), Scoring::new().round_to_bf16()]
        .map(|scoring| attend(&q, Context::cached(&cache, 0, &id), 75, &scoring));
    assert_ne!(exact, rounded);
    assert_close(&rounded, &Vec::from_iter(exact.into_iter().map(f64::from)), 1e-3);
    Ok(())
}

/// Its keys are not rotated, and it may share a batch with a sequence whose keys are.
#[test]
fn an_int8_sequence_of_version_1_goes_on() -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let config = CacheConfig::new(2, 2, 35).value_dim(9).storage(Storage::Int8);
    let mut cache = KvCache::with_layer_windows(config, &[Some(Window::new(0).margin(2)), None])?;
    let restored = cache.restore(&include_bytes!("v1-int8.kv")[..])?;
    let ids = [cache.fork(restored)?, cache.create()?];
    let [k, v] = [35, 9].map(|dim| Tensor::<f32>::random(rng, &[2 * 41, 2, dim]));
    cache.append_batch(&ids.map(|id| (id, 41)), 0, k.view(), v.view())?;
    cache.append_batch(&ids.map(|id| (id, 41)), 1, k.view(), v.view())?;

    let q = Tensor::<f32>::random(rng, &[2, 11, HEADS, 35]);
    let window = Visibility::window(Some(40), Some(0));
    let mut got = vec![f32::NAN; 2 * 11 * HEADS * 9];
    let out = ViewMut::new(&mut got, &[2, 11, HEADS, 9])?;
    attention(q.view(), Context::cached(&cache, 1, &ids), out, window, &Scoring::new())?;
    for (index, got) in got.chunks(11 * HEADS * 9).enumerate() {
        let held = cache.layer_positions(ids[index], 1)?;
        let [mut k, mut v] = [35, 9].map(|dim| Tensor::<f32>::poisoned(rng, &[held.len(), 2, dim]));
        cache.export(ids[index], 1, held.start, k.view_mut(), v.view_mut())?;
        let mut want = vec![f32::NAN; got.len()];
        let out = ViewMut::new(&mut want, &[11, HEADS, 9])?;
        let context = Context::tensors(k.view(), v.view());
        attention(q.view().selected(0, index)?, context, out, window, &Scoring::new())?;
        assert_close(got, &Vec::from_iter(want.into_iter().map(f64::from)), 1e-5);
    }
    Ok(())
}
