//! `tilewise ipu`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Args;
use serde::Serialize;
use tilewise_flash_core::{Context, Scoring, Visibility, attention};
use tilewise_ipu_sim::{Attention, AttentionShape, Target, View, ViewMut, f16};
use tilewise_primitives::{Op, Operand, abs_max, combine_in_place};

#[derive(Args)]
pub(crate) struct Options {
    /// Attention heads
    #[arg(long, value_name = "N", default_value = "16")]
    heads: usize,
    /// Tokens in each sequence
    #[arg(long, value_name = "N", default_value = "1024")]
    tokens: usize,
    /// The size of a head
    #[arg(long, value_name = "N", default_value = "72")]
    head_dim: usize,
    /// Sequences in the batch
    #[arg(long, value_name = "N", default_value = "1")]
    batch: usize,
    /// Tiles on the chip
    #[arg(long, value_name = "N", default_value = "1472")]
    tiles: usize,
    /// Write a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print one JSON object instead of the profile
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    cycles: u64,
    attention_cycles: u64,
    max_abs_error: f32,
    max_tile_bytes: usize,
}

pub(crate) fn run(
    &Options { heads, tokens, head_dim, batch, tiles, ref trace, json }: &Options,
) -> Result<()> {
    let mut graph = Attention::new(
        AttentionShape::new(tokens, heads, head_dim).batch(batch),
        Target::mk2().tiles(tiles),
    )?;
    let shape = [batch, tokens, heads, head_dim];
    let len = batch * tokens * heads * head_dim;
    let mut rng = fastrand::Rng::with_seed(0);
    let [q, k, v] =
        [(); 3].map(|()| Vec::from_iter((0..len).map(|_| f16::from_f32(rng.f32() * 2.0 - 1.0))));
    let q = View::new(&q, &shape)?;
    let k = View::new(&k, &shape)?;
    let v = View::new(&v, &shape)?;

    let mut simulated = vec![f16::ZERO; len];
    let mut difference = vec![0.0_f32; len];
    let run = graph.run(q, k, v, ViewMut::new(&mut simulated, &shape)?)?;
    attention(
        q,
        Context::tensors(k, v),
        ViewMut::new(&mut difference, &shape)?,
        Visibility::all(),
        &Scoring::new(),
    )?;
    combine_in_place(
        Op::Sub,
        &mut difference,
        Operand::Slice(&Vec::from_iter(simulated.into_iter().map(f32::from))),
    )?;

    if let Some(path) = trace {
        std::fs::write(path, run.profile.trace())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let report = Report {
        cycles: run.profile.cycles().total(),
        attention_cycles: run.attention_cycles,
        max_abs_error: abs_max(&difference),
        max_tile_bytes: run.profile.tile_bytes().iter().copied().max().unwrap_or(0),
    };
    let text = if json {
        serde_json::to_string(&report)?
    } else {
        format!(
            "{}\nattention alone: {} cycles\nlargest difference from flash-core: {:.1e}",
            run.profile, report.attention_cycles, report.max_abs_error
        )
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
