//! What a cache's pages cost the operating system.
#![cfg(target_os = "linux")]

use std::fs::read_to_string;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tilewise_kv_pack::*;
use tilewise_testkit::{assert_passes_in_a_fork, is_emulated};

/// Pages of 128 KiB, the smallest that are mapped apart from the heap.
const CONFIG: CacheConfig = CacheConfig::new(1, 2, 128).storage(Storage::F32);

/// Each check reads figures of the whole process or machine, so they run one after another.
#[test]
fn pages_survive_a_fork_split_no_mapping_and_go_back_to_the_system() -> Result<()> {
    if is_emulated() {
        return Ok(());
    }
    freed_pages_split_no_mapping()?;
    // Another program may take memory while we measure.
    let shares = (0..3).map(|_| share_of_freed_memory_that_the_system_gets().unwrap());
    assert!(shares.into_iter().any(|share| share > 0.5));
    a_child_makes_a_cache_while_another_thread_did();
    Ok(())
}

fn freed_pages_split_no_mapping() -> Result<()> {
    let mappings = || read_to_string("/proc/self/maps").unwrap().lines().count();
    let before = mappings();
    let mut cache = KvCache::new(CONFIG)?;
    let ids = [cache.create()?, cache.create()?];
    for pages in 1..=5000 {
        ids.iter().try_for_each(|&id| cache.reserve(&[(id, 64 * pages)]))?;
    }
    cache.free(ids[0])?;
    cache.shrink_to_fit();
    assert!(mappings() < before + 100, "{} mappings", mappings());
    Ok(())
}

fn share_of_freed_memory_that_the_system_gets() -> Result<f64> {
    let mut cache = KvCache::new(CONFIG)?;
    let [kept, freed] = [cache.create()?, cache.create()?];
    let page = View::new(&[1.0_f32], &[])?.broadcast(&[64, 2, 128])?;
    for index in 0..4096 {
        cache.append(if index % 15 == 0 { kept } else { freed }, 0, page, page)?;
    }
    let bytes = cache.pages_freed(freed)? * cache.page_bytes();
    let before = free_bytes();
    cache.free(freed)?;
    cache.shrink_to_fit();
    let share = (free_bytes() - before) / bytes as f64;

    let mut stored = [[0.0_f32; 2 * 128]; 2];
    for token in (0..cache.positions(kept)?.end).step_by(63) {
        let [keys, values] = stored.each_mut().map(|half| ViewMut::new(half, &[1, 2, 128]));
        cache.export(kept, 0, token, keys?, values?)?;
        assert_eq!(stored, [[1.0; _]; _]);
    }
    Ok(share)
}

/// Linux keeps freed pages on a list for each CPU for a while, and leaves those out of `MemFree`.
fn free_bytes() -> f64 {
    let total = |file: &str, label: &str| -> f64 {
        let text = read_to_string(file).unwrap_or_default();
        let figures = text.lines().filter_map(|line| line.trim().strip_prefix(label));
        figures.map(|rest| rest.trim_end_matches("kB").trim().parse::<f64>().unwrap()).sum()
    };
    total("/proc/meminfo", "MemFree:") * 1024.0 + total("/proc/zoneinfo", "count:") * 4096.0
}

fn a_child_makes_a_cache_while_another_thread_did() {
    let reserve = |tokens| {
        let mut cache = KvCache::new(CONFIG).unwrap();
        let id = cache.create().unwrap();
        cache.reserve(&[(id, tokens)]).unwrap();
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                reserve(64 * 500);
            }
        });
        let forks = scope.spawn(|| (0..300).for_each(|_| assert_passes_in_a_fork(|| reserve(64))));
        let outcome = forks.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
}
