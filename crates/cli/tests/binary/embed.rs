use serde_json::{Value, json};
use tilewise_testkit::assert_close;

use crate::folder::{Folder, Shapes, VOCABULARY};
use crate::{assert_refused, json_lines};

fn folder() -> Folder {
    let config = json!({"model_type": "bert", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
        "num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 8});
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
    let folder = Folder::new(&config, &shapes);
    folder.write("sentence_bert_config.json", json!({"max_seq_length": 5}).to_string());
    folder.write(
        "modules.json",
        json!([{"path": "", "type": "sentence_transformers.models.Normalize"}]).to_string(),
    );
    folder
}

#[test]
fn pooling_follows_the_folder() {
    let folder = folder();
    let pooled = |config: Value, text: &str| -> Vec<f32> {
        folder.write("pooling/config.json", config.to_string());
        serde_json::from_value(
            json_lines(&mut folder.command(&["embed", text]))[0]["embedding"].take(),
        )
        .unwrap()
    };
    std::fs::create_dir(folder.path("pooling")).unwrap();
    folder.write(
        "modules.json",
        json!([{"path": "pooling", "type": "sentence_transformers.models.Pooling"}]).to_string(),
    );
    let [first, mean] = ["cls", "mean"].map(|mode| pooled(json!({"pooling_mode": mode}), "a b"));
    let max =
        pooled(json!({"pooling_mode_max_tokens": true, "pooling_mode_mean_tokens": false}), "a b");
    // With two tokens, the first and the mean give the second.
    let want =
        first.iter().zip(&mean).map(|(&first, mean)| f64::from(first.max(2.0 * mean - first)));
    assert_close(&max, &Vec::from_iter(want), 1e-6);
    assert_ne!(first, mean);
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

    folder.write(
        "modules.json",
        json!([{"path": "", "type": "sentence_transformers.models.Dense"}]).to_string(),
    );
    assert_refused(&mut folder.command(&["embed", "q"]), "Dense, which is not implemented");
}
