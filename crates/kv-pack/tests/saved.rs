//! Saved sequences: the stored samples, and every way for one to be wrong.

use std::io::{self, Read};

use tilewise_kv_pack::*;

const HEADS: usize = 2;
const DIMS: [usize; 2] = [35, 9];
const LEN: usize = 131;
const WINDOWS: [Option<Window>; 2] = [Some(Window::new(0).margin(2)), None];

/// Each was written by the first release with its version. They must never be written again.
const SAMPLES: [(&[u8], CacheConfig); 8] = {
    let config = CacheConfig::new(2, HEADS, DIMS[0]).value_dim(DIMS[1]);
    let latent = config.latent(DIMS[1]).storage(Storage::Int8);
    [
        (include_bytes!("samples/v1-f32.kv"), config.storage(Storage::F32)),
        (include_bytes!("samples/v1-f16.kv"), config),
        (include_bytes!("samples/v1-bf16.kv"), config.storage(Storage::Bf16)),
        (include_bytes!("samples/v1-int8.kv"), config.storage(Storage::Int8)),
        (include_bytes!("samples/v1-int4.kv"), config.storage(Storage::Int4)),
        (include_bytes!("samples/v1-latent.kv"), latent),
        (include_bytes!("samples/v2-int8.kv"), config.storage(Storage::Int8)),
        (include_bytes!("samples/v2-latent.kv"), latent),
    ]
};

fn keys(layer: usize) -> Vec<f32> {
    Vec::from_iter(
        (0..LEN * HEADS * DIMS[0]).map(|i| ((i * 37 + layer * 11) % 251) as f32 / 125.0 - 1.0),
    )
}

/// What the samples hold: one layer keeps 3 tokens, and the other 67.
fn filled(config: CacheConfig) -> Result<(KvCache, SequenceId)> {
    let mut cache = empty(config);
    let id = cache.create_windowed(Window::new(40))?;
    for tokens in [0..LEN - 1, LEN - 1..LEN] {
        for layer in 0..2 {
            let keys = keys(layer);
            let keys = View::new(&keys, &[LEN, HEADS, DIMS[0]])?.narrowed(0, tokens.clone())?;
            cache.append(id, layer, keys, keys.narrowed(2, 0..DIMS[1])?)?;
        }
    }
    Ok((cache, id))
}

fn empty(config: CacheConfig) -> KvCache {
    KvCache::with_layer_windows(config, &WINDOWS).unwrap()
}

fn saved(cache: &KvCache, id: SequenceId) -> Vec<u8> {
    let mut bytes = Vec::new();
    cache.save(id, &mut bytes).unwrap();
    bytes
}

#[test]
fn the_stored_samples_open_whole() -> Result<()> {
    // A rotated key's element has a share of every rounding error in its row, so a wider spread.
    let tolerances = [0.0, 5e-4, 4e-3, 4e-3, 0.4, 4e-3, 0.03, 0.03];
    for ((sample, config), tolerance) in SAMPLES.into_iter().zip(tolerances) {
        let mut cache = empty(config);
        let id = cache.restore(sample)?;
        assert_eq!(cache.positions(id)?, 128..LEN);
        for (layer, start) in [(0, 128), (1, 64)] {
            let mut got = DIMS.map(|dim| vec![f32::NAN; (LEN - start) * HEADS * dim]);
            let [k, v] = got.each_mut().map(|half| {
                let dim = half.len() / (LEN - start) / HEADS;
                ViewMut::new(half, &[LEN - start, HEADS, dim]).unwrap()
            });
            cache.export(id, layer, start, k, v)?;
            let keys = keys(layer);
            for (got, dim) in got.iter().zip(DIMS) {
                let want = keys.chunks(DIMS[0]).skip(start * HEADS).flat_map(|row| &row[..dim]);
                assert!(
                    got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance),
                    "{config:?}"
                );
            }
        }
        assert_eq!(saved(&cache, id), sample, "{config:?}");
    }
    Ok(())
}

#[test]
fn every_tier_writes_the_samples() -> Result<()> {
    for (sample, config) in [0, 1, 2, 4, 6, 7].map(|latest| SAMPLES[latest]) {
        let (cache, id) = filled(config)?;
        assert!(saved(&cache, id) == sample, "{config:?}");
    }
    Ok(())
}

#[test]
fn any_cut_or_flipped_bit_is_refused_and_leaves_no_trace() -> Result<()> {
    let (sample, config) = SAMPLES[4];
    let mut cache = empty(config);
    let other = cache.restore(sample)?;
    let before = (cache.used_bytes(), cache.allocated_bytes());
    for place in 0..sample.len() {
        let mut flipped = sample.to_vec();
        flipped[place] ^= 1 << (place % 8);
        for bad in [&sample[..place], &flipped] {
            assert_eq!(cache.restore(bad).unwrap_err().kind(), ErrorKind::Format, "at {place}");
            assert_eq!((cache.used_bytes(), cache.allocated_bytes()), before);
        }
    }
    assert_eq!(saved(&cache, other), sample);
    Ok(())
}

#[test]
fn sequences_may_follow_one_another_in_a_stream() -> Result<()> {
    let (sample, config) = SAMPLES[1];
    let mut cache = empty(config);
    let blank = cache.create()?;
    let stream = [sample, &saved(&cache, blank), b"rest"].concat();
    let mut reader = &stream[..];
    let ids = [cache.restore(&mut reader)?, cache.restore(&mut reader)?];
    assert_eq!((cache.positions(ids[0])?, cache.positions(ids[1])?), (128..LEN, 0..0));
    assert_eq!(reader, b"rest");
    Ok(())
}

#[test]
fn errors_name_their_cause() -> Result<()> {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the disk is gone"))
        }
    }
    let (sample, config) = SAMPLES[3];
    let newer = [&sample[..8], &[3], &sample[9..]].concat();
    let (mut cache, id) = filled(config)?;
    let too_little_room = cache.save(id, &mut [0; 100][..]).unwrap_err();
    assert_eq!(too_little_room.kind(), ErrorKind::Io);
    let token = |dim| View::new(&[1.0_f32], &[])?.broadcast(&[1, HEADS, dim]);
    cache.append(id, 0, token(DIMS[0])?, token(DIMS[1])?)?;
    let errors = [
        empty(config).restore(&b"GGUF and so on"[..]).unwrap_err(),
        empty(config).restore(&newer[..]).unwrap_err(),
        empty(config).restore(&sample[..500]).unwrap_err(),
        empty(config).restore(sample[..500].chain(Broken)).unwrap_err(),
        empty(config.storage(Storage::F16)).restore(sample).unwrap_err(),
        empty(config.value_dim(10)).restore(sample).unwrap_err(),
        empty(config.latent(DIMS[1])).restore(sample).unwrap_err(),
        KvCache::new(config)?.restore(sample).unwrap_err(),
        empty(config.capacity_bytes(2 * cache.page_bytes())).restore(sample).unwrap_err(),
        cache.save(id, io::sink()).unwrap_err(),
    ];
    insta::assert_snapshot!(errors.map(|error| format!("{:?}: {error}", error.kind())).join("\n"));
    Ok(())
}
