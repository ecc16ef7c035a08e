//! What `config.json` says about rotary embeddings.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tilewise_primitives::{Rotary, Yarn};

use super::{Family, scaled_positions};
use crate::files::Config;

const TRAINED_POSITIONS: &str = "original_max_position_embeddings";

/// The embeddings of global layers and of local ones, and the positions that the model then takes.
///
/// Older files have `rope_theta` and `rope_scaling`; newer ones put both in `rope_parameters`.
pub(super) fn read(
    config: &Config,
    family: Family,
    dims: usize,
    max_positions: usize,
) -> Result<([Rotary; 2], usize)> {
    let older = config.section("rope_scaling").filter(|section| section.has_keys_under(""));
    let newer = config.section("rope_parameters").unwrap_or_default();
    let trained = config.get(TRAINED_POSITIONS)?;
    let rotary = |scaling: &Config, base_key: &str, default_base: f64| {
        scaling.only("full_attention", &[])?;
        let dims = rotated_dims([scaling, config], family, dims)?;
        let base = scaling.get("rope_theta")?.or(config.get(base_key)?).unwrap_or(default_base);
        let trained = trained.or(scaling.get(TRAINED_POSITIONS)?).unwrap_or(max_positions);
        let stretches = matches!(kind(scaling)?.as_deref(), Some("linear" | "yarn"));
        let factor = scaling.get("factor")?.filter(|_| stretches).unwrap_or(0.0);
        let positions = scaled_positions(family, max_positions, trained, factor);
        anyhow::Ok((scaled(scaling, dims, base, [trained, max_positions])?, positions))
    };
    if family != Family::Gemma3 {
        // The older section replaces the newer one whole.
        let (both, positions) = rotary(&older.unwrap_or(newer), "rope_theta", 10_000.0)?;
        return Ok(([both.clone(), both], positions));
    }
    newer.only("rope_type", &[])?;
    let global =
        newer.section("full_attention").unwrap_or_default().updated_by(older.unwrap_or_default());
    let local = newer.section("sliding_attention").unwrap_or_default();
    let (global, positions) = rotary(&global, "rope_theta", 1e6)?;
    Ok(([global, rotary(&local, "rope_local_base_freq", 10_000.0)?.0], positions))
}

/// Qwen3.5 rotates only a part of each head. Its several position axes are all the same for text.
fn rotated_dims(configs: [&Config; 2], family: Family, head_dim: usize) -> Result<usize> {
    const KEY: &str = "partial_rotary_factor";
    if !family.is_hybrid() {
        return configs
            .iter()
            .try_for_each(|config| config.only(KEY, &[json!(1)]))
            .map(|()| head_dim);
    }
    let factor: f64 = configs[0].get(KEY)?.or(configs[1].get(KEY)?).unwrap_or(0.25);
    ensure!((0.0..=1.0).contains(&factor), "{KEY} is {factor}, but 0 to 1 is expected");
    Ok((head_dim as f64 * factor) as usize)
}

fn kind(scaling: &Config) -> Result<Option<String>> {
    Ok(scaling.get("rope_type")?.or(scaling.get("type")?))
}

fn scaled(scaling: &Config, dims: usize, base: f64, positions: [usize; 2]) -> Result<Rotary> {
    match kind(scaling)?.as_deref() {
        None | Some("default") => Ok(Rotary::new(dims, base)?),
        Some("linear") => Ok(Rotary::linear(dims, base, scaling.require("factor")?)?),
        Some("llama3") => llama3(scaling, &Rotary::new(dims, base)?, positions[0]),
        Some("yarn") => yarn(scaling, dims, base, positions),
        Some(other) => bail!(
            "rope_type in config.json is {other:?}, which is not implemented (only default, linear, llama3 and yarn are)"
        ),
    }
}

fn llama3(scaling: &Config, plain: &Rotary, trained: usize) -> Result<Rotary> {
    let factor: f64 = scaling.require("factor")?;
    let low: f64 = scaling.require("low_freq_factor")?;
    let high: f64 = scaling.require("high_freq_factor")?;
    ensure!(low <= high, "low_freq_factor is {low}, which is above high_freq_factor");
    let blend = |frequency: &f64| {
        let kept = ((trained as f64 * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / factor)
    };
    Ok(Rotary::from_frequencies(plain.frequencies().iter().map(blend).collect())?)
}

fn yarn(scaling: &Config, dims: usize, base: f64, [trained, most]: [usize; 2]) -> Result<Rotary> {
    let nonzero = |key| scaling.get::<f64>(key).map(|value| value.filter(|&value| value != 0.0));
    let factor = scaling.get("factor")?.unwrap_or(most as f64 / trained as f64);
    let options = Yarn::new(factor, trained)
        .betas(nonzero("beta_fast")?.unwrap_or(32.0), nonzero("beta_slow")?.unwrap_or(1.0));
    let is_truncated = scaling.get("truncate")?.unwrap_or(true);
    let rotary =
        Rotary::yarn(dims, base, if is_truncated { options } else { options.untruncated() })?;

    let magnitude_by = |weight: f64| 1.0 + weight * factor.max(1.0).ln() / 10.0;
    let weights = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
    let ratio = weights.map(|(rotated, all)| magnitude_by(rotated) / magnitude_by(all));
    match scaling.get("attention_factor")?.or(ratio) {
        Some(magnitude) => Ok(rotary.with_magnitude(magnitude)?),
        None => Ok(rotary),
    }
}
