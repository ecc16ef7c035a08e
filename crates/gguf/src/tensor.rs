//! A tensor's record, and its bytes.

use std::fmt;
use std::io::{Read, Seek, SeekFrom};

use tilewise_dtypes::internal::{bytes, bytes_mut, element_count, error, reserve};
use tilewise_dtypes::{ErrorKind, Result, WeightType, Weights, ensure};

use crate::context::{from_io, within};
use crate::reader::Reader;

/// ggml's types, by number. Those that were withdrawn are dashes.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0";

/// What a header says of one tensor.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    type_number: u32,
    pub(crate) offset: u64,
}

impl TensorInfo {
    /// Its name, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The extent of each axis, the outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// ggml's name for its type, whether or not that can be read.
    pub fn type_name(&self) -> impl fmt::Display + use<> {
        let number = self.type_number;
        fmt::from_fn(move |f| match TYPES.split(' ').nth(number as usize) {
            None | Some("-") => write!(f, "the unknown type {number}"),
            Some(name) => f.pad(name),
        })
    }

    /// Its type.
    ///
    /// # Errors
    ///
    /// If that is not a float type or a [`BlockFormat`](crate::BlockFormat).
    pub fn weight_type(&self) -> Result<WeightType> {
        let known =
            TYPES.split(' ').nth(self.type_number as usize).and_then(|name| name.parse().ok());
        known.ok_or_else(|| {
            let (name, kind, formats) = (&self.name, self.type_name(), crate::BlockFormat::ALL);
            let known = format_args!("only F32, F16, BF16 and {formats:?} are");
            error(
                ErrorKind::Format,
                format_args!("tensor {name} holds {kind}, which is not implemented ({known})"),
            )
        })
    }

    /// Where its bytes start, from the start of its file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// How many bytes it has.
    ///
    /// # Errors
    ///
    /// As [`weight_type`](Self::weight_type).
    pub fn size_bytes(&self) -> Result<usize> {
        self.weight_type()?.size_bytes(&self.shape)
    }

    /// Reads one record. Its offset still counts from the start of the data.
    pub(crate) fn parse(reader: &mut Reader<'_>, alignment: u64) -> Result<Self> {
        let name = within(format_args!("in a tensor's name"), reader.name())?;
        let mut info = Self { name, shape: Vec::new(), type_number: 0, offset: 0 };
        let outcome = info.parse_fields(reader, alignment);
        within(format_args!("in tensor {:?}", info.name), outcome).map(|()| info)
    }

    fn parse_fields(&mut self, reader: &mut Reader<'_>, alignment: u64) -> Result<()> {
        let rank = reader.u32()?;
        ensure!(rank <= 4, Format, "it claims {rank} axes, but the limit is 4");
        // A file lists the innermost axis first.
        for _ in 0..rank {
            self.shape.insert(0, reader.u64()?.try_into().unwrap_or(usize::MAX));
        }
        // With an extent of 0, the size would not bound the others.
        element_count(
            "the shape",
            &Vec::from_iter(self.shape.iter().map(|&extent| extent.max(1))),
        )?;
        (self.type_number, self.offset) = (reader.u32()?, reader.u64()?);
        let offset = self.offset;
        ensure!(
            offset.is_multiple_of(alignment),
            Format,
            "its offset {offset} is not aligned to {alignment}"
        );
        self.weight_type().map_or(Ok(()), |known| known.size_bytes(&self.shape).map(drop))
    }

    pub(crate) fn read(&self, file: &mut (impl Read + Seek)) -> Result<Tensor> {
        let (weight_type, size) = (self.weight_type()?, self.size_bytes()?);
        let mut words = Vec::new();
        reserve(&mut words, size.div_ceil(4))?;
        words.resize(size.div_ceil(4), 0);
        file.seek(SeekFrom::Start(self.offset)).map_err(from_io)?;
        file.read_exact(&mut bytes_mut(&mut words)[..size]).map_err(from_io)?;
        Ok(Tensor { weight_type, shape: self.shape.clone(), words, size })
    }
}

/// A tensor's bytes, as the file stores them. A reference to one converts into [`Weights`].
#[derive(Clone)]
pub struct Tensor {
    weight_type: WeightType,
    shape: Vec<usize>,
    /// As words, so that floats are aligned.
    words: Vec<i32>,
    size: usize,
}

impl Tensor {
    /// Its type, shape and contents.
    pub fn weights(&self) -> Weights<'_> {
        Weights::new(self.weight_type, self.bytes(), &self.shape)
            .expect("the header checked the shape")
    }

    /// Its contents alone.
    pub fn bytes(&self) -> &[u8] {
        &bytes(&self.words)[..self.size]
    }
}

impl<'a> From<&'a Tensor> for Weights<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.weights()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.weight_type, self.shape)
    }
}
