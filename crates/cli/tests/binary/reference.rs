//! Tiny random models that llama.cpp converted, quantised and ran. `crates/conform/cases/README.md`
//! says how they were made.

use serde::Deserialize;
use serde_json::{from_value, json};

use crate::{json_lines, tilewise};

#[derive(Deserialize)]
struct Reference {
    model: String,
    prompt: String,
    prompt_ids: Vec<u32>,
    /// llama.cpp's greedy continuation, and all its logits for the first token of that.
    ids: Vec<u32>,
    logits: Vec<f64>,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    flags: Vec<String>,
    tolerance: f64,
    /// Whether the tolerance is so fine that the continuation must be the same too.
    greedy: bool,
}

pub(crate) fn path_of(file: &str) -> String {
    format!("{}/tests/binary/reference/{file}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_llama_gives_the_logits_of_llama_cpp() {
    check(include_str!("reference/llama3_96_q4_k_m.json"));
}

#[test]
fn a_qwen_3_5_gives_the_logits_of_llama_cpp() {
    check(include_str!("reference/qwen3_5_q8_0.json"));
}

fn check(reference: &str) {
    let want: Reference = serde_json::from_str(reference).unwrap();
    let model = path_of(&want.model);
    assert!(want.runs.iter().any(|run| run.greedy));
    for Run { flags, tolerance, greedy } in &want.runs {
        let mut command = tilewise(&["generate", "--model", &model, "--kv", "f32", &want.prompt]);
        command.args(flags).args(["--max-tokens", &want.ids.len().to_string()]);
        let got = &json_lines(&mut command)[0];
        assert_eq!(got["prompt_ids"], json!(want.prompt_ids));
        let ids: [usize; 5] = from_value(got["first_top_ids"].clone()).unwrap();
        let logits: [f64; 5] = from_value(got["first_top_logits"].clone()).unwrap();
        for (id, logit) in ids.into_iter().zip(logits) {
            assert!((logit - want.logits[id]).abs() <= *tolerance, "token {id} with {flags:?}");
        }
        assert!(!greedy || got["ids"] == json!(want.ids), "{}", got["ids"]);
    }
}
