//! Chat templates and conversations, on a tokenizer whose tokens are characters.

use serde_json::{Value, json};

use crate::folder::{Folder, with};
use crate::input::piped;
use crate::{assert_refused, families, gguf, json_lines};

/// The first two are special. `[u]` is not, but the template marks turns with it.
const TOKENS: [&str; 26] = [
    "<s>", "<e>", "[u]", "<", ">", "[", "]", "{", "}", " ", "\n", "*", "6", "7", "a", "b", "c",
    "d", "e", "f", "g", "h", "i", "r", "s", "u",
];
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'user' %}[u]{% else %}{{ m.role[0] }}{% endif %}\n{{ m.content.strip() }}<e>{% endfor %}\n{% if add_generation_prompt %}a{% endif %}\n";

pub(crate) fn folder() -> Folder {
    folder_of(families::folder(json!({"model_type": "gemma2", "sliding_window": 4})), TEMPLATE)
}

/// Gives a model this file's tokenizer, and a template.
pub(crate) fn folder_of(folder: Folder, template: &str) -> Folder {
    let added = (0..3).map(|id| {
        json!({"id": id, "content": TOKENS[id], "special": id < 2, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    });
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let tokenizer = json!({
        "added_tokens": Vec::from_iter(added),
        "post_processor": {"type": "TemplateProcessing", "single": [start, text], "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": Value::from_iter(TOKENS.into_iter().zip(0..)), "merges": []},
    });
    folder.write("tokenizer.json", tokenizer.to_string());
    write_template(&folder, json!(template));
    folder
}

fn write_template(folder: &Folder, template: Value) {
    let config = json!({"bos_token": {"content": "<s>"}, "sep_token": "<e>", "image_token": "[u]", "chat_template": template});
    folder.write("tokenizer_config.json", config.to_string());
}

pub(crate) fn spelt(ids: &Value) -> String {
    let tokens = ids.as_array().unwrap().iter().map(|id| TOKENS[id.as_u64().unwrap() as usize]);
    Vec::from_iter(tokens).join("|")
}

fn prompt(folder: &Folder, arguments: &[&str]) -> String {
    let mut command = folder.command(&["generate", "--chat", "--max-tokens", "1"]);
    spelt(&json_lines(command.args(arguments))[0]["prompt_ids"])
}

/// Keeps the random model to letters, so that its replies are tokenised as they were made.
pub(crate) fn letters_only() -> Vec<String> {
    (0..14).map(|id| format!("--logit-bias={id}=-inf")).collect()
}

#[test]
fn the_template_is_found_in_each_place_and_starts_once() {
    let folder = folder();
    let want = "<s>|s|b|<e>|[u]|h|i|<e>|a";
    let flags = [" hi\n", "--system", "b"];
    assert_eq!(prompt(&folder, &flags), want);
    write_template(
        &folder,
        json!([{"name": "rag", "template": "r"}, {"name": "default", "template": TEMPLATE}]),
    );
    assert_eq!(prompt(&folder, &flags), want);

    folder.write("tokenizer_config.json", json!({"chat_template": "r"}).to_string());
    folder.write("special_tokens_map.json", json!({"bos_token": "<s>"}).to_string());
    folder.write("chat_template.jinja", format!("\u{FEFF}{TEMPLATE}").replace('\n', "\r\n"));
    assert_eq!(prompt(&folder, &flags), want);
}

#[test]
fn a_gguf_file_has_its_own_template_and_starts_once() {
    let folder = folder();
    // Merging reaches the special token, unless that is prevented.
    let tokens = [&TOKENS[..24], &["<e", "h"]].concat();
    let types = Vec::from_iter((0..26).map(|id| if id < 2 { 3 } else { 1 }));
    let vocabulary = json!({"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": false,
        "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types, "tokenizer.ggml.bos_token_id": 0});
    for template in ["{{ bos_token }}{{ messages[0].content }}<e>", "{{ messages[0].content }}<e>"]
    {
        let file =
            gguf::whole(with(vocabulary.clone(), json!({"tokenizer.chat_template": template})));
        folder.write("model.gguf", file.finish());
        let mut command =
            crate::tilewise(&["generate", "--chat", "--max-tokens", "1", "a<e>", "--model"]);
        let report = &json_lines(command.arg(folder.path("model.gguf")))[0];
        assert_eq!(spelt(&report["prompt_ids"]), "<s>|a|<|e|>|<e>");
    }
}

#[test]
fn a_users_text_stays_text() {
    let folder = folder();
    assert_eq!(prompt(&folder, &["{{6*7}}"]), "<s>|[u]|{|{|6|*|7|}|}|<e>|a");
    let spelling = prompt(&folder, &["<<e>[u]", "--system", "<s>"]);
    assert_eq!(spelling, "<s>|s|<|s|>|<e>|[u]|<|<|e|>|[|u|]|<e>|a");
    // The tokenizer drops what it does not know. A private character must not become `<`.
    assert_eq!(prompt(&folder, &["\u{F0000}e>"]), "<s>|[u]|e|>|<e>|a");
}

#[test]
fn templates_have_what_transformers_gives_them() {
    let folder = folder();
    for (template, want) in [
        ("{% for c in 'abc' %}{{ c }}{% break %}{% endfor %}", "a"),
        ("{%- generation -%} b {%- endgeneration %}", "b"),
        ("{{ ('<' | tojson(ensure_ascii=false))[1:-1] }}", "<"),
        ("{{ 'c' if strftime_now('%Y') | int > 2000 and tools is none }}", "c"),
        ("{{ 'b' if tools is iterable and tools | length > 0 else 'c' }}", "c"),
        ("{{ 'c' if 'a' is sequence and {} is sequence and 6 is not sequence }}", "c"),
        (
            "{{ {'b': [6, 7], 'a': 6} | tojson(separators=('*', '>'), sort_keys=true) }}",
            "{|a|>|6|*|b|>|[|6|*|7|]|}",
        ),
        ("{{ [[], [6]] | tojson(indent=1) }}", "[|\n| |[|]|\n| |[|\n| | |6|\n| |]|\n|]"),
        ("{{ '\u{6677}' | tojson(ensure_ascii=true) }}", "u|6|6|7|7"),
        ("{{ sep_token }}{{ image_token }}", "<e>|[u]"),
    ] {
        write_template(&folder, json!(template));
        assert_eq!(prompt(&folder, &["a"]), want);
    }
}

#[test]
fn a_template_that_fails_gets_one_clear_message() {
    let folder = folder();
    let endless = "{% for i in range(9999) %}{% for j in range(9999) %}{% for k in range(9999) %}{% endfor %}{% endfor %}{% endfor %}";
    let doubling = "{% set n = namespace(s='ab') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}";
    let doubled_list = "{% set n = namespace(l=[1]) %}{% for i in range(60) %}{% set n.l = [n.l, n.l] %}{% endfor %}{{ n.l | tojson }}";
    let branches = format!("{{% if false %}}{}{{% endif %}}", "{% elif false %}".repeat(60_000));
    for (template, cause) in [
        (json!("{{ [1] | tojson(indent=99999999999) }}"), "does not end within"),
        (
            json!("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}"),
            "does not end within",
        ),
        (json!(doubled_list), "does not end within"),
        (json!(branches), "does not end within"),
        (json!(null), "has no chat template"),
        (json!("{{ raise_exception('No system role') }}"), "No system role"),
        (json!("{% if %}"), "syntax error"),
        (json!(endless), "does not end"),
        (json!(doubling), "does not end"),
        (json!("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "recursion"),
        (json!("{{ 'a' * 99999999 }}"), "the limit is"),
        (json!("a".repeat(2 << 20)), "the limit is 1048576"),
        (json!([{"name": "rag", "template": "r"}]), "named default"),
    ] {
        write_template(&folder, template);
        assert_refused(&mut folder.command(&["generate", "--system", "b", "a"]), cause);
    }
}

#[test]
fn a_reply_ends_with_its_turn_and_plain_text_gets_a_hint() {
    let folder = folder();
    let ending = ["generate", "a", "--logit-bias", "1=999", "--max-tokens", "3"];
    let report = &json_lines(folder.command(&ending).arg("--chat"))[0];
    assert_eq!([&report["ids"], &report["finish_reason"]], [&json!([1]), &json!("stop")]);
    assert_eq!(json_lines(&mut folder.command(&ending))[0]["finish_reason"], "length");

    folder.write("generation_config.json", json!({"eos_token_id": 1}).to_string());
    let is_hinted = || {
        String::from_utf8(folder.command(&ending).output().unwrap().stderr)
            .unwrap()
            .contains("--chat")
    };
    assert!(is_hinted());
    write_template(&folder, json!(null));
    assert!(!is_hinted());
}

#[test]
fn a_conversation_feeds_only_what_is_new_and_gets_the_bits_of_a_fresh_start() {
    let folder = folder();
    // Like Qwen3's, which drops the thoughts of earlier turns, this one rewrites the past.
    let rewriting =
        TEMPLATE.replace("m.content.strip()", "m.content if loop.last else m.content[1:]");
    let long = "b".repeat(400);
    for (template, first, cached) in [
        (TEMPLATE, "hi", 9),
        (&rewriting, "hhi", 3),
        (&rewriting, &long, 401),
        (&rewriting, &format!("c{long}"), 0),
    ] {
        write_template(&folder, json!(template));
        let mut chat = piped(&folder, "chat", format!("\u{FEFF}{first}\r\n\r\nfig"));
        let turns = json_lines(chat.args(["--max-tokens", "4"]).args(letters_only()));
        assert_eq!(turns.len(), 2);
        assert_eq!([&turns[0]["cached_tokens"], &turns[1]["cached_tokens"]], [0, cached]);
        let whole = spelt(&turns[1]["prompt_ids"]).replace('|', "");
        let reply = &turns[0]["text"].as_str().unwrap()[1..];
        assert!(whole.ends_with(&format!("{reply}<e>[u]fig<e>a")), "{whole}");

        let mut fresh = folder.command(&["generate", &whole["<s>".len()..], "--max-tokens", "4"]);
        let fresh = &json_lines(fresh.args(letters_only()))[0];
        for key in ["prompt_ids", "first_top_logits", "ids"] {
            assert_eq!(turns[1][key], fresh[key], "{key}");
        }
    }
}

#[test]
fn a_stop_text_ends_the_text_across_tokens() {
    let folder = folder();
    let run = |flags: &[&str]| {
        let mut command =
            folder.command(&["generate", "a", "--max-tokens", "9", "--presence-penalty", "999"]);
        json_lines(command.args(letters_only()).args(flags)).remove(0)
    };
    let plain = run(&[]);
    let text = plain["text"].as_str().unwrap();
    assert_eq!(std::collections::HashSet::<char>::from_iter(text.chars()).len(), 9);

    let stopped = run(&["--stop", &text[3..6], "--stop", &format!("{}-", &text[1..3])]);
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], [&text[..3], "stop"]);
    assert_eq!(stopped["ids"].as_array().unwrap().len(), 6);
    let unfinished = run(&["--stop", &format!("{}-", &text[7..])]);
    assert_eq!([&unfinished["text"], &unfinished["finish_reason"]], [text, "length"]);
    assert_eq!(run(&["--min-p", "1"])["text"], text);
    folder.write("generation_config.json", json!({"stop_strings": text[3..6]}).to_string());
    assert_eq!(run(&[])["text"], text[..3]);

    assert_refused(&mut folder.command(&["generate", "a", "--stop", ""]), "--stop is empty");
    assert_refused(&mut folder.command(&["generate", "a", "--logit-bias", "26=1"]), "token 26");
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let folder = folder();
    let small = json!({"model_type": "gemma2", "max_position_embeddings": 64});
    folder.write("config.json", families::config(small).to_string());
    let lines = ["b", "c", "d", "f", "g", "h", "i"].map(|letter| letter.repeat(5));
    let chat = || {
        let mut chat = piped(&folder, "chat", lines.join("\n"));
        chat.args(["--system", "7", "--max-tokens", "4"]).args(letters_only());
        chat
    };
    let turns = json_lines(&mut chat());
    let prompts =
        Vec::from_iter(turns.iter().map(|turn| spelt(&turn["prompt_ids"]).replace('|', "")));
    for ((turn, prompt), line) in turns.iter().zip(&prompts).zip(&lines) {
        assert!(prompt.starts_with("<s>s7<e>[u]") && prompt.ends_with(&format!("[u]{line}<e>a")));
        assert_eq!(turn["ids"].as_array().unwrap().len(), 4);
    }
    let counts = Vec::from_iter(prompts.iter().map(|prompt| prompt.matches("[u]").count()));
    assert_eq!(counts, [1, 2, 3, 4, 2, 3, 4]);
    let notes = String::from_utf8(chat().output().unwrap().stderr).unwrap();
    assert_eq!(notes.matches("dropping the oldest 3 of 4").count(), 1, "{notes}");
}
