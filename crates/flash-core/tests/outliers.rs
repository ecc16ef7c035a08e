//! An int8 cache on keys with a large bias in a few channels, as Qwen2's have.

use tilewise_flash_core::*;
use tilewise_testkit::random;

const KEYS: usize = 500;

/// The root mean square error of the keys' other channels in llama.cpp's `q8_0` cache, which has a
/// scale for each 32 elements. It may first multiply by a Hadamard matrix of 64, or of the head size.
fn least_error_of_q8_0(keys: &[f32], dim: usize) -> f64 {
    let error = |rotation: usize| {
        let sign = |i: usize, j: usize| f64::from(1 - 2 * ((i & j).count_ones() % 2) as i32);
        let rotated = keys.chunks(rotation).flat_map(|piece| {
            let dot = move |i| (0..rotation).map(|j| sign(i, j) * f64::from(piece[j])).sum::<f64>();
            (0..rotation).map(move |i| dot(i) / (rotation as f64).sqrt())
        });
        let rotated = Vec::from_iter(rotated);
        let squares = rotated.chunks(32).flat_map(|block| {
            let scale = block.iter().fold(0.0, |max: f64, x| max.max(x.abs())) / 127.0;
            block.iter().map(move |x| ((x / scale).round() * scale - x).powi(2))
        });
        (squares.sum::<f64>() / keys.len() as f64).sqrt()
    };
    [1, 64, dim].map(error).into_iter().fold(f64::INFINITY, f64::min)
}

/// Each query sees one key, so its log-sum-exp is its logit.
fn logits(config: CacheConfig, queries: &[f32], keys: View<'_, f32>) -> Result<Vec<f32>> {
    let mut cache = KvCache::new(config)?;
    let id = [cache.create()?];
    cache.append(id[0], 0, keys, keys.narrowed(2, 0..cache.value_dim())?)?;
    let mut out = vec![0.0_f32; KEYS * cache.value_dim()];
    let mut logits = vec![0.0; KEYS];
    let out = Output::new(ViewMut::new(&mut out, &[KEYS, 1, cache.value_dim()])?);
    attention(
        View::new(queries, keys.shape())?,
        Context::cached(&cache, 0, &id),
        out.log_sum_exp(ViewMut::new(&mut logits, &[KEYS, 1])?),
        Visibility::window(Some(0), Some(0)),
        &Scoring::new(),
    )?;
    Ok(logits)
}

#[test]
fn logits_are_within_twice_the_error_of_a_q8_0_cache() -> Result<()> {
    for (dim, latent, channels) in [
        (128, None, [62, 63, 126, 127]),
        (128, None, [0, 32, 64, 96]),
        (128, None, [5, 41, 70, 99]),
        (128, None, [60, 61, 62, 63]),
        (64, None, [30, 31, 62, 63]),
        (256, None, [126, 127, 254, 255]),
        (128, Some(64), [124, 125, 126, 127]),
    ] {
        // Uniform within ±sqrt(3), so with a variance of 1.
        let [mut queries, mut keys] = [1, 2].map(|seed| {
            Vec::from_iter(random::<f32>(seed, KEYS * dim).iter().map(|x| x * 3.0_f32.sqrt()))
        });
        for (query, key) in queries.chunks_mut(dim).zip(keys.chunks_mut(dim)) {
            channels.iter().for_each(|&at| (query[at], key[at]) = (0.0, key[at] + 150.0));
        }
        let config = CacheConfig::new(1, 1, dim);
        let config = latent.map_or(config, |value_dim| config.latent(value_dim));
        let [exact, int8] = [Storage::F32, Storage::Int8].map(|storage| {
            logits(config.storage(storage), &queries, View::new(&keys, &[KEYS, 1, dim])?)
        });
        let squares = exact?.into_iter().zip(int8?).map(|(a, b)| f64::from(a - b).powi(2));
        let error = (squares.sum::<f64>() / KEYS as f64).sqrt();
        let theirs = least_error_of_q8_0(&keys, dim);
        assert!(error < 2.0 * theirs, "{channels:?}: {error}, against {theirs}");
    }
    Ok(())
}
