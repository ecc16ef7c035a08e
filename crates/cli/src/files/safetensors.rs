//! The headers of a model's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;

use super::entry::Entry;
use super::source::Source;
use super::{ModelFiles, refuse_lfs_pointer};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
pub(super) const USUAL_FILES: [&str; 2] = [SINGLE, INDEX];

pub(super) fn entries(files: &ModelFiles) -> Result<HashMap<String, Entry>> {
    let is_sharded = files.has_locally(INDEX) && !files.has_locally(SINGLE);
    let single = if is_sharded { None } else { files.find(SINGLE)? };
    let mut entries = HashMap::new();
    if let Some(source) = single {
        return add_file(&mut entries, &source).map(|()| entries);
    }
    let index = files
        .optional_config(INDEX)?
        .with_context(|| format!("{} has neither {SINGLE} nor {INDEX}", files.name))?;
    let shards: BTreeSet<String> =
        index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    for shard in shards {
        ensure!(
            Path::new(&shard).file_name().is_some_and(|name| *name == *shard),
            "{INDEX} names {shard}, which is not a plain file name"
        );
        add_file(&mut entries, &files.require(&shard)?)?;
    }
    Ok(entries)
}

fn add_file(entries: &mut HashMap<String, Entry>, source: &Arc<Source>) -> Result<()> {
    let name = source.path.display();
    let size = source.len();
    let mut start = Vec::new();
    source
        .reader_at(0)
        .take(32)
        .read_to_end(&mut start)
        .with_context(|| format!("cannot read {name}"))?;
    refuse_lfs_pointer(&source.path, &start)?;
    let data_start =
        start.first_chunk().map_or(u64::MAX, |&len| u64::from_le_bytes(len).saturating_add(8));
    ensure!(
        data_start <= size,
        "{name} is truncated or is not safetensors: its {size} bytes do not hold its header"
    );

    let mut header = Vec::new();
    source.reader_at(8).take(data_start - 8).read_to_end(&mut header)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).with_context(|| format!("{name} has a damaged header"))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    ensure!(
        needed <= size,
        "{name} is truncated: it has {size} bytes, but its header describes {needed}"
    );
    ensure!(
        needed == size,
        "{name} is damaged: it has {size} bytes, but its header describes {needed}"
    );
    for (tensor, info) in metadata.tensors() {
        let start = data_start + info.data_offsets.0 as u64;
        // safetensors and ggml spell the types that they share alike.
        let kind = info.dtype.to_string().parse().map_err(|_| info.dtype.to_string());
        entries.insert(
            tensor,
            Entry { source: source.clone(), start, shape: info.shape.clone(), kind },
        );
    }
    Ok(())
}
