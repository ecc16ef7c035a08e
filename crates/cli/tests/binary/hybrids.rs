//! Qwen3.5's state through prompt caches and chats, and drafts for every kind of cache.

use serde_json::{Value, json};

use crate::input::piped;
use crate::reference::path_of;
use crate::{assert_refused, families, json_lines, tilewise};

const HYBRID: &str = "qwen3_5_q8_0.gguf";
const TEXT: &str = "the cache's pages hold 64 keys, and a window frees those behind it. ";

fn generate(model: &str, prompt: &str, flags: &[&str]) -> Value {
    json_lines(tilewise(&["generate", "--model", model, prompt]).args(flags)).remove(0)
}

fn result(report: &Value) -> [&Value; 2] {
    [&report["ids"], &report["first_top_logits"]]
}

#[test]
fn chunks_and_threads_change_no_bit() {
    let model = &path_of(HYBRID);
    let whole = generate(model, &TEXT.repeat(2), &["--max-tokens", "8"]);
    for flags in [["--chunk", "1"], ["--chunk", "37"], ["--threads", "1"]] {
        assert_eq!(
            result(&generate(
                model,
                &TEXT.repeat(2),
                &[&["--max-tokens", "8"][..], &flags].concat()
            )),
            result(&whole)
        );
    }
}

#[test]
fn a_prompt_cache_rolls_the_state_back_within_its_margin_and_else_starts_again() {
    let (model, cache) =
        (&path_of(HYBRID), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let (start, flags) =
        (TEXT.repeat(2), ["--max-tokens", "4", "--prompt-cache", cache.to_str().unwrap()]);
    let prompts = [
        format!("{start}one"),
        format!("{start}two"),
        format!("{start}two more"),
        format!("the cache {TEXT}"),
    ];
    let reused = prompts.map(|prompt| {
        let report = generate(model, &prompt, &flags);
        assert_eq!(result(&report), result(&generate(model, &prompt, &flags[..2])));
        report["cached_tokens"].as_u64().unwrap()
    });
    assert!(
        reused[0] == 0 && 64 < reused[1] && reused[1] < reused[2] && reused[3] == 0,
        "{reused:?}"
    );
}

/// The template leaves earlier replies out, as Qwen's does their thinking.
#[test]
fn a_chat_goes_back_to_the_end_of_its_last_prompt_after_a_long_reply() {
    let folder = crate::chat::folder_of(
        families::hybrid(),
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}a",
    );
    let chat = |turns: &str| {
        json_lines(piped(&folder, "chat", turns).args([
            "--max-tokens",
            "80",
            "--logit-bias",
            "1=-inf",
        ]))
    };
    let (two_turns, one_turn) = (chat("bcdefgh\nihg\n"), chat("bcdefghihg\n"));
    assert_eq!(two_turns[0]["ids"].as_array().unwrap().len(), 80);
    assert_eq!(
        (&two_turns[1]["cached_tokens"], result(&two_turns[1])),
        (&json!(7), result(&one_turn[0]))
    );
}

#[test]
fn drafts_change_no_token_whether_greedy_or_seeded() {
    let windowed = families::folder(json!({"model_type": "gemma2", "sliding_window": 4}));
    let hybrid = families::hybrid();
    let prompt = "a b c d a b c e a b c d a b";
    for folder in [&windowed, &hybrid] {
        for sampling in [&[][..], &["--top-k", "2", "--seed", "5", "--frequency-penalty", "0.01"]] {
            let [plain, drafted] = ["0", "7"].map(|draft| {
                json_lines(
                    folder
                        .command(&["generate", prompt, "--max-tokens", "150", "--draft", draft])
                        .args(sampling),
                )
                .remove(0)
            });
            assert_eq!(result(&drafted), result(&plain));
            assert!(
                plain["drafted_tokens"] == 0 && drafted["drafted_tokens"].as_u64() > Some(0),
                "{drafted}"
            );
        }
    }
    assert_refused(
        &mut hybrid.command(&["generate", prompt, "--draft", "33"]),
        "--draft is 33, but the limit is 32",
    );
}
