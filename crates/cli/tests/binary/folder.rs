//! Model folders with random weights.

use std::path::PathBuf;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use tilewise_primitives::{bf16, f16};
use tilewise_testkit::random;

pub(crate) const VOCABULARY: usize = 26;

pub(crate) type Shapes = Vec<(String, Vec<usize>)>;

pub(crate) struct Folder(TempDir);

impl Folder {
    /// Each letter is a word. The tokenizer's own cutting and padding must be ignored.
    pub(crate) fn new(config: &Value, shapes: &Shapes) -> Self {
        let folder = Self(tempfile::Builder::new().prefix("modèle à moi ").tempdir().unwrap());
        let vocabulary: serde_json::Map<_, _> =
            ('a'..='z').zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
        let tokenizer = json!({
            "version": "1.0",
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
            "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"},
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "z"},
        });
        folder.write("tokenizer.json", tokenizer.to_string());
        folder.write("config.json", config.to_string());
        folder.write_weights("model.safetensors", shapes, Dtype::BF16);
        folder
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), contents).unwrap();
    }

    pub(crate) fn write_weights(&self, file: &str, shapes: &[(String, Vec<usize>)], dtype: Dtype) {
        self.write_values(file, shapes, dtype, values);
    }

    pub(crate) fn write_values(
        &self,
        file: &str,
        shapes: &[(String, Vec<usize>)],
        dtype: Dtype,
        values: impl Fn(&str, usize) -> Vec<f32>,
    ) {
        let encode = |x: f32| match dtype {
            Dtype::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        let bytes = shapes.iter().map(|(name, shape)| {
            Vec::from_iter(values(name, shape.iter().product()).into_iter().flat_map(encode))
        });
        let bytes = Vec::from_iter(bytes);
        let views = shapes.iter().zip(&bytes).map(|((name, shape), bytes)| {
            (name, TensorView::new(dtype, shape.clone(), bytes).unwrap())
        });
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = crate::tilewise(arguments);
        command.arg("--model").arg(self.0.path());
        command
    }
}

/// A tensor's values follow from its name, and all three float types hold them exactly.
pub(crate) fn values(name: &str, len: usize) -> Vec<f32> {
    let bytes = random::<i8>(name.bytes().map(u64::from).sum(), len);
    bytes.into_iter().map(|x| f32::from(x) / 256.0).collect()
}

/// `config` with some keys replaced.
pub(crate) fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}
