//! The values in a GGUF header. Each count is checked before memory is taken for it.

use std::io::Read;

use tilewise_dtypes::internal::reserve;
use tilewise_dtypes::{Result, ensure};

use crate::Value;
use crate::context::{from_io, malformed};

/// The largest vocabularies take about 16 MB, and 1.5 million array elements in all.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ELEMENTS: u64 = 1 << 22;
const MAX_NESTING: usize = 4;
const MAX_NAME_BYTES: u64 = 1 << 10;

pub(crate) struct Reader<'a> {
    source: &'a mut dyn Read,
    pub(crate) position: u64,
    pub(crate) size: u64,
    elements: u64,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: &'a mut dyn Read, size: u64) -> Self {
        Self { source, position: 0, size, elements: 0 }
    }

    pub(crate) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A number of `things` that follow, each of at least a byte.
    pub(crate) fn count(&mut self, things: &str, limit: u64) -> Result<usize> {
        let count = self.u64()?;
        ensure!(count <= limit, Format, "it claims {count} {things}, but the limit is {limit}");
        ensure!(
            count <= self.size - self.position,
            Format,
            "it is truncated or damaged: it claims {count} {things}, but has only {} bytes",
            self.size
        );
        Ok(count as usize)
    }

    /// A key, or a tensor's name.
    pub(crate) fn name(&mut self) -> Result<String> {
        self.text(MAX_NAME_BYTES)
    }

    /// A type, and then a value of that type.
    pub(crate) fn value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        self.value_of(kind, 0)
    }

    fn value_of(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.text(MAX_HEADER_BYTES)?),
            9 => self.array(nesting + 1)?,
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            other => return Err(malformed(format_args!("{other} is not a type of value"))),
        })
    }

    fn array(&mut self, nesting: usize) -> Result<Value> {
        ensure!(nesting <= MAX_NESTING, Format, "arrays are nested more than {MAX_NESTING} deep");
        let kind = self.u32()?;
        let count = self.count("array elements", MAX_ELEMENTS)?;
        self.elements += count as u64;
        ensure!(
            self.elements <= MAX_ELEMENTS,
            Format,
            "its arrays have over {MAX_ELEMENTS} elements"
        );
        let mut elements = Vec::new();
        reserve(&mut elements, count)?;
        for _ in 0..count {
            elements.push(self.value_of(kind, nesting)?);
        }
        Ok(Value::Array(elements))
    }

    fn text(&mut self, limit: u64) -> Result<String> {
        let (len, mut bytes) = (self.count("bytes of text", limit)?, Vec::new());
        reserve(&mut bytes, len)?;
        bytes.resize(len, 0);
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| malformed(format_args!("a text is not UTF-8")))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        let size = self.size;
        ensure!(
            self.position <= size,
            Format,
            "it is truncated: its {size} bytes do not hold its header"
        );
        ensure!(
            self.position <= MAX_HEADER_BYTES,
            Format,
            "its header has over {MAX_HEADER_BYTES} bytes"
        );
        self.source.read_exact(bytes).map_err(from_io)
    }
}
