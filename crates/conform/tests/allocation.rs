//! A decode step allocates nothing. The allocator counts every thread, so this test has a process
//! to itself.

use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, Storage, Visibility,
};
use tilewise_primitives::{
    BlockFormat, Function, Gemm, Norm, PackedMatrix, Result, Rotary, Rounding, Sampler, View,
    ViewMut, argmax, bf16, gated,
};
use tilewise_testkit::{CountingAllocator, is_emulated, on_threads, random};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const HIDDEN: usize = 256;
const WIDE: usize = 8 * 64;

fn bytes_allocated_by_decoding(storage: Storage) -> Result<usize> {
    // The test harness allocates a notice after 60 seconds, which an emulator would reach.
    let steps = if is_emulated() { 70 } else { 1100 };
    let weights =
        PackedMatrix::new(View::new(&random::<bf16>(1, HIDDEN * WIDE), &[HIDDEN, WIDE])?)?;
    let blocks = PackedMatrix::from_blocks(BlockFormat::Q4_K, &vec![1; 144 * HIDDEN], [HIDDEN; 2])?;
    let rotary = Rotary::new(64, 1e4)?;
    let mut plan = Plan::default();
    let mut cache = KvCache::new(CacheConfig::new(1, 2, 64).storage(storage))?;
    let sequences = [cache.create()?];
    cache.reserve(&[(sequences[0], steps)])?;
    let mut x = [0.0_f32; HIDDEN];
    let mut qkv = [0.0_f32; WIDE];
    let mut mixed = [0.0_f32; HIDDEN];
    let mut token = 0;

    let mut step = |position: usize| -> Result<()> {
        weights.gather_columns(&[token], ViewMut::new(&mut x, &[1, HIDDEN])?)?;
        Norm::rms(&[bf16::ONE; HIDDEN], 1e-5).run_in_place(x.as_mut_slice().into())?;
        Gemm::new().beta(0.5).run(
            View::new(&x, &[1, HIDDEN])?,
            &weights,
            ViewMut::new(&mut qkv, &[1, WIDE])?,
        )?;
        rotary
            .run_in_place(ViewMut::new(&mut qkv, &[1, 8, 64])?.narrowed(1, 0..6)?, &[position])?;
        let heads = View::new(&qkv, &[1, 8, 64])?;
        cache.append(sequences[0], 0, heads.narrowed(1, 4..6)?, heads.narrowed(1, 6..8)?)?;
        plan.rebuild(Heads::new(4, 2, 64), &[Segment::new(1, position + 1, Visibility::causal())])?;
        plan.run(
            heads.narrowed(1, 0..4)?,
            Context::cached(&cache, 0, &sequences),
            ViewMut::new(&mut mixed, &[1, 4, 64])?,
            &Scoring::new(),
        )?;
        for rounding in [Rounding::None, Rounding::I8] {
            let out = ViewMut::new(&mut x, &[1, HIDDEN])?;
            Gemm::new().rounding(rounding).run(View::new(&mixed, &[1, HIDDEN])?, &blocks, out)?;
        }
        gated(Function::Swish, mixed[..].into(), qkv[..HIDDEN].into(), x.as_mut_slice().into())?;
        token = argmax(&x)? as u32 + Sampler::new().top_k(9).top_p(0.9).sample(&x, 0.5)?;
        Ok(())
    };
    step(0)?;
    // Every thread has started, and has looked for work once.
    rayon::broadcast(|_| rayon::yield_now());
    Ok(CountingAllocator::bytes_during(|| (1..steps).try_for_each(&mut step).unwrap()))
}

#[test]
fn a_decode_step_allocates_nothing() {
    for storage in [Storage::F16, Storage::Int8, Storage::Int4] {
        assert_eq!(on_threads(2, || bytes_allocated_by_decoding(storage)), Ok(0));
    }
}
