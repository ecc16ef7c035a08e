//! Where a text ends, and what its tokens spell.

use std::process::Command;

use serde_json::{Value, json};

use crate::folder::{Folder, with};
use crate::input::piped;
use crate::{assert_refused, chat, gguf, json_lines, tilewise};

/// Runs a GGUF model whose vocabulary starts with these tokens of these types, and goes on in letters.
fn with_tokens(folder: &Folder, tokens: &[(&str, i32)], changes: Value, command: &str) -> Command {
    let letters = ('a'..='z').map(|letter| (letter.to_string(), 1));
    let all = tokens.iter().map(|&(text, kind)| (text.to_owned(), kind)).chain(letters);
    let (texts, types): (Vec<_>, Vec<_>) = all.take(26).unzip();
    let vocabulary = json!({"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types});
    folder.write("model.gguf", gguf::whole(with(vocabulary, changes)).finish());
    let mut command = tilewise(&[command, "--model"]);
    command.arg(folder.path("model.gguf"));
    command
}

/// The report of a run in which the model is made to say each of `ids` once, in that order.
fn saying(mut command: Command, ids: &[usize]) -> Value {
    command.args(["a", "--presence-penalty", "1e6", "--max-tokens", &ids.len().to_string()]);
    let biases =
        ids.iter().zip(0..).map(|(id, at)| format!("--logit-bias={id}={}", 9000 - 100 * at));
    json_lines(command.args(biases)).remove(0)
}

#[test]
fn a_gguf_model_stops_at_any_usual_end_token() {
    let folder = chat::folder();
    for end in ["<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<|file_sep|>"] {
        for kind in [1, 3, 4] {
            let named = json!({"tokenizer.ggml.eos_token_id": 0});
            let command = with_tokens(&folder, &[("<other>", 3), (end, kind)], named, "generate");
            let report = saying(command, &[3, 1, 4]);
            assert_eq!([&report["text"], &report["finish_reason"]], ["b", "stop"], "{end}");
        }
    }
}

#[test]
fn a_stop_text_may_be_a_special_token() {
    let folder = chat::folder();
    for (stop, want) in [("<cut>", "b"), ("b<cut>c", ""), ("<cut>d", "bcd"), ("bc", "")] {
        let mut command = with_tokens(&folder, &[("<cut>", 3)], json!({}), "generate");
        command.args(["--stop", stop]);
        assert_eq!(saying(command, &[2, 0, 3, 4])["text"], want, "{stop}");
    }
    assert_eq!(saying(folder.command(&["generate", "--stop", "<e>"]), &[15, 1, 16])["text"], "b");
}

#[test]
fn gguf_tokens_are_decoded_by_their_type() {
    let folder = chat::folder();
    let tokens = [("café", 4), ("Ġx", 4), ("ĠÃ©", 1), ("[PAD7]", 5), ("<c>", 3)];
    let command = with_tokens(&folder, &tokens, json!({}), "generate");
    assert_eq!(saying(command, &[0, 1, 2, 3, 4])["text"], "caféĠx é");

    let tokens =
        [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁", 1), ("<0x0A>", 6), ("<0xC3>", 6), ("▁u", 4)];
    let command =
        with_tokens(&folder, &tokens, json!({"tokenizer.ggml.model": "llama"}), "generate");
    assert_eq!(saying(command, &[6, 3, 4, 5])["text"], "▁u \n\u{FFFD}");
}

#[test]
fn a_sentencepiece_reply_keeps_its_tokens_in_the_next_turn() {
    let folder = chat::folder();
    let tokens = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁", 1), ("▁a", 1), ("<t>", 3)];
    let template = "{% for m in messages %}{{ m.content }}<t>{% endfor %}";
    let changes = json!({"tokenizer.ggml.model": "llama", "tokenizer.chat_template": template});
    let mut chat = with_tokens(&folder, &tokens, changes, "chat");
    folder.write("input", "a\na\n");
    chat.stdin(std::fs::File::open(folder.path("input")).unwrap());
    let turns = json_lines(chat.args(["--max-tokens", "1", "--logit-bias", "4=999"]));
    assert_eq!(turns[1]["prompt_ids"], json!([1, 4, 5, 4, 5, 4, 5]));
}

#[test]
fn text_after_a_million_spaces_is_still_cut_into_words() {
    let folder = chat::folder();
    // Without the cut between a letter and a digit, this merge would apply.
    let changes = json!({"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["a 1"]});
    let run = |spaces: usize| {
        let mut command =
            with_tokens(&folder, &[("Ġ", 1), ("1", 1), ("a1", 1)], changes.clone(), "tokenize");
        folder.write("input", " ".repeat(spaces) + "a1");
        command.stdin(std::fs::File::open(folder.path("input")).unwrap());
        command
    };
    let ids = json_lines(&mut run(1_100_000)).remove(0);
    assert_eq!(ids["ids"].as_array().unwrap()[1_099_999..], [0, 3, 1]);
    assert_refused(&mut run(5_000_000), "over the limit of 4194304");
}

/// The ids are those of transformers 5.27.
#[test]
fn the_files_beside_a_tokenizer_add_their_tokens() {
    let described = json!({"content": "<x>", "special": true, "lstrip": true, "normalized": false});
    for (file, contents, want) in [
        ("tokenizer_config.json", json!({"added_tokens_decoder": {"26": described}}), vec![14, 26]),
        ("tokenizer_config.json", json!({"eos_token": "<x>"}), vec![14, 9, 26]),
        ("tokenizer_config.json", json!({"extra_special_tokens": ["<w>", "<x>"]}), vec![14, 9, 27]),
        ("special_tokens_map.json", json!({"pad_token": described}), vec![14, 26]),
        ("added_tokens.json", json!({"<x>": 27, "<y>": 26}), vec![14, 9, 27]),
    ] {
        let folder = chat::folder();
        folder.write(file, contents.to_string());
        assert_eq!(json_lines(&mut piped(&folder, "tokenize", "a <x>"))[0]["ids"], json!(want));
    }
}
