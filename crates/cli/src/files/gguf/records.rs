//! The tensor records of a GGUF header.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::reader::Reader;
use crate::files::entry::{Entry, Kind};
use crate::files::source::Source;

/// ggml's types, by number. Those that were withdrawn are dashes.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0";

/// Reads the records, and checks that the tensors lie within the file and apart.
pub(super) fn read(
    reader: &mut Reader<impl Read>,
    source: &Arc<Source>,
    count: usize,
    alignment: u64,
) -> Result<Vec<(String, Entry)>> {
    let mut tensors = Vec::new();
    for _ in 0..count {
        let name = reader.name().context("in a tensor's name")?;
        let entry =
            record(reader, source, alignment).with_context(|| format!("in tensor {name:?}"))?;
        tensors.push((name, entry));
    }
    let data_start = reader.position.next_multiple_of(alignment);
    let mut extents = Vec::new();
    for (name, entry) in &mut tensors {
        let size = entry.size_bytes().with_context(|| format!("in tensor {name:?}"))?;
        entry.start = entry.start.saturating_add(data_start);
        extents.push((entry.start, entry.start.saturating_add(size as u64), &*name));
    }
    extents.sort_unstable();
    for [(_, end, name), (start, _, next)] in extents.array_windows() {
        ensure!(end <= start, "tensors {name:?} and {next:?} overlap");
    }
    if let Some((_, end, name)) = extents.last() {
        let size = reader.size;
        ensure!(*end <= size, "it is truncated: it has {size} bytes, but {name:?} ends at {end}");
    }
    Ok(tensors)
}

fn record(reader: &mut Reader<impl Read>, source: &Arc<Source>, alignment: u64) -> Result<Entry> {
    let rank = reader.u32()?;
    ensure!(rank <= 4, "it claims {rank} axes, but the limit is 4");
    // A file lists the innermost axis first.
    let mut shape = Vec::new();
    for _ in 0..rank {
        shape.insert(0, usize::try_from(reader.u64()?)?);
    }
    let number = reader.u32()?;
    let kind = match TYPES.split(' ').nth(number as usize) {
        None | Some("-") => Kind::Other(format!("the unknown type {number}")),
        Some(name) => Kind::named(name),
    };
    let start = reader.u64()?;
    ensure!(start.is_multiple_of(alignment), "its offset {start} is not aligned to {alignment}");
    Ok(Entry { source: source.clone(), start, shape, kind })
}
