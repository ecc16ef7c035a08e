//! Writing GGUF files.

use serde_json::Value;

/// A GGUF file in the making. Whole numbers are written as `u32`, and others as `f32`.
#[derive(Debug)]
pub struct GgufWriter {
    metadata: Value,
    tensors: u64,
    records: Vec<u8>,
    data: Vec<u8>,
}

impl GgufWriter {
    /// Starts a file with an object's keys and values. Nulls are left out.
    pub fn new(mut metadata: Value) -> Self {
        metadata.as_object_mut().expect("an object").retain(|_, value| !value.is_null());
        Self { metadata, tensors: 0, records: Vec::new(), data: Vec::new() }
    }

    /// Adds a tensor, with its outermost axis first, and ggml's number for its type.
    pub fn tensor(&mut self, name: &str, shape: &[usize], kind: u32, bytes: &[u8]) {
        self.data.resize(self.data.len().next_multiple_of(self.alignment()), 0);
        self.tensors += 1;
        self.records.extend(text(name));
        self.records.extend((shape.len() as u32).to_le_bytes());
        self.records.extend(shape.iter().rev().flat_map(|&extent| count(extent)));
        self.records.extend(kind.to_le_bytes());
        self.records.extend(count(self.data.len()));
        self.data.extend(bytes);
    }

    /// The whole file.
    pub fn finish(self) -> Vec<u8> {
        let metadata = self.metadata.as_object().expect("an object");
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend(self.tensors.to_le_bytes());
        file.extend(count(metadata.len()));
        for (key, value) in metadata {
            let (kind, bytes) = encode(value);
            file.extend([text(key), kind.to_le_bytes().into(), bytes].concat());
        }
        file.extend(&self.records);
        file.resize(file.len().next_multiple_of(self.alignment()), 0);
        file.extend(self.data);
        file
    }

    fn alignment(&self) -> usize {
        self.metadata["general.alignment"].as_u64().unwrap_or(32).max(1) as usize
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn text(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let kind = items.first().map_or(8, |item| encode(item).0);
            let elements = items.iter().flat_map(|item| encode(item).1);
            (9, kind.to_le_bytes().into_iter().chain(count(items.len())).chain(elements).collect())
        }
        _ => match value.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (value.as_f64().expect("a number") as f32).to_le_bytes().into()),
        },
    }
}
