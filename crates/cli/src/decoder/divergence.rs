//! What narrow caches and weights cost, as the KL divergence of each next token's distribution.

use std::path::PathBuf;

use anyhow::Result;
use tilewise_flash_core::Storage;
use tilewise_primitives::{Softmax, ViewMut};

use super::{Decoder, Session, Settings};
use crate::files::ModelFiles;
use crate::generate::DEFAULT_MODEL;
use crate::loader::{Activations, Precision, Quantization};
use crate::vocabulary::Vocabulary;

const TOKENS: usize = 512;
/// The factor by which a figure may differ from the documented one, as the tiers round differently.
const SLACK: f64 = 1.25;

fn load(files: &ModelFiles, weights: Precision, activations: Activations) -> Result<Decoder> {
    Decoder::load(Settings::read(files)?, files.weights()?, Quantization { weights, activations })
}

fn log_probabilities(model: &Decoder, storage: Storage, ids: &[u32]) -> Result<Vec<f32>> {
    let mut session = Session::new(model, storage)?;
    session.feed_keeping(ids, ids.len())?;
    let logits = session.logits()?;
    let rows = ViewMut::new(logits, &[ids.len(), model.settings.vocabulary])?;
    Softmax::new().log().run_in_place(rows)?;
    Ok(logits.to_vec())
}

/// The divergence at each token of the `texts`, in nats.
fn divergences(
    exact: &[f32],
    model: &Decoder,
    storage: Storage,
    texts: &[Vec<u32>],
) -> Result<Vec<f64>> {
    let mut exact = exact.chunks(model.settings.vocabulary);
    let mut each = Vec::new();
    for ids in texts {
        let got = log_probabilities(model, storage, ids)?;
        for (got, exact) in got.chunks(model.settings.vocabulary).zip(&mut exact) {
            let terms = exact.iter().zip(got).map(|(&p, q)| f64::from(p).exp() * f64::from(p - q));
            each.push(terms.sum());
        }
    }
    Ok(each)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The standard error of the mean of `ours - theirs`, if tokens are independent.
fn error_of_difference(ours: &[f64], theirs: &[f64]) -> f64 {
    let differences = Vec::from_iter(ours.iter().zip(theirs).map(|(a, b)| a - b));
    let centre = mean(&differences);
    differences.iter().map(|x| (x - centre).powi(2)).sum::<f64>().sqrt() / ours.len() as f64
}

#[test]
#[ignore = "downloads a model: run `cargo xtask divergence`"]
fn from_an_f32_cache_and_the_stored_weights() -> Result<()> {
    let files = ModelFiles::open(DEFAULT_MODEL, None)?;
    let words = Vec::from_iter(include_str!("../../LICENSE-APACHE").split_whitespace());
    let ids = &Vocabulary::load(&files)?.encode_prompt(&words.join(" "))?[..TOKENS];
    let stored = load(&files, Precision::Stored, Activations::Auto)?;
    let exact = log_probabilities(&stored, Storage::F32, ids)?;
    let mut moved = Vec::new();
    for (name, storage, precision, activations, documented) in [
        ("f16 cache", Storage::F16, Precision::Stored, Activations::Auto, 6.1e-7),
        ("bf16 cache", Storage::Bf16, Precision::Stored, Activations::Auto, 4.0e-5),
        ("int8 cache", Storage::Int8, Precision::Stored, Activations::Auto, 3.2e-4),
        ("int4 cache", Storage::Int4, Precision::Stored, Activations::Auto, 5.3e-2),
        ("bf16 activations", Storage::Bf16, Precision::Stored, Activations::Bf16, 1.9e-4),
        ("int8 weights", Storage::F32, Precision::Int8, Activations::Auto, 4.7e-3),
        ("int8 activations", Storage::F32, Precision::Int8, Activations::Int8, 7.8e-3),
        ("q8_0 weights", Storage::F32, Precision::Q8, Activations::Auto, 4.5e-3),
        ("q4_0 weights", Storage::F32, Precision::Q4, Activations::Auto, 2.6e-1),
    ] {
        let model = load(&files, precision, activations)?;
        let divergence = mean(&divergences(&exact, &model, storage, &[ids.into()])?);
        eprintln!("{name}: {divergence:.1e} nats a token");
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
    let (texts, files, of_cache): (Vec<_>, Vec<(String, Vec<f64>)>, bool) =
        serde_json::from_slice(&std::fs::read(folder.join("files.json"))?)?;
    let exact = std::fs::read(folder.join("exact.f32"))?;
    let exact = Vec::from_iter(exact.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    let (storage, allowed) = if of_cache { (Storage::Int4, 1.0) } else { (Storage::F16, 1.05) };
    let mut worse = Vec::new();
    for (path, theirs) in files {
        let files = ModelFiles::open(&path, None)?;
        eprintln!("{path}: llama.cpp {:.3e}", mean(&theirs));
        for (name, activations) in [("f32", Activations::F32), ("rounded", Activations::Auto)] {
            let model = load(&files, Precision::Stored, activations)?;
            let ours = divergences(&exact, &model, storage, &texts)?;
            let ratio = mean(&ours) / mean(&theirs);
            let error = error_of_difference(&ours, &theirs) / mean(&theirs);
            eprintln!("  {name} {:.3e}: {ratio:.3} ± {error:.3} times that", mean(&ours));
            // A few tokens have most of the divergence, so only an excess beyond the noise counts.
            if ratio - 2.0 * error > allowed {
                worse.push(format!("{path} with {name} activations"));
            }
        }
    }
    assert!(worse.is_empty(), "{worse:?} diverge more than in llama.cpp");
    Ok(())
}
