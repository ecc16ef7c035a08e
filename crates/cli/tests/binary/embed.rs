use safetensors::Dtype;
use serde_json::{Value, json};
use tilewise_testkit::assert_close;

use crate::folder::{Folder, Shapes, VOCABULARY, values};
use crate::input::piped;
use crate::{assert_refused, json_lines};

fn shapes() -> Shapes {
    let tables = [("word", VOCABULARY), ("position", 8), ("token_type", 2)];
    let mut shapes: Shapes = tables
        .map(|(name, rows)| (format!("embeddings.{name}_embeddings.weight"), vec![rows, 16]))
        .into();
    let linear = [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ];
    let norms = ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"]
        .map(|name| (format!("{name}.LayerNorm"), vec![16]));
    for (name, shape) in linear
        .map(|name| (format!("encoder.layer.0.{name}"), vec![16, 16]))
        .into_iter()
        .chain(norms)
    {
        shapes.extend([(format!("{name}.weight"), shape), (format!("{name}.bias"), vec![16])]);
    }
    shapes
}

pub(crate) fn folder() -> Folder {
    let config = json!({"model_type": "bert", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
        "num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 8});
    let folder = Folder::new(&config, &shapes());
    folder.write("sentence_bert_config.json", json!({"max_seq_length": 5}).to_string());
    write_modules(&folder, &[("2_Normalize", "Normalize")]);
    folder
}

fn embedding(folder: &Folder, text: &str) -> Vec<f32> {
    let line = &mut json_lines(&mut piped(folder, "embed", text))[0];
    serde_json::from_value(line["embedding"].take()).unwrap()
}

fn write_modules(folder: &Folder, modules: &[(&str, &str)]) {
    let module = |(path, class): &(&str, &str)| json!({"path": path, "type": format!("sentence_transformers.models.{class}")});
    folder.write("modules.json", Value::from_iter(modules.iter().map(module)).to_string());
}

#[test]
fn weights_and_activations_are_rounded_as_asked() {
    let folder = folder();
    let rounded = |weights: &str, activations: &str| -> Vec<f32> {
        let flags = ["--weights", weights, "--activations", activations];
        let line = &mut json_lines(piped(&folder, "embed", "a b").args(flags))[0];
        serde_json::from_value(line["embedding"].take()).unwrap()
    };
    let from_bf16 = embedding(&folder, "a b");
    // Rounding to bf16 undoes so small a change.
    folder.write_values("model.safetensors", &shapes(), Dtype::F32, |name, len| {
        let factor = if name.ends_with("dense.weight") { 1.001 } else { 1.0 };
        Vec::from_iter(values(name, len).iter().map(|x| x * factor))
    });
    assert_eq!(rounded("bf16", "auto"), from_bf16);

    let exact = Vec::from_iter(from_bf16.iter().copied().map(f64::from));
    let mut seen = vec![from_bf16];
    for [weights, activations] in
        [["stored", "auto"], ["bf16", "bf16"], ["int8", "f32"], ["int8", "auto"], ["int8", "int8"]]
    {
        let got = rounded(weights, activations);
        assert_close(&got, &exact, 0.02);
        assert!(!seen.contains(&got), "{weights} with {activations} changes nothing");
        seen.push(got);
    }
    for weights in ["stored", "bf16"] {
        let flags = ["--weights", weights, "--activations", "int8"];
        assert_refused(piped(&folder, "embed", "a").args(flags), "needs quantised --weights");
    }
    assert_refused(piped(&folder, "embed", "a").args(["--weights", "q8_0"]), "blocks of 32");
}

#[test]
fn pooling_follows_the_folder() {
    let folder = folder();
    write_modules(&folder, &[("pooling", "Pooling")]);
    let pooled = |config: Value| {
        folder.write("pooling/config.json", config.to_string());
        embedding(&folder, "a b")
    };
    let [first, last] = ["cls", "lasttoken"].map(|mode| pooled(json!({"pooling_mode": mode})));
    assert_ne!(first, last);
    let of_both = |combine: fn(f64, f64) -> f64| {
        Vec::from_iter(first.iter().zip(&last).map(|(&a, &b)| combine(a.into(), b.into())))
    };
    let mean = of_both(|a, b| (a + b) / 2.0);
    for (config, want) in [
        (json!({"pooling_mode": ["cls"]}), of_both(|a, _| a)),
        (json!({"pooling_mode_max_tokens": true}), of_both(f64::max)),
        (json!({"pooling_mode_mean_tokens": false}), mean.clone()),
        (json!({"pooling_mode": "weightedmean"}), of_both(|a, b| (a + 2.0 * b) / 3.0)),
        (json!({"pooling_mode": "mean_sqrt_len_tokens"}), of_both(|a, b| (a + b) / 2_f64.sqrt())),
        (json!({"pooling_mode": ["mean", "max"]}), [mean, of_both(f64::max)].concat()),
    ] {
        assert_close(&pooled(config), &want, 1e-6);
    }

    let prompts = json!({"default_prompt_name": "query", "prompts": {"query": "a "}});
    folder.write("config_sentence_transformers.json", prompts.to_string());
    folder.write("pooling/config.json", json!({"include_prompt": false}).to_string());
    assert_eq!(embedding(&folder, "b"), last);
    folder.write("pooling/config.json", json!({"pooling_mode": "median"}).to_string());
    assert_refused(&mut folder.command(&["embed", "a"]), "median");
}

#[test]
fn the_files_say_how_a_text_is_read() {
    let folder = folder();
    let [start, end] = ["a b c", "e f g"].map(|text| embedding(&folder, text));
    let with_files = |module: Value, tokenizer: Value, text: &str| {
        folder.write("sentence_bert_config.json", module.to_string());
        folder.write("tokenizer_config.json", tokenizer.to_string());
        embedding(&folder, text)
    };
    let none = || json!({});
    let long = format!("a b c {} e f g\n", "d ".repeat(1 << 21));
    assert_eq!(with_files(none(), json!({"model_max_length": 3}), &long), start);
    let left = json!({"model_max_length": 1e30, "truncation_side": "left"});
    assert_eq!(with_files(json!({"max_seq_length": 3}), left, &long), end);
    let sparse = format!("a b{}c d", " ".repeat(100_000));
    assert_eq!(with_files(json!({"max_seq_length": 3}), none(), &sparse), start);

    let lower = || json!({"do_lower_case": true});
    assert_eq!(with_files(lower(), none(), "A B C"), start);
    assert_eq!(with_files(none(), lower(), "A B C"), start);
    let general = json!({"do_lower_case": true, "tokenizer_class": "PreTrainedTokenizerFast"});
    assert_ne!(with_files(none(), general, "A B C"), start);

    let prompts = json!({"default_prompt_name": "x", "prompts": {"x": "a b "}, "truncate_dim": 5});
    folder.write("config_sentence_transformers.json", prompts.to_string());
    assert_eq!(embedding(&folder, "c"), start[..5]);
    assert_refused(&mut piped(&folder, "embed", "c".repeat(3 << 20)), "the limit is");
}

#[test]
fn the_encoder_may_lie_in_a_subfolder() {
    let folder = folder();
    let at_the_top = embedding(&folder, "a b c d e f g");
    std::fs::create_dir(folder.path("0_BERT")).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "sentence_bert_config.json"]
    {
        std::fs::rename(folder.path(file), folder.path("0_BERT").join(file)).unwrap();
    }
    write_modules(&folder, &[("0_BERT", "Transformer"), ("2_Normalize", "Normalize")]);
    assert_eq!(embedding(&folder, "a b c d e f g"), at_the_top);
    write_modules(&folder, &[("../0_BERT", "Transformer")]);
    assert_refused(&mut folder.command(&["embed", "a"]), "is not a folder within");
}

#[test]
#[cfg(unix)]
fn a_dangling_link_is_not_an_absent_file() {
    let folder = folder();
    std::fs::remove_file(folder.path("modules.json")).unwrap();
    std::os::unix::fs::symlink("gone", folder.path("modules.json")).unwrap();
    assert_refused(&mut folder.command(&["embed", "a"]), "modules.json");
}

#[test]
fn many_texts_keep_their_order() {
    let folder = folder();
    let texts = ["a b c d e", "f g h", "i"];
    let many = json_lines(folder.command(&["embed"]).args(texts.repeat(150)));
    assert_eq!(many.len(), 450);
    assert!(many[0] != many[1] && many.chunks(3).all(|three| three == &many[..3]));
}

#[test]
fn a_text_is_cut_normalised_and_independent_of_its_batch() {
    let folder = folder();
    let batch = json_lines(&mut folder.command(&["embed", "q", "a b c d e f g", "a b c d"]));
    assert_eq!(batch[1], json_lines(&mut folder.command(&["embed", "a b c d e"]))[0]);
    assert_ne!(batch[1], batch[2]);
    let length: f64 =
        batch[0]["embedding"].as_array().unwrap().iter().map(|x| x.as_f64().unwrap().powi(2)).sum();
    assert!((length - 1.0).abs() < 1e-6);
    assert!(
        String::from_utf8(folder.command(&["embed", "a b c d e f"]).output().unwrap().stderr)
            .unwrap()
            .contains("cut to the model's 5")
    );

    write_modules(&folder, &[("2_Dense", "Dense")]);
    assert_refused(&mut folder.command(&["embed", "q"]), "Dense, which is not implemented");
}

#[test]
fn each_line_gets_the_embedding_that_it_gets_alone() {
    let folder = folder();
    let texts = ["a b", "c", "d e f g h i j"];
    let alone = json_lines(folder.command(&["embed"]).args(texts));
    let many = texts.repeat(200).join("\r\n");
    let in_utf_16 =
        Vec::from_iter(format!("\u{FEFF}{many}\n").encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [many.as_bytes(), &in_utf_16] {
        let lines = json_lines(piped(&folder, "embed", saved).arg("--lines"));
        assert!(lines.len() == 600 && lines.chunks(3).all(|three| three == alone));
    }
    assert!(json_lines(piped(&folder, "embed", "").arg("--lines")).is_empty());

    let output = piped(&folder, "embed", b"a\nb\ncaf\xE9\nd").arg("--lines").output().unwrap();
    let [printed, message] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!output.status.success() && printed.lines().count() == 2, "{printed}");
    assert!(message.contains("line 3") && message.contains("UTF-8"), "{message}");
}

#[test]
fn lines_come_from_files_and_each_is_answered_before_the_next_is_sent() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;

    let folder = folder();
    let alone = json_lines(&mut folder.command(&["embed", "a", "b c"]));
    folder.write("sentences.txt", "a\nb c\n");
    let mut from_file = folder.command(&["embed", "--lines"]);
    assert_eq!(json_lines(from_file.arg(folder.path("sentences.txt"))), alone);
    assert_refused(&mut folder.command(&["embed", "--lines", "absent.txt"]), "absent.txt");

    let mut command = folder.command(&["embed", "--lines", "--json"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    let (sender, answers) = std::sync::mpsc::channel();
    std::thread::spawn(move || printed.for_each(|line| _ = sender.send(line)));
    for (line, want) in ["a\n", "b c\n"].into_iter().zip(alone) {
        child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
        let answer = answers.recv_timeout(std::time::Duration::from_secs(30)).unwrap();
        assert_eq!(answer.parse::<Value>().unwrap(), want);
    }
    assert!(child.wait().unwrap().success());
}
