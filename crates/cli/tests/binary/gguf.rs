//! GGUF files, against the safetensors folder of the same model.

use std::process::Command;

use serde_json::{Value, json};
use tilewise_primitives::{BlockFormat, quantize_blocks};
use tilewise_testkit::{GgufWriter, assert_close};

use crate::folder::{Folder, VOCABULARY, values, with};
use crate::{assert_refused, json_lines, tilewise};

const HIDDEN: usize = 256;
const HEAD: usize = 64;

/// Each tensor's name in GGUF and in transformers, and its shape.
const TENSORS: [(&str, &str, &[usize]); 11] = [
    ("token_embd", "model.embed_tokens", &[VOCABULARY, HIDDEN]),
    ("output_norm", "model.norm", &[HIDDEN]),
    ("blk.0.attn_norm", "model.layers.0.input_layernorm", &[HIDDEN]),
    ("blk.0.attn_q", "model.layers.0.self_attn.q_proj", &[HIDDEN, HIDDEN]),
    ("blk.0.attn_k", "model.layers.0.self_attn.k_proj", &[2 * HEAD, HIDDEN]),
    ("blk.0.attn_v", "model.layers.0.self_attn.v_proj", &[2 * HEAD, HIDDEN]),
    ("blk.0.attn_output", "model.layers.0.self_attn.o_proj", &[HIDDEN, HIDDEN]),
    ("blk.0.ffn_norm", "model.layers.0.post_attention_layernorm", &[HIDDEN]),
    ("blk.0.ffn_gate", "model.layers.0.mlp.gate_proj", &[96, HIDDEN]),
    ("blk.0.ffn_up", "model.layers.0.mlp.up_proj", &[96, HIDDEN]),
    ("blk.0.ffn_down", "model.layers.0.mlp.down_proj", &[HIDDEN, 96]),
];

fn folder(changes: Value) -> Folder {
    let config = json!({"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": 96,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1,
        "vocab_size": VOCABULARY, "rope_theta": 500, "tie_word_embeddings": true});
    let shapes = TENSORS.map(|(_, name, shape)| (format!("{name}.weight"), shape.to_vec()));
    Folder::new(&with(config, changes), &shapes.into())
}

fn metadata(changes: Value) -> Value {
    let plain = json!({"general.architecture": "llama", "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": 96, "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2, "llama.block_count": 1, "llama.context_length": 64,
        "llama.rope.freq_base": 500.0, "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": [],
        "tokenizer.ggml.tokens": Vec::from_iter(('a'..='z').map(String::from))});
    with(plain, changes)
}

type Formats = fn(&str) -> Option<BlockFormat>;

pub(crate) fn plain_file() -> Vec<u8> {
    writer(json!({}), 0..TENSORS.len(), |_| None).finish()
}

/// Some of the tensors, as llama.cpp's converter orders their rows, with matrices in `formats`.
fn writer(changes: Value, tensors: std::ops::Range<usize>, formats: Formats) -> GgufWriter {
    let mut file = GgufWriter::new(metadata(changes));
    for &(name, original, shape) in &TENSORS[tensors] {
        let mut weights = values(&format!("{original}.weight"), shape.iter().product());
        if name.ends_with("attn_q") || name.ends_with("attn_k") {
            let source = |row: usize| row / HEAD * HEAD + row % HEAD / 2 + row % 2 * HEAD / 2;
            let rows = (0..shape[0]).flat_map(|row| &weights[source(row) * HIDDEN..][..HIDDEN]);
            weights = rows.copied().collect();
        }
        let name = format!("{name}.weight");
        let Some(format) = formats(&name).filter(|_| shape.len() == 2) else {
            file.tensor(&name, shape, 0, &float_bytes(&weights));
            continue;
        };
        let mut blocks = vec![0; format.size_bytes(weights.len()).unwrap()];
        quantize_blocks(format, &weights, &mut blocks).unwrap();
        let number = match format {
            BlockFormat::Q4_0 => 2,
            BlockFormat::Q8_0 => 8,
            _ => 12,
        };
        file.tensor(&name, shape, number, &blocks);
    }
    file
}

pub(crate) fn whole(changes: Value) -> GgufWriter {
    writer(changes, 0..TENSORS.len(), |_| None)
}

fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn generate(folder: &Folder, file: &str) -> Command {
    let mut command = tilewise(&["generate", "quickfox", "--kv", "f32", "--max-tokens", "4"]);
    command.arg("--model").arg(folder.path(file));
    command
}

fn logits(command: &mut Command) -> Vec<f64> {
    serde_json::from_value(json_lines(command)[0]["first_top_logits"].clone()).unwrap()
}

fn logits_of_file(folder: &Folder, file: GgufWriter, flags: &[&str]) -> Vec<f64> {
    folder.write("model.gguf", file.finish());
    logits(generate(folder, "model.gguf").args(flags))
}

fn logits_of_folder(folder: &Folder, flags: &[&str]) -> Vec<f64> {
    logits(folder.command(&["generate", "q u i c k f o x", "--kv", "f32"]).args(flags))
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64], tolerance: f64) {
    assert_close(&Vec::from_iter(got.iter().map(|&x| x as f32)), want, tolerance);
}

#[test]
fn a_file_gives_the_result_of_its_folder() {
    let plain = folder(json!({}));
    let want = logits_of_folder(&plain, &[]);
    let got = logits_of_file(&plain, whole(json!({})), &[]);
    assert_near(&got, &want, 1e-4);
    assert_eq!(logits_of_file(&plain, whole(json!({"general.alignment": 4096})), &[]), got);

    let mut untied = whole(json!({}));
    let doubled =
        values("model.embed_tokens.weight", VOCABULARY * HIDDEN).into_iter().map(|x| 2.0 * x);
    untied.tensor(
        "output.weight",
        &[VOCABULARY, HIDDEN],
        0,
        &float_bytes(&Vec::from_iter(doubled)),
    );
    // The bits are equal, but reading JSON may move the last of an `f64`.
    assert_near(
        &logits_of_file(&plain, untied, &[]),
        &Vec::from_iter(got.iter().map(|x| 2.0 * x)),
        1e-15,
    );

    let scaled =
        logits_of_folder(&folder(json!({"rope_scaling": {"type": "linear", "factor": 4}})), &[]);
    assert!((scaled[0] - want[0]).abs() > 1e-2);
    let mut divided = whole(json!({}));
    divided.tensor("rope_freqs.weight", &[HEAD / 2], 0, &float_bytes(&[4.0; HEAD / 2]));
    for file in [divided, whole(json!({"llama.rope.scaling.factor": 4.0}))] {
        assert_near(&logits_of_file(&plain, file, &[]), &scaled, 1e-4);
    }
}

#[test]
fn keys_that_llama_cpp_ignores_change_nothing() {
    let folder = folder(json!({}));
    let yarn = json!({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0});
    let ignored = json!({"llama.rope.scaling.yarn_attn_factor": 1.5, "llama.rope.scaling.yarn_beta_fast": 8.0,
        "llama.attention.sliding_window": 2, "llama.final_logit_softcapping": 0.5, "general.new": "a",
        "quantize.imatrix.file": "b", "tokenizer.ggml.normalizer.nfc": true});
    let want = logits_of_file(&folder, whole(yarn.clone()), &[]);
    assert_eq!(logits_of_file(&folder, whole(with(yarn, ignored)), &[]), want);
}

#[test]
fn a_prompt_may_take_the_positions_that_scaling_adds() {
    for kind in ["yarn", "linear"] {
        let of_folder = |positions: usize, factor: f64| {
            let scaling =
                json!({"type": kind, "factor": factor, "original_max_position_embeddings": 4});
            folder(json!({"max_position_embeddings": positions, "rope_scaling": scaling}))
        };
        let want = logits_of_folder(&of_folder(64, 2.0), &[]);
        assert_eq!(logits_of_folder(&of_folder(4, 2.0), &[]), want);
        let too_short = of_folder(4, 1.5);
        assert_refused(&mut too_short.command(&["generate", "q u i c k f o x"]), "at most 6");

        let keys = json!({"llama.context_length": 4, "llama.rope.scaling.type": kind, "llama.rope.scaling.factor": 2.0});
        assert_near(&logits_of_file(&too_short, whole(keys), &[]), &want, 1e-4);
    }
}

#[test]
fn fused_queries_keys_and_values_give_the_result_of_separate_ones() {
    let folder = folder(json!({}));
    let run = |is_fused: bool| {
        let mut file = writer(json!({}), 0..3, |_| None);
        for &(name, _, shape) in &TENSORS[6..] {
            let weights = float_bytes(&values(name, shape.iter().product()));
            file.tensor(&format!("{name}.weight"), shape, 0, &weights);
        }
        let parts = [("q", HIDDEN), ("k", 2 * HEAD), ("v", 2 * HEAD)];
        let parts = if is_fused { &[("qkv", HIDDEN + 4 * HEAD)] } else { &parts[..] };
        let [weights, biases] = [2 * HIDDEN * HIDDEN, 2 * HIDDEN].map(|len| values("qkv", len));
        let mut blocks = vec![0; BlockFormat::Q8_0.size_bytes(weights.len()).unwrap()];
        quantize_blocks(BlockFormat::Q8_0, &weights, &mut blocks).unwrap();
        let (mut blocks, mut biases) = (&blocks[..], &biases[..]);
        for &(name, rows) in parts {
            let own = blocks.split_off(..rows * HIDDEN / 32 * 34).unwrap();
            file.tensor(&format!("blk.0.attn_{name}.weight"), &[rows, HIDDEN], 8, own);
            let own = float_bytes(biases.split_off(..rows).unwrap());
            file.tensor(&format!("blk.0.attn_{name}.bias"), &[rows], 0, &own);
        }
        logits_of_file(&folder, file, &[])
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn a_suppressed_token_is_never_chosen() {
    let folder = folder(json!({}));
    let ids = |changes| {
        folder.write("model.gguf", whole(changes).finish());
        json_lines(&mut generate(&folder, "model.gguf"))[0]["ids"].as_array().unwrap().clone()
    };
    let first = ids(json!({})).remove(0);
    let without = ids(json!({"tokenizer.ggml.suppress_tokens": [first]}));
    assert!(without.len() == 4 && !without.contains(&first), "{without:?}");
}

#[test]
fn quantising_on_load_gives_the_result_of_a_quantised_file() {
    let folder = folder(json!({}));
    let as_q4_k: Formats = |name| match name {
        "token_embd.weight" => Some(BlockFormat::Q8_0),
        "blk.0.ffn_down.weight" => Some(BlockFormat::Q4_0),
        _ => Some(BlockFormat::Q4_K),
    };
    let as_q8_0: Formats = |_| Some(BlockFormat::Q8_0);
    for (name, formats) in [("q4_k", as_q4_k), ("q8_0", as_q8_0)] {
        let file = || writer(json!({}), 0..TENSORS.len(), formats);
        let exact = logits_of_file(&folder, file(), &["--activations", "f32"]);
        assert_near(
            &exact,
            &logits_of_folder(&folder, &["--weights", name, "--activations", "f32"]),
            1e-4,
        );
        let rounded = logits_of_file(&folder, file(), &[]);
        assert_ne!(rounded, exact);
        assert_eq!(logits_of_file(&folder, whole(json!({})), &["--weights", name]), rounded);
    }
}

#[test]
fn fused_layers_may_differ_in_format_and_have_the_same_bits_in_any_chunks() {
    let folder = folder(json!({}));
    let mixed: Formats = |name| match name {
        "blk.0.attn_q.weight" | "blk.0.ffn_up.weight" => None,
        "blk.0.attn_k.weight" => Some(BlockFormat::Q4_K),
        _ => Some(BlockFormat::Q8_0),
    };
    let run = |flags| logits_of_file(&folder, writer(json!({}), 0..TENSORS.len(), mixed), flags);
    assert_eq!(run(&[]), run(&["--chunk", "3", "--threads", "3"]));
    assert_near(&run(&[]), &run(&["--activations", "f32"]), 0.05);
}

#[test]
fn shards_load_from_a_folder_and_from_the_hubs_cache() {
    let folder = folder(json!({}));
    let want = logits_of_file(&folder, whole(json!({})), &[]);
    let repository = "hub/models--owner--name";
    let snapshot = format!("{repository}/snapshots/{}/q", "a".repeat(40));
    std::fs::create_dir_all(folder.path(&snapshot)).unwrap();
    std::fs::create_dir_all(folder.path(&format!("{repository}/refs"))).unwrap();
    folder.write(&format!("{repository}/refs/main"), "a".repeat(40));
    let shard = |number: usize| format!("{snapshot}/m-0000{number}-of-00002.gguf");
    for (index, tensors) in [0..4, 4..TENSORS.len()].into_iter().enumerate() {
        let file = writer(
            json!({"split.no": index, "split.count": 2, "split.tensors.count": TENSORS.len()}),
            tensors,
            |_| None,
        );
        folder.write(&shard(index + 1), file.finish());
    }
    assert_eq!(logits(&mut generate(&folder, &shard(1))), want);
    assert_eq!(logits(&mut generate(&folder, &shard(2))), want);
    let mut by_id = tilewise(&["generate", "quickfox", "--kv", "f32", "--model"]);
    by_id.arg("owner/name/q/m-00001-of-00002.gguf");
    assert_eq!(
        logits(by_id.env("HF_HUB_CACHE", folder.path("hub")).env("HF_HUB_OFFLINE", "1")),
        want
    );

    let claims_more =
        json!({"split.no": 0, "split.count": 2, "split.tensors.count": TENSORS.len() + 1});
    folder.write(&shard(1), writer(claims_more, 0..4, |_| None).finish());
    assert_refused(&mut generate(&folder, &shard(1)), "split.tensors.count is 12");
    std::fs::copy(folder.path(&shard(1)), folder.path(&shard(2))).unwrap();
    assert_refused(&mut generate(&folder, &shard(1)), "is not shard 2 of 2");
    std::fs::remove_file(folder.path(&shard(2))).unwrap();
    assert_refused(&mut generate(&folder, &shard(1)), "has no m-00002-of-00002.gguf");
}

#[test]
fn bad_files_are_refused_by_their_cause() {
    let folder = folder(json!({}));
    let refuses = |bytes: Vec<u8>, cause: &str| {
        folder.write("bad.gguf", bytes);
        assert_refused(&mut generate(&folder, "bad.gguf"), cause);
    };
    for (key, value) in [
        ("general.architecture", json!("mamba")),
        ("general.alignment", json!(24)),
        ("llama.expert_count", json!(8)),
        ("llama.rope.scaling.type", json!("longrope")),
        ("prism.hadamard.version", json!(1)),
        ("llama.some_new_scale", json!(2.0)),
        ("tokenizer.ggml.some_new_rule", json!(true)),
        ("llama.block_count", json!(null)),
        ("tokenizer.ggml.model", json!("t5")),
        ("tokenizer.ggml.pre", json!("deepseek-v3")),
        ("tokenizer.ggml.pre", json!(null)),
        ("tokenizer.ggml.merges", json!(["a bc"])),
        ("tokenizer.ggml.token_type", json!([1])),
    ] {
        refuses(whole(json!({key: value})).finish(), key);
    }
    refuses(
        whole(json!({"llama.feed_forward_length": 64})).finish(),
        "the metadata implies [64, 256]",
    );
    refuses(whole(json!({"deep": [[[[[1]]]]]})).finish(), "nested more than 4 deep");
    for (name, shape, kind, cause) in [
        ("blk.0.attn_q_norm.weight", 8, 0, "blk.0.attn_q_norm.weight, which is not implemented"),
        ("output_norm.weight", 8, 0, "two tensors named output_norm.weight"),
        ("extra", 256, 16, "holds IQ2_XXS"),
        ("extra", 8, 99, "unknown type 99"),
        ("extra", 33, 2, "blocks of 32"),
        ("extra", usize::MAX / 2, 0, "overflows"),
    ] {
        let mut file = whole(json!({}));
        file.tensor(name, &[shape], kind, &[0; 32]);
        refuses(file.finish(), cause);
    }
    let mut overlapping = GgufWriter::new(metadata(json!({})));
    overlapping.tensor("first", &[16], 0, &[0; 32]);
    overlapping.tensor("second", &[16], 0, &[0; 64]);
    refuses(overlapping.finish(), r#""first" and "second" overlap"#);

    let good = whole(json!({})).finish();
    let patched =
        |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    refuses(good[..good.len() - 1].to_vec(), "truncated");
    refuses(patched(0, b"<htm"), "not a GGUF file");
    refuses(patched(4, &[0, 0, 0, 3]), "big-endian");
    refuses(patched(4, &[1]), "version is 1");
    refuses(patched(12, &[1]), "tensors, but the limit is 65536");
    refuses(patched(28, &[1]), "bytes of text, but the limit");
    assert_refused(&mut generate(&folder, "absent.gguf"), "neither a file nor");

    folder.write("q.gguf", writer(json!({}), 0..1, |_| Some(BlockFormat::Q8_0)).finish());
    assert_refused(generate(&folder, "q.gguf").args(["--weights", "q4_0"]), "already Q8_0");
    assert_refused(tilewise(&["embed", "a", "--model"]).arg(folder.path("q.gguf")), "GGUF");
}

fn tokens(vocabulary: &[&str], changes: Value, text: &str) -> Vec<String> {
    let folder = folder(json!({}));
    let metadata = with(metadata(json!({"tokenizer.ggml.tokens": vocabulary})), changes);
    folder.write("vocabulary.gguf", GgufWriter::new(metadata).finish());
    let mut command = tilewise(&["tokenize", text, "--model"]);
    let ids = json_lines(command.arg(folder.path("vocabulary.gguf")))[0]["ids"].clone();
    let ids: Vec<usize> = serde_json::from_value(ids).unwrap();
    ids.into_iter().map(|id| vocabulary[id].to_owned()).collect()
}

#[test]
fn each_split_cuts_numbers_and_contractions_its_own_way() {
    let vocabulary = ["1", "11", "1111", "111", "'", "S", "'S", "Ġ", "Ġ1"];
    let merges = ["1 1", "11 11", "' S", "Ġ 1"];
    for (split, want) in [
        ("gpt-2", "1111 ' S Ġ1"),
        ("starcoder", "1 1 1 1 ' S Ġ 1"),
        ("smollm", "1 1 1 1 ' S Ġ 1"),
        ("qwen2", "1 1 1 1 'S Ġ 1"),
        ("llama-bpe", "111 1 'S Ġ 1"),
        ("deepseek-r1-qwen", "1 1 1 1 'S Ġ 1"),
        ("llama3", "111 1 'S Ġ 1"),
        ("falcon3", "111 1 'S Ġ 1"),
        ("dbrx", "11 1 1 'S Ġ 1"),
        ("tekken", "1 1 1 1 'S Ġ 1"),
    ] {
        let changes = json!({"tokenizer.ggml.pre": split, "tokenizer.ggml.merges": merges, "tokenizer.ggml.bos_token_id": 0});
        assert_eq!(tokens(&vocabulary, changes, "1111'S 1").join(" "), want, "{split}");
    }
}

#[test]
fn tekken_cuts_words_where_the_case_changes() {
    let changes = json!({"tokenizer.ggml.pre": "tekken", "tokenizer.ggml.bos_token_id": 0});
    let vocabulary = ["a", "B", "c", "Bc", "BBc", "aBc", "aBcBBc"];
    assert_eq!(tokens(&vocabulary, changes, "aBcBBc"), ["a", "Bc", "BBc"]);
}

#[test]
fn sentencepiece_joins_by_score_and_then_from_the_left() {
    let vocabulary = ["<unk>", "<s>", "▁", "a", "b", "ab", "ba", "aa", "<0xC3>", "<0xA9>"];
    let changes = json!({"tokenizer.ggml.model": "llama", "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, 0.0, -2.0, -1.0, -2.0, 0.0, 0.0],
        "tokenizer.ggml.token_type": [2, 3, 1, 1, 1, 1, 1, 1, 6, 6]});
    let got = tokens(&vocabulary, changes, "aba aab<s>éz");
    assert_eq!(got.join(" "), "▁ a ba ▁ aa b <s> ▁ <0xC3> <0xA9> <unk>");
}
