//! A cache whose layers differ in shape, or hold nothing.

use std::ops::Range;

use tilewise_kv_pack::*;

const SHAPES: [Option<[usize; 3]>; 5] =
    [None, Some([2, 8, 8]), Some([1, 20, 6]), None, Some([2, 8, 8])];
const LEN: usize = 70;

fn empty() -> KvCache {
    let (none, wide) = (LayerConfig::empty(), LayerConfig::new().heads(1, 20).value_dim(6));
    let layers = [none, LayerConfig::new(), wide, none, LayerConfig::new().window(Window::new(3))];
    KvCache::with_layers(CacheConfig::new(5, 2, 8), &layers).unwrap()
}

/// Some tokens' keys or values, which f16 holds exactly.
fn rows(layer: usize, tokens: Range<usize>, len: usize) -> Vec<f32> {
    Vec::from_iter(
        tokens.flat_map(|token| (0..len).map(move |i| ((token * 7 + i * 3 + layer) % 64) as f32)),
    )
}

fn held() -> impl Iterator<Item = (usize, [usize; 3])> {
    SHAPES.into_iter().enumerate().filter_map(|(layer, shape)| Some((layer, shape?)))
}

fn append(cache: &mut KvCache, id: SequenceId, tokens: Range<usize>) -> Result<()> {
    held().try_for_each(|(layer, [heads, key_dim, value_dim])| {
        let [keys, values] =
            [key_dim, value_dim].map(|dim| rows(layer, tokens.clone(), heads * dim));
        cache.append(
            id,
            layer,
            View::new(&keys, &[tokens.len(), heads, key_dim])?,
            View::new(&values, &[tokens.len(), heads, value_dim])?,
        )
    })
}

/// Checks that every layer holds `expected` from `start` on.
fn check(cache: &KvCache, id: SequenceId, start: usize, expected: Range<usize>) -> Result<()> {
    held().try_for_each(|(layer, [heads, key_dim, value_dim])| {
        let want = [key_dim, value_dim].map(|dim| rows(layer, expected.clone(), heads * dim));
        let [mut keys, mut values] = want.each_ref().map(|rows| vec![f32::NAN; rows.len()]);
        let shape = |dim| [expected.len(), heads, dim];
        cache.export(
            id,
            layer,
            start,
            ViewMut::new(&mut keys, &shape(key_dim))?,
            ViewMut::new(&mut values, &shape(value_dim))?,
        )?;
        assert_eq!([keys, values], want, "layer {layer}");
        Ok(())
    })
}

#[test]
fn every_verb_leaves_out_the_empty_layers() -> Result<()> {
    let mut cache = empty();
    assert_eq!(std::array::from_fn(|layer| cache.layer_shape(layer).ok()), SHAPES);
    let parent = cache.create()?;
    append(&mut cache, parent, 0..LEN)?;
    let child = cache.fork(parent)?;
    cache.keep_branch(child, 65, &[2, 3])?;
    check(&cache, child, 65, 67..69)?;
    check(&cache, parent, 0, 0..LEN)?;
    cache.truncate(parent, 60)?;
    assert_eq!(cache.positions(parent)?, 0..60);
    assert_eq!(
        cache.layer_positions(parent, 3).unwrap_err().to_string(),
        "layer is 3, which holds no keys in this cache"
    );
    let nothing = KvCache::with_layers(CacheConfig::new(1, 2, 8), &[LayerConfig::empty()]);
    assert_eq!(nothing.unwrap_err().kind(), ErrorKind::Parameter);
    Ok(())
}

#[test]
fn pages_waste_nothing_if_the_layers_sizes_divide_each_other() -> Result<()> {
    let (local, global) =
        (LayerConfig::new().window(Window::new(1023)), LayerConfig::new().heads(4, 512));
    let layers = [local, local, local, local, local, global].repeat(10);
    let mut cache = KvCache::with_layers(CacheConfig::new(60, 16, 256), &layers)?;
    let id = cache.create()?;
    assert_eq!(
        cache.pages_needed(&[(id, 64)])? * cache.page_bytes(),
        64 * 2 * 2 * (50 * 16 * 256 + 10 * 4 * 512)
    );
    Ok(())
}

/// It was written by the first release with its version. It must never be written again.
#[test]
fn the_stored_sample_opens_whole_and_only_in_its_own_kind_of_cache() -> Result<()> {
    let sample = &include_bytes!("samples/v3-layers.kv")[..];
    let mut cache = empty();
    let id = cache.restore(sample)?;
    check(&cache, id, 0, 0..LEN)?;
    let mut again = Vec::new();
    cache.save(id, &mut again)?;
    assert!(again == sample);

    let config = CacheConfig::new(5, 2, 8);
    let other = [
        LayerConfig::empty(),
        LayerConfig::new(),
        LayerConfig::new(),
        LayerConfig::empty(),
        LayerConfig::new(),
    ];
    for (mut cache, cause) in [
        (KvCache::new(config)?, "layers that differ in shape"),
        (KvCache::with_layers(config, &other)?, "layer 2 was saved with"),
    ] {
        assert!(cache.restore(sample).unwrap_err().to_string().contains(cause));
    }
    Ok(())
}
