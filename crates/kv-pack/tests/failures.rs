//! Calls that fail half way leave the cache as it was.

use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tilewise_kv_pack::*;
use tilewise_testkit::{on_threads, random};

const HEADS: usize = 4;
const DIM: usize = 64;

fn tokens<T>(values: &[T]) -> View<'_, T> {
    View::new(values, &[values.len() / (HEADS * DIM), HEADS, DIM]).unwrap()
}

fn saved(cache: &KvCache, id: SequenceId) -> Vec<u8> {
    let mut bytes = Vec::new();
    cache.save(id, &mut bytes).unwrap();
    bytes
}

/// A fork whose next step would drop a page, copy one, and add some.
fn eventful(storage: Storage) -> Result<(KvCache, SequenceId)> {
    let mut cache = KvCache::new(CacheConfig::new(1, HEADS, DIM).storage(storage))?;
    let first = cache.create_windowed(Window::new(9))?;
    let data = random::<f32>(1, 100 * HEADS * DIM);
    cache.append(first, 0, tokens(&data), tokens(&data))?;
    let fork = cache.fork(first)?;
    Ok((cache, fork))
}

#[test]
fn a_finite_value_that_the_storage_cannot_hold_is_refused() -> Result<()> {
    for (storage, large, advice) in [
        (Storage::F16, 1e5, "Storage::Bf16"),
        (Storage::F16, -65520.0, "Storage::Bf16"),
        (Storage::Bf16, f32::MAX, "Storage::F32"),
        (Storage::Int8, f32::MIN, "Storage::F32"),
        (Storage::Int4, 1e30, "Storage::Bf16"),
    ] {
        let (mut cache, fork) = eventful(storage)?;
        // Its step only adds pages, so it is checked as it is written, and then undone.
        let plain = cache.create()?;
        let first = random::<f32>(2, 70 * HEADS * DIM);
        cache.append(plain, 0, tokens(&first), tokens(&first))?;
        let cases = [(1, 1), (300, 1), (300, 3)].map(|case| [(fork, case), (plain, case)]);
        for &(id, (count, threads)) in cases.as_flattened() {
            let state =
                |cache: &KvCache| (saved(cache, id), cache.used_bytes(), cache.allocated_bytes());
            let before = state(&cache);
            let good = vec![1.0; count * HEADS * DIM];
            let mut bad = good.clone();
            // What is not finite is stored as it is, and must not hide what follows it.
            if threads == 1 {
                bad[..2].copy_from_slice(&[f32::NAN, f32::INFINITY]);
            }
            bad[good.len() - 3] = large;
            for (name, keys, values) in [("keys", &bad, &good), ("values", &good, &bad)] {
                let append = || cache.append(id, 0, tokens(keys), tokens(values));
                let error = on_threads(threads, append).unwrap_err();
                let message = error.to_string();
                assert_eq!(error.kind(), ErrorKind::Overflow);
                assert!(message.starts_with(&format!("{name}[{}, 3, 61]", count - 1)), "{message}");
                assert!(message.contains(advice), "{message}");
                assert!(state(&cache) == before);
            }
        }
    }
    Ok(())
}

#[test]
fn the_limit_of_f16_holds_for_any_type_and_strides() -> Result<()> {
    let (mut cache, id) = eventful(Storage::F16)?;
    let mut data = [bf16::ONE; 2 * HEADS * DIM];
    data[2 * HEADS * DIM - 1] = bf16::from_f32(65536.0);
    let scattered = View::new(&data, &[DIM, HEADS, 2])?.permuted(&[2, 1, 0])?;
    for view in [tokens(&data), scattered] {
        assert_eq!(cache.append(id, 0, view, view).unwrap_err().kind(), ErrorKind::Overflow);
    }
    let first = scattered.narrowed(0, 0..1)?;
    cache.append(id, 0, first, first)?;

    let edge = [65519.996, -65519.996, f32::INFINITY, f32::NEG_INFINITY].repeat(HEADS * DIM / 4);
    cache.append(id, 0, tokens(&edge), tokens(&edge))?;
    let mut stored = [[0.0_f32; HEADS * DIM]; 2];
    let [keys, values] = stored.each_mut().map(|half| ViewMut::new(half, &[1, HEADS, DIM]));
    cache.export(id, 0, 101, keys?, values?)?;
    assert_eq!(stored[0][..4], [65504.0, -65504.0, f32::INFINITY, f32::NEG_INFINITY]);
    Ok(())
}

/// Panics in its job with this number, after one task.
struct Failing(AtomicUsize);

impl Executor for Failing {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, _: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        step(0);
        assert!(self.0.fetch_sub(1, Relaxed) != 0, "planted");
    }
}

#[test]
fn an_append_whose_executor_panics_adds_no_token() -> Result<()> {
    // More pages than are written at once.
    let data = random::<f32>(2, 70 * 64 * HEADS * DIM);
    let data = tokens(&data);
    let (mut cache, id) = eventful(Storage::F16)?;
    cache.append(id, 0, data, data)?;
    let want = saved(&cache, id);

    for job in 0.. {
        let (mut cache, id) = eventful(Storage::F16)?;
        let append = || with_executor(&Failing(job.into()), || cache.append(id, 0, data, data));
        if catch_unwind(AssertUnwindSafe(append)).is_ok() {
            assert!(job >= 2);
            break;
        }
        assert_eq!(cache.positions(id)?.end, 100);
        cache.append(id, 0, data, data)?;
        assert!(saved(&cache, id) == want);
        cache.free(id)?;
        let later = cache.create()?;
        cache.append(later, 0, data, data)?;
    }
    Ok(())
}

#[test]
fn a_restore_whose_reader_panics_keeps_no_page() -> Result<()> {
    struct Panicking;
    impl Read for Panicking {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            panic!("planted")
        }
    }
    let (mut cache, id) = eventful(Storage::F16)?;
    let bytes = saved(&cache, id);
    let before = cache.allocated_bytes();
    let reader = bytes[..bytes.len() - 9].chain(Panicking);
    assert!(catch_unwind(AssertUnwindSafe(|| cache.restore(reader))).is_err());
    assert_eq!([cache.used_bytes(), cache.allocated_bytes()], [before; 2]);
    Ok(())
}
