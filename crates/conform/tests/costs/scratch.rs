//! How much scratch is taken, and when.

use tilewise_flash_core::{CacheConfig, Heads, KvCache, Plan, Segment, Visibility, Window};
use tilewise_primitives::{
    BlockFormat, Gemm, PackedMatrix, Result, Rounding, Routing, Team, View, ViewMut,
    quantize_blocks, with_executor,
};
use tilewise_testkit::{CountingAllocator, assert_close, on_threads, ones};

use crate::alone;

#[test]
fn a_decoding_plan_never_regrows() {
    let _alone = alone();
    for (threads, queries) in [(1, 1), (2, 1), (2, 5)] {
        let step = |keys| [Segment::new(queries, keys, Visibility::causal())];
        let heads = Heads::new(128, 1, 64);
        on_threads(threads, || {
            let mut plan = Plan::new(heads, &step(5)).unwrap();
            for keys in (3..23).map(|power| 1 << power) {
                CountingAllocator::running_out(0, || plan.rebuild(heads, &step(keys))).unwrap();
            }
        });
    }
}

#[test]
fn reserved_appends_need_no_memory_however_many_pages_they_drop() -> Result<()> {
    let _alone = alone();
    let mut cache = KvCache::new(CacheConfig::new(1, 1, 4))?;
    let id = cache.create_windowed(Window::new(63))?;
    cache.reserve(&[(id, 1201)])?;
    for tokens in [1200, 1].map(|count| ones(&[count, 1, 4])) {
        CountingAllocator::running_out(0, || cache.append(id, 0, tokens, tokens))?;
    }
    assert_eq!(cache.positions(id)?, 1088..1201);
    Ok(())
}

#[test]
fn rounding_to_i16_takes_no_copy_of_a() -> Result<()> {
    let _alone = alone();
    let weights = PackedMatrix::quantized(ones(&[4096, 1]))?;
    let mut out = vec![0.0_f32; 8192];
    let c = ViewMut::new(&mut out, &[8192, 1])?;
    let run = || Gemm::new().rounding(Rounding::I16).run(ones(&[8192, 4096]), &weights, c).unwrap();
    assert!(on_threads(1, || CountingAllocator::bytes_during(run)) < 5_000_000);
    assert!(out.iter().all(|sum| (sum - 4096.0).abs() < 0.1));
    Ok(())
}

#[test]
fn block_weights_keep_no_copy_of_all_of_a() -> Result<()> {
    const SHAPE: [usize; 2] = [4096, 8192];
    let _alone = alone();
    let [m, k] = SHAPE;
    let mut blocks = vec![0; BlockFormat::Q8_0.size_bytes(2 * k)?];
    quantize_blocks(BlockFormat::Q8_0, &vec![127.0_f32; 2 * k], &mut blocks)?;
    let weights = PackedMatrix::from_blocks(BlockFormat::Q8_0, &blocks, [k, 2])?;
    let rows = Vec::from_iter((0..m).map(|row| (row % 7) as f32));
    let a = View::new(&rows, &[m, 1])?.broadcast(&SHAPE)?;
    let mut routing = Routing::new();
    routing.assign(&vec![0; m], 1, 1)?;
    for gemm in [Gemm::new(), Gemm::new().rounding(Rounding::I8)] {
        for is_routed in [false, true] {
            let mut out = vec![0.0_f32; 2 * m];
            let c = ViewMut::new(&mut out, &[m, 2])?;
            let run = || match is_routed {
                true => gemm.run_routed(a, &routing, &weights, c).unwrap(),
                false => gemm.run(a, &weights, c).unwrap(),
            };
            // A new thread has no scratch yet, and has freed it again once it is joined.
            let measure =
                || with_executor(&Team::new(1).unwrap(), || CountingAllocator::bytes_kept(run));
            let bytes = std::thread::scope(|scope| scope.spawn(measure).join().unwrap());
            assert!(bytes < 14_000_000, "{bytes} bytes");
            let want = rows.iter().flat_map(|&row| [f64::from(row) * 127.0 * k as f64; 2]);
            assert_close(&out, &Vec::from_iter(want), 1e-5);
        }
    }
    Ok(())
}
