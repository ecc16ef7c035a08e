use std::net::TcpListener;
use std::process::Stdio;

use safetensors::Dtype;
use serde_json::{Value, json};
use tilewise_testkit::assert_close;

use crate::folder::{Folder, Shapes, VOCABULARY, with};
use crate::{assert_refused, json_lines, tilewise};

pub(crate) const PROMPT: [&str; 4] = ["generate", "t h e q u i c k f o x", "--max-tokens", "12"];

pub(crate) fn config() -> Value {
    json!({"model_type": "llama", "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_hidden_layers": 1, "vocab_size": VOCABULARY, "rope_theta": 500})
}

pub(crate) fn shapes() -> Shapes {
    let layer = [
        ("self_attn.q_proj", vec![32, 32]),
        ("self_attn.k_proj", vec![16, 32]),
        ("self_attn.v_proj", vec![16, 32]),
        ("self_attn.o_proj", vec![32, 32]),
        ("mlp.gate_proj", vec![40, 32]),
        ("mlp.up_proj", vec![40, 32]),
        ("mlp.down_proj", vec![32, 40]),
        ("input_layernorm", vec![32]),
        ("post_attention_layernorm", vec![32]),
    ];
    let rest = [
        ("model.embed_tokens", vec![VOCABULARY, 32]),
        ("model.norm", vec![32]),
        ("lm_head", vec![VOCABULARY, 32]),
    ];
    let layer = layer.map(|(name, shape)| (format!("model.layers.0.{name}.weight"), shape));
    layer.into_iter().chain(rest.map(|(name, shape)| (format!("{name}.weight"), shape))).collect()
}

/// The tokens, the text and the logits.
pub(crate) fn result(folder: &Folder, flags: &[&str]) -> [Value; 3] {
    let report = &json_lines(folder.command(&PROMPT).args(flags))[0];
    assert_eq!(report["prompt_ids"].as_array().unwrap().len(), 11);
    ["ids", "text", "first_top_logits"].map(|key| report[key].clone())
}

#[test]
fn folders_as_people_have_them_give_the_same_result() {
    let folder = Folder::new(&config(), &shapes());
    let clean = result(&folder, &[]);
    let configs = [
        format!("\u{FEFF}{:#}", config()).replace('\n', "\r\n"),
        with(config(), json!({"head_dim": null, "rope_scaling": null, "eos_token_id": [98, 99], "attention_dropout": 0.5, "new": {}})).to_string(),
        with(config(), json!({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}})).to_string(),
        with(config(), json!({"rope_scaling": {"type": "linear", "factor": 1}})).to_string(),
    ];
    for config in configs {
        folder.write("config.json", config);
        assert_eq!(result(&folder, &[]), clean);
    }
    for dtype in [Dtype::F32, Dtype::F16] {
        folder.write_weights("model.safetensors", &shapes(), dtype);
        assert_eq!(result(&folder, &[]), clean);
    }

    std::fs::remove_file(folder.path("model.safetensors")).unwrap();
    folder.write_weights("first.safetensors", &shapes()[..2], Dtype::F16);
    folder.write_weights("second.safetensors", &shapes()[2..], Dtype::BF16);
    folder.write(
        "model.safetensors.index.json",
        json!({"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}).to_string(),
    );
    assert_eq!(result(&folder, &[]), clean);
}

/// The figures are those of transformers 5.27, in `float32`, on the same folder.
#[test]
fn biases_and_llama_3_scaling_match_transformers() {
    let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
    let config =
        with(config(), json!({"attention_bias": true, "mlp_bias": true, "rope_scaling": scaling}));
    let projections = shapes().into_iter().filter(|(name, _)| name.contains("_proj"));
    let biases = projections.map(|(name, shape)| (name.replace("weight", "bias"), vec![shape[0]]));
    let folder = Folder::new(&config, &shapes().into_iter().chain(biases).collect());
    let logits: Vec<f32> =
        serde_json::from_value(result(&folder, &["--kv", "f32"])[2].take()).unwrap();

    assert_close(&logits, &[0.962_221_1, 0.664_245_2, 0.536_533_5, 0.527_886_2, 0.506_172_3], 1e-6);
}

#[test]
fn flags_do_what_they_say() {
    let folder = Folder::new(&config(), &shapes());
    let greedy = result(&folder, &[]);
    for flags in [["--threads", "7"], ["--chunk", "1"], ["--top-k", "1"], ["--top-p", "0.001"]] {
        assert_eq!(result(&folder, &flags), greedy);
    }
    for flags in [["--kv", "int8"], ["--weights", "int8"], ["--activations", "bf16"]] {
        let difference =
            result(&folder, &flags)[2][0].as_f64().unwrap() - greedy[2][0].as_f64().unwrap();
        assert!(difference != 0.0 && difference.abs() < 0.02, "{difference}");
    }
    let [wide, narrow] = ["auto", "int8"].map(|activations| {
        result(&folder, &["--weights", "int8", "--activations", activations])[2][0]
            .as_f64()
            .unwrap()
    });
    assert!(wide != narrow && (wide - narrow).abs() < 0.02, "{wide} {narrow}");
    let sampled =
        ["1", "1", "2"].map(|seed| result(&folder, &["--temperature", "2", "--seed", seed]));
    assert!(sampled[0] == sampled[1] && sampled[0] != sampled[2]);
    assert_ne!(result(&folder, &["--repetition-penalty", "100"])[0], greedy[0]);
    assert_eq!(
        String::from_utf8(folder.command(&PROMPT).output().unwrap().stdout).unwrap(),
        format!("{}\n", greedy[1].as_str().unwrap())
    );

    folder.write("config.json", with(config(), json!({"max_position_embeddings": 12})).to_string());
    assert_eq!(result(&folder, &[])[0], json!([greedy[0][0], greedy[0][1]]));
    folder.write("generation_config.json", json!({"eos_token_id": [99, greedy[0][0]]}).to_string());
    assert_eq!(result(&folder, &[])[0], json!([greedy[0][0]]));
}

#[test]
fn what_cannot_run_gets_one_clear_message() {
    let folder = Folder::new(&config(), &shapes());
    assert_refused(&mut folder.command(&["generate", ""]), "the prompt is empty");
    assert_refused(folder.command(&PROMPT).args(["--temperature", "-1"]), "temperature is -1");
    for (change, cause) in [
        (json!({"model_type": "gpt2"}), "\"gpt2\", which is not implemented"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"sliding_window": 4}), "sliding_window"),
        (json!({"attention_bias": true}), "no tensor model.layers.0.self_attn.q_proj.bias"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"intermediate_size": 41}), "config.json implies [41, 32]"),
        (json!({"max_position_embeddings": 10}), "the prompt has 11 tokens"),
    ] {
        folder.write("config.json", with(config(), change).to_string());
        assert_refused(&mut folder.command(&PROMPT), cause);
    }

    folder.write("config.json", config().to_string());
    let weights = std::fs::read(folder.path("model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    for (contents, cause) in [
        (&weights[..weights.len() - 1], "truncated"),
        (&weights[..20], "truncated"),
        (&[], "truncated"),
        (pointer, "Git LFS pointer"),
    ] {
        folder.write("model.safetensors", contents);
        assert_refused(&mut folder.command(&PROMPT), cause);
    }
    std::fs::remove_file(folder.path("model.safetensors")).unwrap();
    assert_refused(&mut folder.command(&PROMPT), "has neither model.safetensors");
}

#[test]
fn a_hub_that_cannot_be_reached_gets_one_clear_message() {
    let cache = tempfile::tempdir().unwrap();
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    std::thread::spawn(move || hub.incoming().for_each(drop));
    let mut command = tilewise(&PROMPT);
    command
        .env("HF_HUB_CACHE", cache.path())
        .env("HF_ENDPOINT", endpoint)
        .env("NO_PROXY", "127.0.0.1")
        .env_remove("HF_HUB_OFFLINE");
    assert_refused(&mut command, "cannot fetch config.json");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let folder = Folder::new(&config(), &shapes());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = folder.command(&PROMPT).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}
