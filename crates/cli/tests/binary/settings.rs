//! What a Llama's files say, against what transformers takes them to mean.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::folder::{Folder, values, with};
use crate::generate::{PROMPT, config, result, shapes};
use crate::{assert_refused, json_lines};

fn ids(folder: &Folder, generation: Value, flags: &[&str]) -> Vec<u32> {
    folder.write("generation_config.json", generation.to_string());
    serde_json::from_value(result(folder, flags)[0].take()).unwrap()
}

fn with_config(folder: &Folder, changes: Value) -> [Value; 3] {
    folder.write("config.json", with(config(), changes).to_string());
    result(folder, &[])
}

#[test]
fn the_generation_config_steers_the_tokens() {
    let folder = Folder::new(&config(), &shapes());
    let plain = ids(&folder, json!({}), &[]);
    let of = |generation| ids(&folder, generation, &[]);
    let [first, second, ..] = plain[..] else { panic!() };

    let penalty = json!({"repetition_penalty": 100});
    let penalised = ids(&folder, json!({}), &["--repetition-penalty", "100"]);
    assert!(of(penalty.clone()) == penalised && penalised != plain);
    assert_eq!(ids(&folder, penalty, &["--repetition-penalty", "1"]), plain);

    assert!(!of(json!({"suppress_tokens": [first, 999]})).contains(&first));
    assert_ne!(of(json!({"begin_suppress_tokens": [first]}))[0], first);
    let unspoken = of(json!({"bad_words_ids": [[first, second]]}));
    assert!(unspoken[0] == first && unspoken[1] != second);
    let mut unique = of(json!({"no_repeat_ngram_size": 1}));
    unique.extend("thequickfox".bytes().map(|letter| u32::from(letter - b'a')));
    assert_eq!(std::collections::HashSet::<_>::from_iter(&unique).len(), 23);

    // Every token but one would end the text.
    let stops = json!({"eos_token_id": Vec::from_iter(1..26), "suppress_tokens": []});
    let stopped_after = |least: Value| of(with(stops.clone(), least));
    assert_eq!(stopped_after(json!({"min_new_tokens": 3, "min_length": 99})).len(), 4);
    assert_eq!(stopped_after(json!({"min_length": 13})).len(), 3);

    std::fs::remove_file(folder.path("generation_config.json")).unwrap();
    assert_eq!(with_config(&folder, json!({"repetition_penalty": 100}))[0], json!(penalised));
    assert_eq!(of(json!({})), plain);
}

#[test]
fn what_the_generation_config_says_is_never_passed_over() {
    let folder = Folder::new(&config(), &shapes());
    let write = |generation: Value| folder.write("generation_config.json", generation.to_string());
    write(json!({"max_new_tokens": 3}));
    let limited = json_lines(&mut folder.command(&PROMPT[..2])).remove(0);
    assert_eq!(limited["ids"].as_array().unwrap().len(), 3);
    assert_eq!(ids(&folder, json!({"max_new_tokens": 3}), &[]).len(), 12);

    write(json!({"do_sample": true, "num_beams": 4, "guidance_scale": 1.0}));
    let output = folder.command(&PROMPT).output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && notes.contains("do_sample, num_beams"), "{notes}");
    for key in ["forced_eos_token_id", "sequence_bias", "stop_strings", "guidance_scale"] {
        write(json!({key: 2}));
        assert_refused(&mut folder.command(&PROMPT), key);
    }
}

#[test]
fn rotary_settings_take_precedence_as_in_transformers() {
    let folder = Folder::new(&config(), &shapes());
    let of = |changes| with_config(&folder, changes);
    let linear = json!({"rope_type": "linear", "factor": 4});
    let scaled = of(json!({"rope_scaling": linear}));
    assert_ne!(scaled, of(json!({})));
    assert_eq!(of(json!({"rope_scaling": {}, "rope_parameters": linear})), scaled);
    assert_eq!(of(json!({"rope_scaling": linear, "rope_parameters": {"rope_theta": 7}})), scaled);

    let llama3 =
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
    let within =
        |len: usize| with(llama3.clone(), json!({"original_max_position_embeddings": len}));
    let short = of(json!({"rope_scaling": within(64)}));
    assert_ne!(of(json!({"rope_scaling": within(999)})), short);
    let overridden = json!({"rope_scaling": within(999), "original_max_position_embeddings": 64});
    assert_eq!(of(overridden), short);
    assert_eq!(of(json!({"rope_scaling": llama3, "max_position_embeddings": 64})), short);
}

#[test]
fn tied_weights_are_whichever_the_file_has() {
    const TABLES: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];
    let folder = Folder::new(&config(), &shapes());
    let untied = with_config(&folder, json!({}));
    assert_eq!(with_config(&folder, json!({"tie_word_embeddings": true})), untied);

    let tied = [TABLES[0], TABLES[1], "neither"].map(|left_out| {
        let shapes = Vec::from_iter(shapes().into_iter().filter(|(name, _)| name != left_out));
        let alike =
            |name: &str, len| values(if TABLES.contains(&name) { "one" } else { name }, len);
        folder.write_values("model.safetensors", &shapes, Dtype::BF16, alike);
        result(&folder, &[])
    });
    assert!(tied[0] == tied[1] && tied[1] == tied[2] && tied[0] != untied);
}

#[test]
fn keys_beyond_f16_suggest_another_cache() {
    let folder = Folder::new(&config(), &shapes());
    folder.write_values("model.safetensors", &shapes(), Dtype::F32, |name, len| {
        let factor = if name.contains("k_proj") { 1e6 } else { 1.0 };
        values(name, len).into_iter().map(|x| x * factor).collect()
    });
    assert_refused(&mut folder.command(&PROMPT), "--kv bf16");
    assert!(result(&folder, &["--kv", "bf16"])[2][0].is_f64());
}
