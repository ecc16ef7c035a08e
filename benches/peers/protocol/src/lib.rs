//! The Rust side of the protocol that `harness/worker.py` describes.

use std::io::BufRead;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

/// Mirrors `Workload` in `harness/workloads.py`.
#[derive(Deserialize)]
pub struct Workload {
    pub suite: String,
    pub shape: Vec<usize>,
    pub op: String,
    pub dtype: String,
    pub axis: usize,
    pub causal: bool,
    pub window: usize,
    pub soft_cap: f32,
    pub prepacked: bool,
    pub copies: usize,
    pub threads: usize,
    folder: PathBuf,
}

impl Workload {
    pub fn input(&self, name: &str) -> Result<Vec<f32>> {
        let bytes = std::fs::read(self.folder.join(format!("{name}.f32")))?;
        Ok(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }

    pub fn blocks(&self) -> Result<Vec<u8>> {
        Ok(std::fs::read(self.folder.join("b.blocks"))?)
    }

    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        Ok(self.shape.as_slice().try_into()?)
    }

    /// One value for each copy of the inputs.
    pub fn rotation<T>(&self, make: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
        (0..self.copies).map(make).collect()
    }
}

/// Runs once on the given copy of the inputs. If asked, it also returns its answer.
pub type Call = Box<dyn FnMut(usize, bool) -> Result<Option<Vec<f32>>> + Send>;

/// The ways in which one contestant can run a workload, by name.
pub type Variants = Vec<(&'static str, Call)>;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    Prepare(Workload),
    Time(usize),
}

const TIMING_SECONDS: f64 = 0.15;

struct Prepared {
    variants: Variants,
    pool: rayon::ThreadPool,
    copies: usize,
    calls: usize,
}

impl Prepared {
    fn new(
        workload: &Workload,
        prepare: impl Fn(&Workload) -> Result<Variants> + Sync,
    ) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(workload.threads).build()?;
        let mut variants = pool.install(|| prepare(workload))?;
        for (index, (_, call)) in variants.iter_mut().enumerate() {
            let answer = pool.install(|| call(0, true))?.context("no answer")?;
            std::fs::write(
                workload.folder.join(format!("answer-{index}.f32")),
                Vec::from_iter(answer.into_iter().flat_map(f32::to_le_bytes)),
            )?;
        }
        Ok(Self { variants, pool, copies: workload.copies, calls: 0 })
    }

    fn time(&mut self, variant: usize) -> Result<f64> {
        self.pool.install(|| {
            let started = Instant::now();
            let mut times = Vec::new();
            while started.elapsed().as_secs_f64() < TIMING_SECONDS {
                self.calls += 1;
                let call_started = Instant::now();
                self.variants[variant].1(self.calls % self.copies, false)?;
                times.push(call_started.elapsed().as_secs_f64());
            }
            times.sort_by(f64::total_cmp);
            Ok(times[(times.len() - 1) / 2])
        })
    }
}

/// Answers requests until standard input ends.
pub fn serve(prepare: impl Fn(&Workload) -> Result<Variants> + Sync) -> Result<()> {
    let mut prepared = None;
    for line in std::io::stdin().lock().lines() {
        let reply: Result<Value> = match serde_json::from_str(&line?)? {
            Request::Prepare(workload) => {
                prepared = None;
                Prepared::new(&workload, &prepare).map(|new| json!({ "variants": Vec::from_iter(prepared.insert(new).variants.iter().map(|variant| variant.0)) }))
            }
            Request::Time(variant) => prepared
                .as_mut()
                .context("nothing is prepared")
                .and_then(|prepared| prepared.time(variant))
                .map(|seconds| json!({ "seconds": seconds })),
        };
        println!("{}", reply.unwrap_or_else(|error| json!({ "error": format!("{error:#}") })));
    }
    Ok(())
}
