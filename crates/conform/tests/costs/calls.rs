//! Every kind of call, with little stack and with little memory.

use tilewise_flash_core::{
    CacheConfig, Context, KvCache, Partial, Scoring, Storage, Visibility, Window, attention, merge,
};
use tilewise_primitives::*;
use tilewise_recurrent::{LinearAttention, State, StateCache, StateConfig, Tokens};
use tilewise_reduce::Reduction;
use tilewise_testkit::{CountingAllocator, on_threads, on_threads_with_stack, ones};

use crate::alone;

const SIDE: usize = 256;

/// Holds all the memory that the calls are given.
struct Buffers {
    input: Vec<f32>,
    out: Vec<f32>,
    integers: Vec<i32>,
    indices: Vec<usize>,
    bytes: Vec<u8>,
}

type Calls = fn(&mut Buffers) -> Result<()>;
const ALL: [Calls; 9] = [
    reductions,
    rows,
    products,
    blocks,
    experts,
    cached_attention,
    speculation,
    own_pages,
    recurrence,
];

impl Buffers {
    fn new() -> Self {
        let len = SIDE * SIDE;
        Self {
            input: vec![0.5; len],
            out: vec![0.0; len],
            integers: vec![0; len],
            indices: vec![0; len],
            bytes: vec![0; len],
        }
    }
}

fn reductions(Buffers { input, out, indices, .. }: &mut Buffers) -> Result<()> {
    assert_eq!((argmax(&[1.0_f32, 2.0])?, sum(&[1.0_f32, 2.0])), (1, 3.0));
    for (axis, step) in [(0, 1), (1, 1), (0, 2), (1, 2)] {
        let x = View::strided(input, &[100, 100], &[SIDE, step])?;
        let axes = [axis];
        let over = Reduction::over(&axes);
        over.argmax(x, (&mut indices[..100]).into())?;
        over.sum(x, (&mut out[..100]).into())?;
        over.log_sum_exp(x, (&mut out[..100]).into())?;
        let (least, greatest) = out[..200].split_at_mut(100);
        over.min_max(x, least.into(), greatest.into())?;
    }
    Ok(())
}

fn rows(Buffers { input, out, .. }: &mut Buffers) -> Result<()> {
    let shape = [SIDE, SIDE];
    let x = View::new(input, &shape)?;
    map(Function::Sin, input, out)?;
    combine_in_place(Op::Max, out, Operand::Row(&input[..SIDE]))?;
    transpose(x, &[1, 0], ViewMut::new(out, &shape)?)?;
    gated(Function::Gelu, x, x.transposed(), ViewMut::new(out, &shape)?)?;
    Softmax::new().run(x, ViewMut::new(out, &shape)?)?;
    Norm::layer(&input[..SIDE], 1e-5).run(x, ViewMut::new(out, &shape)?)?;
    Rotary::new(SIDE, 1e4)?.run_in_place(ViewMut::new(out, &[1, SIDE, SIDE])?, &[9])?;
    penalize_repeats(out, &[3], 1.1)?;
    penalize_counts(out, &[3, 4], 0.1, 0.1)?;
    soft_cap(out, 30.0)?;
    Sampler::new().top_p(0.9).probabilities(input, out)?;
    top_p(out, 0.9)?;
    Sampler::new().top_k(40).sample(input, 0.5).map(drop)
}

fn products(Buffers { input, out, integers, .. }: &mut Buffers) -> Result<()> {
    let b = View::new(input, &[SIDE, SIDE])?;
    let quantized = PackedMatrix::quantized(b)?;
    let narrow = PackedMatrix::new(View::new(&[bf16::ONE], &[])?.broadcast(&[SIDE, SIDE])?)?;
    let bytes = |shape: &[usize]| View::new(&[1_i8], &[])?.broadcast(shape);
    for m in [1, 40] {
        let a = b.narrowed(0, 0..m)?;
        let shape = [m, SIDE];
        let out = &mut out[..m * SIDE];
        let gemm = Gemm::new().activation(Function::Gelu);
        gemm.run(a, b.transposed(), ViewMut::new(out, &shape)?)?;
        gemm.run(a, &PackedMatrix::new(b)?, ViewMut::new(out, &shape)?)?;
        gemm.rounding(Rounding::Bf16).run(a, &narrow, ViewMut::new(out, &shape)?)?;
        gemm.rounding(Rounding::I16).run(a, &quantized, ViewMut::new(out, &shape)?)?;
        let c = ViewMut::new(&mut integers[..m * SIDE], &shape)?;
        IntegerGemm::new().alpha(0.5).run(bytes(&shape)?, bytes(&[SIDE, SIDE])?, c)?;
    }
    Ok(())
}

fn blocks(Buffers { input, out, bytes, .. }: &mut Buffers) -> Result<()> {
    const N: usize = 70;
    for format in BlockFormat::ALL.iter().copied() {
        let blocks = &mut bytes[..format.size_bytes(N * SIDE)?];
        if matches!(format, BlockFormat::Q4_0 | BlockFormat::Q4_K) {
            quantize_blocks(format, &input[..N * SIDE], blocks)?;
        }
        dequantize_blocks(format, blocks, &mut out[..N * SIDE])?;
        let b = PackedMatrix::from_blocks(format, blocks, [SIDE, N])?;
        b.gather_columns(&[1], ViewMut::new(&mut out[..SIDE], &[1, SIDE])?)?;
        for m in [1, 2, 3, 4, 5, 20] {
            for gemm in [Gemm::new(), Gemm::new().rounding(Rounding::I8)] {
                gemm.run(ones(&[m, SIDE]), &b, ViewMut::new(&mut out[..m * N], &[m, N])?)?;
            }
        }
    }
    Ok(())
}

fn experts(Buffers { out, bytes, .. }: &mut Buffers) -> Result<()> {
    let mut ids = [0; 20 * 2];
    top_k_rows(ones(&[20, 4]), &mut ids, ViewMut::new(&mut out[..40], &[20, 2])?)?;
    let mut routing = Routing::new();
    routing.assign(&ids, 2, 4)?;
    let blocks = &bytes[..BlockFormat::Q4_K.size_bytes(SIDE * SIDE)?];
    for (b, rounding) in [
        (PackedMatrix::from_blocks(BlockFormat::Q4_K, blocks, [SIDE; 2])?, Rounding::I8),
        (PackedMatrix::quantized(ones(&[SIDE; 2]))?, Rounding::I16),
    ] {
        for gemm in [Gemm::new(), Gemm::new().rounding(rounding)] {
            let c = ViewMut::new(&mut out[..40 * 64], &[40, 64])?;
            gemm.run_routed(ones(&[20, SIDE]), &routing, &b, c)?;
        }
    }
    let parts = [Weights::new(BlockFormat::Q4_K, blocks, &[SIDE; 2])?; 2];
    let layer = Linear::concat([Linear::from_parts(&parts)?, Linear::new(parts[0])?])?;
    let layer = layer.with_bias(ones(&[3 * SIDE]))?;
    layer.run(ones(&[2, SIDE]), ViewMut::new(&mut out[..6 * SIDE], &[2, 3 * SIDE])?)?;
    routing.scatter_add(ones(&[40, 8]), &[0.5; 40], ViewMut::new(&mut out[..160], &[20, 8])?)
}

fn cached_attention(Buffers { input, out, .. }: &mut Buffers) -> Result<()> {
    let config = CacheConfig::new(2, 1, 64).storage(Storage::Int8);
    let mut cache = KvCache::with_layer_windows(config, &[None, Some(Window::new(70))])?;
    let first = cache.create_windowed(Window::new(900))?;
    for layer in 0..2 {
        cache.append(first, layer, ones(&[600, 1, 64]), ones(&[600, 1, 64]))?;
    }
    let second = [cache.fork(first)?];
    cache.reserve(&[(first, 100), (second[0], 100)])?;
    cache.free(first)?;
    cache.shrink_to_fit();
    let scoring = Scoring::new().soft_cap(9.0).bias(input[..600].into());
    for (tokens, scoring) in [(1, &scoring), (100, &scoring), (100, &scoring.round_to_bf16())] {
        let shape = [tokens, 4, 64];
        let out = ViewMut::new(&mut out[..shape.iter().product()], &shape)?;
        let context = Context::cached(&cache, 0, &second);
        attention(ones(&shape), context, out, Visibility::causal(), scoring)?;
    }
    let shard = Partial::new(ones(&[1, 4]), ones(&[1]));
    merge(&[shard; 2], None, ViewMut::new(&mut out[..4], &[1, 4])?)
}

fn speculation(Buffers { out, bytes, .. }: &mut Buffers) -> Result<()> {
    let config = CacheConfig::new(1, 1, 80);
    for config in [config.storage(Storage::Int4), config.latent(80)] {
        let mut cache = KvCache::new(config)?;
        let sequence = cache.create()?;
        let tokens = ones(&[300, 1, 80]);
        cache.append_batch(&[(sequence, 300)], 0, tokens, tokens)?;
        cache.save(sequence, &mut bytes[..])?;
        let restored = [cache.restore(&bytes[..])?];
        let tree = Visibility::causal().tree(&[None, Some(0), Some(0), Some(2)]);
        for tokens in [1, 100] {
            let shape = [tokens, 4, 80];
            let out = ViewMut::new(&mut out[..shape.iter().product()], &shape)?;
            attention(
                ones(&shape),
                Context::cached(&cache, 0, &restored),
                out,
                tree,
                &Scoring::new(),
            )?;
        }
        cache.keep_branch(sequence, 296, &[0, 2, 3])?;
    }
    Ok(())
}

fn own_pages(Buffers { input, out, .. }: &mut Buffers) -> Result<()> {
    let pages = View::new(input, &[4, SIDE / 4, 4, SIDE / 4])?;
    let context = Context::paged(pages, pages, View::new(&[3, 0, 2], &[1, 3])?, &[150]);
    let shape = [1, 8, SIDE / 4];
    let out = ViewMut::new(&mut out[..2 * SIDE], &shape)?;
    attention(ones(&shape), context, out, Visibility::causal(), &Scoring::new())
}

fn recurrence(Buffers { input, out, .. }: &mut Buffers) -> Result<()> {
    let shape @ [tokens, heads, dim] = [40, 4, 128];
    let mut cache = StateCache::new(StateConfig::new(1, heads, dim, dim).margin(8))?;
    let first = cache.create()?;
    let x = View::new(&input[..tokens * heads * dim], &shape)?;
    let gates = View::new(&input[..tokens * heads], &shape[..2])?;
    let mut run = |cache: &mut StateCache, sequence| {
        let steps = [(sequence, tokens)];
        let out = ViewMut::new(&mut out[..tokens * heads * dim], &shape)?;
        let inputs = Tokens::new(x, x, x, gates).beta(gates);
        LinearAttention::new().normalize(1e-6).run(inputs, State::cached(cache, 0, &steps), out)
    };
    run(&mut cache, first)?;
    let second = cache.fork(first)?;
    cache.truncate(second, tokens - 3)?;
    run(&mut cache, second)
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the promise is for a release build")]
fn every_call_fits_a_stack_of_64_kib() {
    let _alone = alone();
    for threads in [1, 2] {
        let run = || ALL.iter().try_for_each(|calls| calls(&mut Buffers::new()));
        on_threads_with_stack(threads, 64 << 10, run).unwrap();
    }
}

#[test]
fn running_out_of_memory_at_any_point_is_an_error() {
    let _alone = alone();
    // The first call reads the environment.
    products(&mut Buffers::new()).and(blocks(&mut Buffers::new())).unwrap();
    let mut refusals = 0;
    for calls in ALL {
        for allocations in 0.. {
            let buffers = &mut Buffers::new();
            // A new thread has no scratch yet.
            let run = || CountingAllocator::running_out(allocations, || calls(buffers));
            let Err(error) = on_threads(1, run) else { break };
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            assert!(error.to_string().starts_with("cannot allocate"));
            refusals += 1;
        }
    }
    assert!(refusals > 30, "{refusals}");

    let refused = CountingAllocator::running_out(0, || argmax::<f32>(&[]));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Shape);
}
