//! The values in a GGUF header. Each count is checked before memory is taken for it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The largest vocabularies take about 16 MB, and 1.5 million array elements in all.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ELEMENTS: u64 = 1 << 22;
const MAX_NESTING: usize = 4;
const MAX_NAME_BYTES: u64 = 1 << 10;

pub(super) struct Reader<R> {
    source: R,
    pub(super) position: u64,
    pub(super) size: u64,
    elements: u64,
}

impl<R: Read> Reader<R> {
    pub(super) fn new(source: R, size: u64) -> Self {
        Self { source, position: 0, size, elements: 0 }
    }

    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A number of `things` that follow, each of at least a byte.
    pub(super) fn count(&mut self, things: &str, limit: u64) -> Result<usize> {
        let count = self.u64()?;
        ensure!(count <= limit, "it claims {count} {things}, but the limit is {limit}");
        ensure!(
            count <= self.size - self.position,
            "it is truncated or damaged: it claims {count} {things}, but has only {} bytes",
            self.size
        );
        Ok(count as usize)
    }

    /// A key, or a tensor's name.
    pub(super) fn name(&mut self) -> Result<String> {
        self.text(MAX_NAME_BYTES)
    }

    /// A type, and then a value of that type.
    pub(super) fn value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        self.value_of(kind, 0)
    }

    fn value_of(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text(MAX_HEADER_BYTES)?.into(),
            9 => self.array(nesting + 1)?,
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            other => bail!("{other} is not a type of value"),
        })
    }

    fn array(&mut self, nesting: usize) -> Result<Value> {
        ensure!(nesting <= MAX_NESTING, "arrays are nested more than {MAX_NESTING} deep");
        let kind = self.u32()?;
        let count = self.count("array elements", MAX_ELEMENTS)?;
        self.elements += count as u64;
        ensure!(self.elements <= MAX_ELEMENTS, "its arrays have over {MAX_ELEMENTS} elements");
        (0..count).map(|_| self.value_of(kind, nesting)).collect()
    }

    fn text(&mut self, limit: u64) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes of text", limit)?];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).context("a text is not UTF-8")
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        let size = self.size;
        ensure!(self.position <= size, "it is truncated: its {size} bytes do not hold its header");
        ensure!(self.position <= MAX_HEADER_BYTES, "its header has over {MAX_HEADER_BYTES} bytes");
        Ok(self.source.read_exact(bytes)?)
    }
}

/// JSON would turn a NaN or an infinity into a null, which counts as absent.
fn float(value: f64) -> Value {
    if value.is_nan() { "NaN".into() } else { value.clamp(f64::MIN, f64::MAX).into() }
}
