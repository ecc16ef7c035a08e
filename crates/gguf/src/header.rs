//! A file's header: its metadata, and a record for each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use tilewise_dtypes::{Result, ensure};

use crate::context::{malformed, within};
use crate::reader::Reader;
use crate::{TensorInfo, Value};

/// The most metadata keys, and the most tensors, in a file. Real files have a few thousand.
const MAX_ITEMS: u64 = 1 << 16;

/// The header of one file or shard, for a caller that maps or reads the tensors' bytes itself.
/// Otherwise use [`Gguf`](crate::Gguf).
#[derive(Clone, Debug)]
pub struct Header {
    metadata: BTreeMap<String, Value>,
    tensors: Vec<TensorInfo>,
}

impl Header {
    /// Reads the start of a file of `file_size` bytes. It makes many small reads, so `bytes` should
    /// be buffered.
    ///
    /// # Errors
    ///
    /// If reading fails, the header is damaged or past a limit, or its tensors overlap or reach
    /// beyond the file.
    pub fn read(mut bytes: impl Read, file_size: u64) -> Result<Self> {
        Self::parse(&mut Reader::new(&mut bytes, file_size))
    }

    /// The value of a metadata key.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.get(key)
    }

    /// Every key and its value, in the order of the keys.
    pub fn metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.metadata.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The tensors, in the order of their records.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The value of a key that must be a count, if it is there.
    pub(crate) fn count(&self, key: &str) -> Result<Option<u32>> {
        let not_a_count = || malformed(format_args!("{key} is not a whole number of 32 bits"));
        self.get(key).map(|value| value.as_integer().ok_or_else(not_a_count)).transpose()
    }

    fn parse(reader: &mut Reader<'_>) -> Result<Self> {
        let magic = reader.bytes()?;
        ensure!(
            &magic == b"GGUF",
            Format,
            "it is not a GGUF file: it starts with \"{}\"",
            magic.escape_ascii()
        );
        let version = reader.u32()?;
        ensure!(
            !matches!(version.swap_bytes(), 2 | 3),
            Format,
            "it is big-endian, which is not implemented"
        );
        ensure!(
            matches!(version, 2 | 3),
            Format,
            "its GGUF version is {version}, which is not implemented (only 2 and 3 are)"
        );
        let tensor_count = reader.count("tensors", MAX_ITEMS)?;
        let mut header = Self { metadata: BTreeMap::new(), tensors: Vec::new() };
        for _ in 0..reader.count("metadata keys", MAX_ITEMS)? {
            let key = within(format_args!("in a metadata key"), reader.name())?;
            let value = within(format_args!("in the value of {key:?}"), reader.value())?;
            ensure!(!header.metadata.contains_key(&key), Format, "it has the key {key:?} twice");
            header.metadata.insert(key, value);
        }
        let alignment = header.count("general.alignment")?.unwrap_or(32).into();
        ensure!(
            u64::is_power_of_two(alignment),
            Format,
            "general.alignment is {alignment}, not a power of two"
        );
        for _ in 0..tensor_count {
            header.tensors.push(TensorInfo::parse(reader, alignment)?);
        }
        let data_start = reader.position.next_multiple_of(alignment);
        header
            .tensors
            .iter_mut()
            .for_each(|tensor| tensor.offset = tensor.offset.saturating_add(data_start));
        check_names(&header.tensors)?;
        check_extents(&header.tensors, reader.size)?;
        Ok(header)
    }
}

pub(crate) fn check_names<'a>(tensors: impl IntoIterator<Item = &'a TensorInfo>) -> Result<()> {
    let mut names = BTreeSet::new();
    for name in tensors.into_iter().map(TensorInfo::name) {
        ensure!(names.insert(name), Format, "there are two tensors named {name}");
    }
    Ok(())
}

/// Checks that the tensors lie apart, and within the file.
fn check_extents(tensors: &[TensorInfo], file_size: u64) -> Result<()> {
    let mut extents = Vec::from_iter(tensors.iter().map(|tensor| {
        let size = tensor.size_bytes().unwrap_or(0) as u64;
        (tensor.offset, tensor.offset.saturating_add(size), tensor.name())
    }));
    extents.sort_unstable();
    for [(_, end, name), (start, _, next)] in extents.array_windows() {
        ensure!(end <= start, Format, "tensors {name:?} and {next:?} overlap");
    }
    if let Some((_, end, name)) = extents.last() {
        ensure!(
            *end <= file_size,
            Format,
            "it is truncated: it has {file_size} bytes, but {name:?} ends at {end}"
        );
    }
    Ok(())
}
