//! Each family of decoders, against transformers and against its own GGUF file.

use safetensors::Dtype;
use serde_json::{Value, json};
use tilewise_testkit::{GgufWriter, assert_close};

use crate::folder::{Folder, Shapes, VOCABULARY, values, with};
use crate::generate::{PROMPT, result};
use crate::{assert_refused, json_lines, tilewise};

const HIDDEN: usize = 32;
const LAYERS: usize = 2;
const EXPERTS: usize = 5;

/// Every tensor of a layer that any family has. A model reads only its own.
const LAYER: [(&str, &[usize]); 17] = [
    ("input_layernorm.weight", &[HIDDEN]),
    ("post_attention_layernorm.weight", &[HIDDEN]),
    ("pre_feedforward_layernorm.weight", &[HIDDEN]),
    ("post_feedforward_layernorm.weight", &[HIDDEN]),
    ("self_attn.q_proj.weight", &[64, HIDDEN]),
    ("self_attn.k_proj.weight", &[32, HIDDEN]),
    ("self_attn.v_proj.weight", &[32, HIDDEN]),
    ("self_attn.q_proj.bias", &[64]),
    ("self_attn.k_proj.bias", &[32]),
    ("self_attn.v_proj.bias", &[32]),
    ("self_attn.q_norm.weight", &[16]),
    ("self_attn.k_norm.weight", &[16]),
    ("self_attn.o_proj.weight", &[HIDDEN, 64]),
    ("mlp.gate.weight", &[EXPERTS, HIDDEN]),
    ("mlp.gate_proj.weight", &[32, HIDDEN]),
    ("mlp.up_proj.weight", &[32, HIDDEN]),
    ("mlp.down_proj.weight", &[HIDDEN, 32]),
];

fn shapes() -> Shapes {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
        ("model.norm.weight".to_owned(), vec![HIDDEN]),
    ];
    for layer in 0..LAYERS {
        for (name, shape) in LAYER {
            let name = format!("model.layers.{layer}.{name}");
            if name.contains("mlp") && name.contains("_proj") {
                let of_expert = |expert| name.replace("mlp", &format!("mlp.experts.{expert}"));
                shapes.extend((0..EXPERTS).map(|expert| (of_expert(expert), shape.to_vec())));
            }
            shapes.push((name, shape.to_vec()));
        }
    }
    shapes
}

pub(crate) fn config(changes: Value) -> Value {
    let sizes = json!({"hidden_size": HIDDEN, "intermediate_size": 32, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY, "tie_word_embeddings": true, "eos_token_id": null});
    with(sizes, changes)
}

pub(crate) fn folder(changes: Value) -> Folder {
    Folder::new(&config(changes), &shapes())
}

/// A Qwen3.5 whose first layer has linear attention.
pub(crate) fn hybrid() -> Folder {
    let own: [(&str, &[usize]); 10] = [
        ("1.self_attn.q_proj.weight", &[128, HIDDEN]),
        ("0.linear_attn.in_proj_qkv.weight", &[32, HIDDEN]),
        ("0.linear_attn.in_proj_z.weight", &[16, HIDDEN]),
        ("0.linear_attn.in_proj_a.weight", &[2, HIDDEN]),
        ("0.linear_attn.in_proj_b.weight", &[2, HIDDEN]),
        ("0.linear_attn.conv1d.weight", &[32, 1, 4]),
        ("0.linear_attn.A_log", &[2]),
        ("0.linear_attn.dt_bias", &[2]),
        ("0.linear_attn.norm.weight", &[8]),
        ("0.linear_attn.out_proj.weight", &[HIDDEN, 16]),
    ];
    let mut shapes = shapes();
    shapes.retain(|(name, _)| !name.contains("q_proj"));
    shapes.extend(own.map(|(name, shape)| (format!("model.layers.{name}"), shape.to_vec())));
    let sizes = json!({"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8});
    Folder::new(&config(sizes), &shapes)
}

fn logits(folder: &Folder, flags: &[&str]) -> Vec<f32> {
    serde_json::from_value(result(folder, &[&["--kv", "f32"], flags].concat())[2].take()).unwrap()
}

fn mixture(changes: Value) -> Value {
    let plain = json!({"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32});
    with(plain, changes)
}

/// The figures are those of transformers 5.27, in `float32`, on the same folders.
#[test]
fn every_family_matches_transformers_and_has_the_same_bits_in_any_chunks() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64,
        "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": false});
    let cases: [(Value, [f64; 3]); _] = [
        (json!({"model_type": "mistral", "sliding_window": 4}), [0.864_206, 0.500_999, 0.487_809]),
        (
            json!({"model_type": "mistral", "sliding_window": null}),
            [0.798_985, 0.737_700, 0.585_935],
        ),
        (json!({"model_type": "qwen2", "sliding_window": 4}), [0.578_256, 0.560_202, 0.480_061]),
        (
            json!({"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": true, "max_window_layers": 1}),
            [0.637_854, 0.576_077, 0.485_862],
        ),
        (json!({"model_type": "qwen3", "rope_scaling": yarn}), [0.739_618, 0.653_381, 0.619_024]),
        (mixture(json!({"norm_topk_prob": true})), [0.788_573, 0.572_504, 0.452_827]),
        (mixture(json!({"mlp_only_layers": [1]})), [0.574_746, 0.484_967, 0.427_817]),
        (mixture(json!({"decoder_sparse_step": 2})), [0.813_685, 0.719_058, 0.653_988]),
        (
            json!({"model_type": "gemma2", "sliding_window": 4, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0}),
            [6.508_120, 4.281_860, 3.858_428],
        ),
        (
            json!({"model_type": "gemma2", "final_logit_softcapping": null}),
            [6.804_319, 5.617_771, 4.122_112],
        ),
        (
            json!({"model_type": "gemma3_text", "sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9,
            "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
            [5.710_129, 3.435_518, 2.953_280],
        ),
    ];
    for (changes, want) in cases {
        let folder = folder(changes);
        let got = logits(&folder, &[]);
        assert_close(&got[..3], &want, 1e-5);
        assert_eq!(logits(&folder, &["--chunk", "2", "--threads", "3"]), got);
    }
}

#[test]
fn a_gemma_that_also_takes_images_runs_its_text_half() {
    let text = json!({"model_type": "gemma3_text", "sliding_window": 4});
    let folder = folder(text.clone());
    let want = logits(&folder, &[]);
    let outer = json!({"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3",
        "text_config": config(text), "vision_config": {}});
    folder.write("config.json", outer.to_string());
    for prefix in ["language_model.model.", "model.language_model.", "language_model."] {
        let renamed =
            shapes().into_iter().map(|(name, shape)| (name.replacen("model.", prefix, 1), shape));
        let values = |name: &str, len| values(&name.replacen(prefix, "model.", 1), len);
        folder.write_values("model.safetensors", &Vec::from_iter(renamed), Dtype::BF16, values);
        assert_eq!(logits(&folder, &[]), want);
    }
}

#[test]
fn fused_experts_give_the_result_of_separate_ones() {
    let folder = folder(mixture(json!({})));
    let want = logits(&folder, &[]);
    let mut fused = shapes();
    fused.retain(|(name, _)| !name.contains("experts"));
    for layer in 0..LAYERS {
        let name = |name| format!("model.layers.{layer}.mlp.experts.{name}");
        fused.push((name("gate_up_proj"), vec![EXPERTS, 2 * 32, HIDDEN]));
        fused.push((name("down_proj"), vec![EXPERTS, HIDDEN, 32]));
    }
    folder.write_values("model.safetensors", &fused, Dtype::BF16, |name, len| {
        let Some((layer, kind)) = name.split_once("experts.") else { return values(name, len) };
        let parts = if kind == "down_proj" { &["down"][..] } else { &["gate", "up"] };
        let names = (0..EXPERTS).flat_map(|expert| {
            parts.iter().map(move |part| format!("{layer}experts.{expert}.{part}_proj.weight"))
        });
        names.flat_map(|name| values(&name, 32 * HIDDEN)).collect()
    });
    assert_eq!(logits(&folder, &[]), want);
}

/// The logits from the file that llama.cpp's converter would make of these tensors of each layer.
fn logits_of_gguf(architecture: &str, keys: Value, tensors: &[(&str, &str)]) -> Vec<f32> {
    let sizes = json!({"embedding_length": HIDDEN, "feed_forward_length": 32, "block_count": LAYERS,
        "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 16,
        "context_length": 64, "attention.layer_norm_rms_epsilon": 1e-6});
    let keys = with(sizes, keys);
    let keys = keys.as_object().unwrap().iter();
    let keys =
        Value::from_iter(keys.map(|(key, value)| (format!("{architecture}.{key}"), value.clone())));
    let mut file = GgufWriter::new(with(
        keys,
        json!({"general.architecture": architecture,
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": [],
        "tokenizer.ggml.tokens": Vec::from_iter(('a'..='z').map(String::from))}),
    ));

    let mut add = |name: String, original: String| {
        let is_stacked = original.contains('*');
        let parts = (0..if is_stacked { EXPERTS } else { 1 })
            .map(|expert| original.replace('*', &expert.to_string()) + ".weight");
        let parts = Vec::from_iter(parts);
        let mut shape = shapes().into_iter().find(|(name, _)| *name == parts[0]).unwrap().1;
        let len = shape.iter().product();
        shape.splice(..0, is_stacked.then_some(EXPERTS));
        let offset = f32::from(architecture.starts_with("gemma") && name.ends_with("norm"));
        let weights = parts.iter().flat_map(|part| values(part, len));
        let bytes = Vec::from_iter(weights.flat_map(|x| (x + offset).to_le_bytes()));
        file.tensor(&format!("{name}.weight"), &shape, 0, &bytes);
    };
    add("token_embd".into(), "model.embed_tokens".into());
    add("output_norm".into(), "model.norm".into());
    let attention = [
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_output", "self_attn.o_proj"),
    ];
    for layer in 0..LAYERS {
        for (name, original) in attention.iter().chain(tensors) {
            add(format!("blk.{layer}.{name}"), format!("model.layers.{layer}.{original}"));
        }
    }
    let folder = folder(json!({}));
    folder.write("model.gguf", file.finish());
    let mut command =
        tilewise(&["generate", "thequickfox", "--kv", "f32", "--max-tokens", "1", "--model"]);
    let report = &mut json_lines(command.arg(folder.path("model.gguf")))[0];
    serde_json::from_value(report["first_top_logits"].take()).unwrap()
}

#[test]
fn a_gguf_file_gives_the_result_of_its_folder() {
    let head_norms = [("attn_q_norm", "self_attn.q_norm"), ("attn_k_norm", "self_attn.k_norm")];
    let gemma = [
        ("post_attention_norm", "post_attention_layernorm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ];
    let experts = [
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate_inp", "mlp.gate"),
        ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
        ("ffn_up_exps", "mlp.experts.*.up_proj"),
        ("ffn_down_exps", "mlp.experts.*.down_proj"),
    ];
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16});
    for (changes, architecture, keys, tensors) in [
        (
            json!({"model_type": "gemma2", "sliding_window": 4, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0}),
            "gemma2",
            json!({"attention.sliding_window": 4, "attn_logit_softcapping": 2.0}),
            gemma.to_vec(),
        ),
        (
            json!({"model_type": "gemma3_text", "sliding_window": 4, "query_pre_attn_scalar": 16,
                "layer_types": ["full_attention", "sliding_attention"], "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
            "gemma3",
            json!({"attention.sliding_window": 4, "attention.sliding_window_pattern": [false, true],
                "rope.freq_base": 1e6, "rope.scaling.factor": 8.0}),
            [&gemma[..], &head_norms].concat(),
        ),
        (
            mixture(json!({"norm_topk_prob": true, "rope_scaling": yarn})),
            "qwen3moe",
            json!({"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 32,
                "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}),
            [&experts[..], &head_norms].concat(),
        ),
    ] {
        assert_eq!(logits_of_gguf(architecture, keys, &tensors), logits(&folder(changes), &[]));
    }
}

#[test]
fn experts_are_quantised_like_other_weights() {
    let folder = folder(mixture(json!({})));
    let exact = logits(&folder, &[])[0];
    for flags in [["--weights", "int8"], ["--weights", "q8_0"], ["--activations", "bf16"]] {
        let difference = logits(&folder, &flags)[0] - exact;
        assert!(difference != 0.0 && difference.abs() < 0.05, "{flags:?}: {difference}");
    }
}

#[test]
fn what_a_family_has_and_we_lack_is_refused_by_name() {
    let folder = folder(json!({}));
    for (model_type, changes, cause) in [
        ("phi3", json!({}), "\"phi3\", which is not implemented"),
        ("qwen3", json!({"architectures": ["Qwen3ForSequenceClassification"]}), "architectures"),
        ("qwen3", json!({"rope_scaling": {"rope_type": "dynamic"}}), "dynamic"),
        (
            "qwen2",
            json!({"layer_types": ["sliding_attention", "full_attention"]}),
            "sliding_window",
        ),
        ("gemma2", json!({"hidden_activation": "relu"}), "hidden_activation"),
        ("gemma2", json!({"layer_types": ["full_attention"]}), "layer_types has 1"),
        (
            "gemma2",
            json!({"layer_types": ["linear_attention", "full_attention"]}),
            "linear_attention",
        ),
        ("gemma2", json!({"final_logit_softcapping": -1}), "final_logit_softcapping"),
        ("gemma2", json!({"sliding_window": 0}), "sliding_window"),
        (
            "gemma3_text",
            json!({"use_bidirectional_attention": true}),
            "use_bidirectional_attention",
        ),
        ("gemma3_text", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("qwen3_moe", json!({"num_experts": 5}), "num_experts_per_tok is 8, but there are 5"),
        ("qwen3_moe", json!({"num_experts": 1 << 20}), "the limit is 65536"),
    ] {
        folder.write(
            "config.json",
            with(config(changes), json!({"model_type": model_type})).to_string(),
        );
        assert_refused(&mut folder.command(&PROMPT), cause);
    }
}
