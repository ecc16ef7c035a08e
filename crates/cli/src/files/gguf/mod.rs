//! GGUF files: a header of metadata and tensor records, and then the tensors' bytes.

mod reader;
mod records;

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use reader::Reader;
use serde_json::Map;

use super::config::Config;
use super::entry::Entry;
use super::refuse_lfs_pointer;
use super::source::Source;

/// The most metadata keys, and the most tensors, in a file. Real files have a few thousand.
const MAX_ITEMS: u64 = 1 << 16;

pub(super) struct Header {
    pub(super) metadata: Config,
    pub(super) tensors: Vec<(String, Entry)>,
}

impl Header {
    pub(super) fn open(source: &Arc<Source>) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", source.path.display());
        let mut bytes = BufReader::with_capacity(1 << 16, source.reader_at(0));
        refuse_lfs_pointer(&source.path, bytes.fill_buf().with_context(cannot_read)?)?;
        Self::read(source, bytes, source.len()).with_context(cannot_read)
    }

    fn read(source: &Arc<Source>, bytes: impl Read, size: u64) -> Result<Self> {
        let reader = &mut Reader::new(bytes, size);
        match &reader.bytes()? {
            b"GGUF" => {}
            other => bail!("it is not a GGUF file: it starts with \"{}\"", other.escape_ascii()),
        }
        match reader.u32()? {
            2 | 3 => {}
            swapped if matches!(swapped.swap_bytes(), 2 | 3) => {
                bail!("it is big-endian, which is not implemented")
            }
            other => {
                bail!("its GGUF version is {other}, which is not implemented (only 2 and 3 are)")
            }
        }
        let tensor_count = reader.count("tensors", MAX_ITEMS)?;
        let mut values = Map::new();
        for _ in 0..reader.count("metadata keys", MAX_ITEMS)? {
            let key = reader.name().context("in a metadata key")?;
            let value = reader.value().with_context(|| format!("in the value of {key:?}"))?;
            ensure!(!values.contains_key(&key), "it has the key {key:?} twice");
            values.insert(key, value);
        }
        let name = source.path.file_name().unwrap_or_default().display().to_string();
        let metadata = Config::new(name, values.into());
        let alignment: u32 = metadata.get("general.alignment")?.unwrap_or(32);
        ensure!(
            alignment.is_power_of_two(),
            "general.alignment is {alignment}, not a power of two"
        );
        let tensors = records::read(reader, source, tensor_count, alignment.into())?;
        Ok(Self { metadata, tensors })
    }
}

/// The name of one shard, from 0, if `file` is named like a shard: `STEM-00001-of-00003.gguf`.
pub(super) fn shard_name(file: &str, index: usize) -> Option<String> {
    let (numbered, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count))
        .then(|| format!("{stem}-{:05}-of-{count}.gguf", index + 1))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::json;
    use tilewise_testkit::{GgufWriter, assert_successes, config, tally};

    use super::*;

    fn sample() -> Vec<u8> {
        let mut file = GgufWriter::new(json!({
            "general.alignment": 64, "name": "é", "words": ["a", "bc"], "nested": [[1, 2], [3]],
            "ratio": 0.5, "flag": true,
        }));
        file.tensor("floats", &[2, 8], 0, &[0; 64]);
        file.tensor("blocks", &[32, 32], 2, &[0; 32 * 18]);
        file.finish()
    }

    fn read(bytes: &[u8]) -> Result<Header> {
        // Only the header is read, so any file will do for the tensors.
        Header::read(&Source::open(std::env::current_exe()?)?.into(), bytes, bytes.len() as u64)
    }

    #[test]
    fn a_whole_file_reads_and_every_cut_is_named() {
        let bytes = sample();
        let Header { metadata, tensors } = read(&bytes).unwrap();
        assert_eq!(metadata.require::<Vec<Vec<u32>>>("nested").unwrap(), [vec![1, 2], vec![3]]);
        assert_eq!(metadata.require::<String>("name").unwrap(), "é");
        assert_eq!(tensors[0].1.shape, [2, 8]);
        assert_eq!(tensors[1].1.start as usize, bytes.len() - 32 * 18);
        for len in 0..bytes.len() {
            let message = format!("{:#}", read(&bytes[..len]).err().unwrap());
            assert!(message.contains("truncated"), "{len}: {message}");
        }
    }

    proptest! {
        #![proptest_config(config(5000))]

        fn damaged(changes in vec((0..330_usize, prop_oneof![any::<u8>(), Just(0), Just(255)]), 1..4)) {
            let mut bytes = sample();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            let header = read(&bytes);
            tally(header.is_ok());
            let mut end = 0;
            let mut tensors = header.map_or(Vec::new(), |header| header.tensors);
            tensors.sort_by_key(|(_, entry)| (entry.start, entry.size_bytes().unwrap()));
            for (_, entry) in tensors {
                prop_assert!(entry.start >= end);
                end = entry.start + entry.size_bytes().unwrap() as u64;
                prop_assert!(end <= bytes.len() as u64);
            }
        }
    }

    #[test]
    fn a_damaged_file_gives_an_error_or_tensors_that_lie_apart_within_it() {
        assert_successes(1, damaged);
    }
}
