//! What narrow caches and weights cost, as the KL divergence of each next token's distribution.

use std::path::PathBuf;

use anyhow::Result;
use tilewise_flash_core::Storage;
use tilewise_primitives::Softmax;

use super::{Llama, Session, Settings};
use crate::files::ModelFiles;
use crate::generate::DEFAULT_MODEL;
use crate::linear::{Activations, Precision};
use crate::vocabulary::Vocabulary;

const TOKENS: usize = 512;
/// The factor by which a figure may differ from the documented one, as the tiers round differently.
const SLACK: f64 = 1.25;

fn load(files: &ModelFiles, precision: Precision, activations: Activations) -> Result<Llama> {
    let (settings, weights) = Settings::read(files)?;
    Llama::load(settings, &weights, precision, activations)
}

fn log_probabilities(model: &Llama, storage: Storage, ids: &[u32]) -> Result<Vec<f32>> {
    let mut session = Session::new(model, storage, ids.len(), 1)?;
    let mut all = Vec::new();
    for &id in ids {
        session.feed(&[id])?;
        let logits = session.logits()?;
        Softmax::new().log().run_in_place((&mut *logits).into())?;
        all.extend_from_slice(logits);
    }
    Ok(all)
}

fn nats_a_token(exact: &[f32], model: &Llama, storage: Storage, ids: &[u32]) -> Result<f64> {
    let pairs = exact.iter().zip(log_probabilities(model, storage, ids)?);
    let total: f64 = pairs.map(|(&p, q)| f64::from(p).exp() * f64::from(p - q)).sum();
    Ok(total / ids.len() as f64)
}

#[test]
#[cfg_attr(debug_assertions, ignore = "runs a real model: run it with --release")]
fn from_an_f32_cache_and_the_stored_weights() -> Result<()> {
    let files = ModelFiles::open(DEFAULT_MODEL, None)?;
    let words = Vec::from_iter(include_str!("../../LICENSE-APACHE").split_whitespace());
    let ids = &Vocabulary::load(&files)?.encode_prompt(&words.join(" "))?[..TOKENS];
    let stored = load(&files, Precision::Stored, Activations::Auto)?;
    let exact = log_probabilities(&stored, Storage::F32, ids)?;
    let mut moved = Vec::new();
    for (name, storage, precision, documented) in [
        ("f16 cache", Storage::F16, Precision::Stored, 6.1e-7),
        ("bf16 cache", Storage::Bf16, Precision::Stored, 4.0e-5),
        ("int8 cache", Storage::Int8, Precision::Stored, 8.5e-4),
        ("int8 weights", Storage::F32, Precision::Int8, 4.7e-3),
        ("q8_0 weights", Storage::F32, Precision::Q8, 4.5e-3),
        ("q4_0 weights", Storage::F32, Precision::Q4, 2.6e-1),
    ] {
        let model = load(&files, precision, Activations::Auto)?;
        let divergence = nats_a_token(&exact, &model, storage, ids)?;
        println!("{name}: {divergence:.1e} nats a token");
        if !(1.0 / SLACK..SLACK).contains(&(divergence / documented)) {
            moved.push(name);
        }
    }
    assert!(moved.is_empty(), "{moved:?} are not as documented");
    Ok(())
}

#[test]
#[ignore = "needs llama.cpp's files and figures: run `cargo xtask peers --divergence`"]
fn beside_llama_cpp() -> Result<()> {
    let folder = PathBuf::from(std::env::var("TILEWISE_DIVERGENCE")?);
    let (ids, files): (Vec<u32>, Vec<(String, f64)>) =
        serde_json::from_slice(&std::fs::read(folder.join("files.json"))?)?;
    let exact = std::fs::read(folder.join("exact.f32"))?;
    let exact = Vec::from_iter(exact.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    let mut worse = Vec::new();
    for (path, theirs) in files {
        let files = ModelFiles::open(&path, None)?;
        let ours = |activations| {
            nats_a_token(&exact, &load(&files, Precision::Stored, activations)?, Storage::F16, &ids)
        };
        let in_f32 = ours(Activations::F32)?;
        let rounded = ours(Activations::Auto)?;
        println!("{path}: f32 {in_f32:.3e}, rounded {rounded:.3e}, llama.cpp {theirs:.3e}");
        if in_f32.max(rounded) > 1.05 * theirs {
            worse.push(path);
        }
    }
    assert!(worse.is_empty(), "{worse:?} diverge more than in llama.cpp");
    Ok(())
}
