//! How well one layer of Llama-8B would use many cores, by the [`CriticalPath`] model.
//!
//! The argument is the number of workers, which is 64 by default.

use std::error::Error;
use std::time::Duration;

use tilewise_benches::CriticalPath;
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, SequenceId, Visibility,
};
use tilewise_primitives::*;
use tilewise_testkit::random;

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const DIM: usize = 128;
const ALL_HEADS: usize = HEADS + 2 * KV_HEADS;
const HIDDEN: usize = HEADS * DIM;
const INNER: usize = 14_336;

struct Weights {
    gemm: Gemm<'static>,
    qkv: PackedMatrix,
    output: PackedMatrix,
    gate_and_up: PackedMatrix,
    down: PackedMatrix,
}

impl Weights {
    /// In bf16, if there is no `format`.
    fn new(format: Option<BlockFormat>) -> Result<Self> {
        let pack = |k: usize, n: usize| {
            let column = random::<bf16>(1, k);
            let Some(format) = format else {
                return PackedMatrix::new(View::new(&column, &[k, 1])?.broadcast(&[k, n])?);
            };
            let mut blocks = vec![0; k / format.block_len() * format.block_bytes()];
            quantize_blocks(format, &column, &mut blocks)?;
            PackedMatrix::from_blocks(format, &blocks.repeat(n), [k, n])
        };
        Ok(Self {
            gemm: if format.is_some() {
                Gemm::new().rounding(Rounding::I8Per256)
            } else {
                Gemm::new()
            },
            qkv: pack(HIDDEN, ALL_HEADS * DIM)?,
            output: pack(HIDDEN, HIDDEN)?,
            gate_and_up: pack(HIDDEN, 2 * INNER)?,
            down: pack(INNER, HIDDEN)?,
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    AttentionNorm,
    Qkv,
    Rotary,
    Append,
    Attention,
    Output,
    FeedForwardNorm,
    GateAndUp,
    Gate,
    Down,
}

const STAGES: [Stage; 10] = {
    use Stage::*;
    [AttentionNorm, Qkv, Rotary, Append, Attention, Output, FeedForwardNorm, GateAndUp, Gate, Down]
};

/// One step of some sequences, and all the memory that it needs.
struct Step {
    cache: KvCache,
    past: usize,
    growth: Vec<(SequenceId, usize)>,
    sequences: Vec<SequenceId>,
    segments: Vec<Segment<'static>>,
    positions: Vec<usize>,
    plan: Plan,
    rotary: Rotary,
    gain: Vec<f32>,
    stream: Vec<f32>,
    hidden: Vec<f32>,
    wide: Vec<f32>,
    inner: Vec<f32>,
}

impl Step {
    fn new([batch, past, new]: [usize; 3]) -> Result<Self> {
        let mut cache = KvCache::new(CacheConfig::new(1, KV_HEADS, DIM))?;
        let history = random::<f16>(2, past * KV_HEADS * DIM);
        let history = View::new(&history, &[past, KV_HEADS, DIM])?;
        let sequences = (0..batch).map(|_| cache.create()).collect::<Result<Vec<_>>>()?;
        for &sequence in &sequences {
            cache.append(sequence, 0, history, history)?;
        }
        let tokens = batch * new;
        Ok(Self {
            cache,
            past,
            growth: Vec::from_iter(sequences.iter().map(|&sequence| (sequence, new))),
            sequences,
            segments: vec![Segment::new(new, past + new, Visibility::causal()); batch],
            positions: Vec::from_iter(past..past + new).repeat(batch),
            plan: Plan::default(),
            rotary: Rotary::new(DIM, 5e5)?,
            gain: vec![0.02; HIDDEN],
            stream: random(3, tokens * HIDDEN),
            hidden: vec![0.0; tokens * HIDDEN],
            wide: vec![0.0; tokens * 2 * INNER],
            inner: vec![0.0; tokens * INNER],
        })
    }

    fn run(&mut self, stage: Stage, weights: &Weights) -> Result<()> {
        let Self { cache, stream, hidden, wide, inner, .. } = self;
        let tokens = self.positions.len();
        let product = |gemm: Gemm<'_>, a: &[f32], b: &PackedMatrix, c: &mut [f32]| {
            let [k, n] = b.shape();
            gemm.run(
                View::new(a, &[tokens, k])?,
                b,
                ViewMut::new(&mut c[..tokens * n], &[tokens, n])?,
            )
        };
        let fused = [tokens, ALL_HEADS, DIM];
        let qkv = ..tokens * ALL_HEADS * DIM;
        let keys = HEADS..HEADS + KV_HEADS;
        match stage {
            Stage::AttentionNorm | Stage::FeedForwardNorm => {
                let x = View::new(stream, &[tokens, HIDDEN])?;
                Norm::rms(&self.gain, 1e-5).run(x, ViewMut::new(hidden, x.shape())?)
            }
            Stage::Qkv => product(weights.gemm, hidden, &weights.qkv, wide),
            Stage::Rotary => {
                let heads = ViewMut::new(&mut wide[qkv], &fused)?.narrowed(1, 0..keys.end)?;
                self.rotary.run_in_place(heads, &self.positions)
            }
            Stage::Append => {
                let heads = View::new(&wide[qkv], &fused)?;
                let values = heads.narrowed(1, keys.end..ALL_HEADS)?;
                cache.append_batch(&self.growth, 0, heads.narrowed(1, keys)?, values)
            }
            Stage::Attention => {
                let q = View::new(&wide[qkv], &fused)?.narrowed(1, 0..HEADS)?;
                let context = Context::cached(cache, 0, &self.sequences);
                self.plan.run(q, context, ViewMut::new(hidden, q.shape())?, &Scoring::new())
            }
            Stage::Output => product(weights.gemm.beta(1.0), hidden, &weights.output, stream),
            Stage::GateAndUp => product(weights.gemm, hidden, &weights.gate_and_up, wide),
            Stage::Gate => {
                let both = View::new(wide, &[tokens, 2, INNER])?;
                let out = ViewMut::new(inner, &[tokens, INNER])?;
                gated(Function::Swish, both.selected(1, 0)?, both.selected(1, 1)?, out)
            }
            Stage::Down => product(weights.gemm.beta(1.0), inner, &weights.down, stream),
        }
    }

    /// Runs each stage under its model, all of which have so many `workers`.
    fn observe(
        &mut self,
        weights: &Weights,
        workers: usize,
        models: &mut [CriticalPath],
    ) -> Result<()> {
        // One plan and one reservation serve all the layers, so they are off the clock.
        let heads = Heads::new(HEADS, KV_HEADS, DIM);
        CriticalPath::new(workers).observe(|| self.plan.rebuild(heads, &self.segments))?;
        self.cache.reserve(&self.growth)?;
        for (stage, model) in STAGES.into_iter().zip(models) {
            model.observe(|| self.run(stage, weights))?;
        }
        self.sequences.iter().try_for_each(|&sequence| self.cache.truncate(sequence, self.past))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let workers = std::env::args().nth(1).map_or(Ok(64), |text| text.parse())?;
    let print = |name: &str, one: Duration, many: Duration| {
        let efficiency = 100.0 * one.div_duration_f64(many) / workers as f64;
        println!("  {name:16} {one:>9.1?} {many:>9.1?} {efficiency:>4.0}%");
    };
    for (format_name, format) in [("Q4_K", Some(BlockFormat::Q4_K)), ("bf16", None)] {
        let weights = Weights::new(format)?;
        for (name, sizes, rounds) in [
            ("a prompt of 512", [1, 0, 512], 7),
            ("one token after 2,047", [1, 2047, 1], 200),
            ("a batch of 32, each after 2,047", [32, 2047, 1], 30),
        ] {
            let mut step = Step::new(sizes)?;
            // One worker would run its tasks inline, where they cannot be timed one by one.
            let [mut two, mut many] =
                [2, workers].map(|count| STAGES.map(|_| CriticalPath::new(count)));
            for _ in 0..rounds {
                step.observe(&weights, 2, &mut two)?;
                step.observe(&weights, workers, &mut many)?;
            }
            let (one, many) = (two.map(|model| model.work()), many.map(|model| model.time()));
            println!("{format_name}, {name}: on 1 worker, on {workers}, and the efficiency");
            for (index, stage) in STAGES.iter().enumerate() {
                print(&format!("{stage:?}"), one[index], many[index]);
            }
            print("The layer", one.iter().sum(), many.iter().sum());
        }
    }
    Ok(())
}
