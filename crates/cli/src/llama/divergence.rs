//! What narrow caches and weights cost, on the default model.

use tilewise_flash_core::Storage;
use tilewise_primitives::Softmax;

use super::{Llama, Session, Settings};
use crate::files::{ModelFiles, Weights};
use crate::generate::DEFAULT_MODEL;
use crate::linear::Precision;

const TOKENS: usize = 512;
/// The factor by which a figure may differ from the documented one, as the tiers round differently.
const SLACK: f64 = 1.25;

#[test]
#[cfg_attr(debug_assertions, ignore = "runs a real model: run it with --release")]
fn kl_divergence_from_f32_cache_and_stored_weights() {
    let files = ModelFiles::open(DEFAULT_MODEL).unwrap();
    let encoding = files
        .tokenizer()
        .unwrap()
        .encode(
            include_str!("../../LICENSE-APACHE").split_whitespace().collect::<Vec<_>>().join(" "),
            true,
        )
        .unwrap();
    let log_probabilities = |storage, precision| -> Vec<f32> {
        let model = Llama::load(
            Settings::read(&files).unwrap(),
            &Weights::open(&files).unwrap(),
            precision,
        )
        .unwrap();
        let mut session = Session::new(&model, storage, TOKENS, 1).unwrap();
        let next = |&id| {
            session.feed(&[id]).unwrap();
            let logits = session.logits().unwrap();
            Softmax::new().log().run_in_place((&mut *logits).into()).unwrap();
            logits.to_vec()
        };
        encoding.get_ids()[..TOKENS].iter().flat_map(next).collect()
    };
    let exact = log_probabilities(Storage::F32, Precision::Stored);
    for (name, storage, precision, documented) in [
        ("f16 cache", Storage::F16, Precision::Stored, 6.1e-7),
        ("bf16 cache", Storage::Bf16, Precision::Stored, 4.0e-5),
        ("int8 cache", Storage::Int8, Precision::Stored, 8.5e-4),
        ("int8 weights", Storage::F32, Precision::Int8, 4.7e-3),
    ] {
        let terms = exact
            .iter()
            .zip(log_probabilities(storage, precision))
            .map(|(&p, q)| f64::from(p).exp() * f64::from(p - q));
        let divergence = terms.sum::<f64>() / TOKENS as f64;
        println!("{name}: {divergence:.1e} nats a token");
        assert!((1.0 / SLACK..SLACK).contains(&(divergence / documented)), "{name}");
    }
}
