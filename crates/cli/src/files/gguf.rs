//! A GGUF file's metadata as settings, and its tensors as entries.

use std::io::{BufRead, BufReader};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value as Json;
use tilewise_gguf::{Header, Value};

use super::config::Config;
use super::entry::Entry;
use super::refuse_lfs_pointer;
use super::source::Source;

/// A model's only file, or its first shard.
pub(super) struct FirstFile {
    pub(super) metadata: Config,
    name: String,
    source: Arc<Source>,
    header: Header,
}

impl FirstFile {
    pub(super) fn new(name: String, source: Arc<Source>) -> Result<Self> {
        let header = read_header(&source)?;
        let values = header.metadata().map(|(key, value)| (key, to_json(value))).collect();
        let file_name = source.path.file_name().unwrap_or_default().display().to_string();
        Ok(Self { metadata: Config::new(file_name, values), name, source, header })
    }

    /// The tensors of all the shards, which `open` finds by their names.
    pub(super) fn entries(
        &self,
        open: impl Fn(&str) -> Result<Arc<Source>>,
    ) -> Result<Vec<(String, Entry)>> {
        let mut sources = vec![self.source.clone()];
        let later = self
            .header
            .read_later_shards(&self.name, |name| read_header(sources.push_mut(open(name)?)))?;
        let mut entries = Vec::new();
        for (header, source) in [&self.header].into_iter().chain(&later).zip(sources) {
            for tensor in header.tensors() {
                let (start, shape, kind) =
                    (tensor.offset(), tensor.shape().into(), Ok(tensor.weight_type()?));
                entries.push((
                    tensor.name().into(),
                    Entry { source: source.clone(), start, shape, kind },
                ));
            }
        }
        Ok(entries)
    }
}

fn read_header(source: &Source) -> Result<Header> {
    let cannot_read = || format!("cannot read {}", source.path.display());
    let mut bytes = BufReader::with_capacity(1 << 16, source.reader_at(0));
    refuse_lfs_pointer(&source.path, bytes.fill_buf().with_context(cannot_read)?)?;
    Header::read(bytes, source.len()).with_context(cannot_read)
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Integer(integer) => serde_json::Number::from_i128(*integer).into(),
        // JSON would turn a NaN or an infinity into a null, which counts as absent.
        Value::Float(float) if float.is_nan() => "NaN".into(),
        Value::Float(float) => float.clamp(f64::MIN, f64::MAX).into(),
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(elements) => elements.iter().map(to_json).collect(),
        other => format!("{other:?}").into(),
    }
}
