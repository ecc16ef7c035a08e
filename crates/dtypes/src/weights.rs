//! A model's tensors as files store them: floats, or blocks.

use std::fmt;
use std::str::FromStr;

use crate::checks::{element_count, same_len};
use crate::error::error;
use crate::layout::Layout;
use crate::{AnyFloat, BlockFormat, DynView, Error, ErrorKind, Float, FloatType, Result, View};

/// How weights are stored. `Display` and `FromStr` use the names in GGUF files, such as `BF16` and `Q4_K`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightType {
    /// One float for each weight.
    Float(FloatType),
    /// Blocks along the last axis.
    Blocks(BlockFormat),
}

impl WeightType {
    /// The bytes of a contiguous tensor of this shape.
    ///
    /// # Errors
    ///
    /// Unless its last axis is whole blocks, or if the size overflows.
    pub fn size_bytes(self, shape: &[usize]) -> Result<usize> {
        let (&row_len, outer) = shape.split_last().unwrap_or((&1, &[]));
        let row_bytes = match self {
            Self::Float(float) => element_count("a row", &[row_len, float.size()])?,
            Self::Blocks(format) => format.size_bytes(row_len)?,
        };
        element_count("the tensor", &[element_count("the shape", outer)?, row_bytes])
    }
}

impl From<FloatType> for WeightType {
    fn from(float: FloatType) -> Self {
        Self::Float(float)
    }
}

impl From<BlockFormat> for WeightType {
    fn from(format: BlockFormat) -> Self {
        Self::Blocks(format)
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(float) => float.fmt(f),
            Self::Blocks(format) => format.fmt(f),
        }
    }
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match &*name.to_ascii_uppercase() {
            "F32" => Ok(FloatType::F32.into()),
            "F16" => Ok(FloatType::F16.into()),
            "BF16" => Ok(FloatType::Bf16.into()),
            _ => name.parse().map(Self::Blocks).map_err(|_| {
                let formats = BlockFormat::ALL;
                let message = format_args!("{name:?} is not F32, F16, BF16 or one of {formats:?}");
                error(ErrorKind::Parameter, message)
            }),
        }
    }
}

/// A borrowed tensor of any [`WeightType`], with its outermost axis first. A linear layer's is
/// `[outputs, inputs]`. A view or a slice of floats converts into one.
#[derive(Clone, Copy)]
pub struct Weights<'a>(Contents<'a>);

#[derive(Clone, Copy)]
enum Contents<'a> {
    Floats(DynView<'a>),
    Blocks(BlockFormat, &'a [u8], Layout),
}

impl<'a> Weights<'a> {
    /// Views the bytes of a contiguous tensor. Floats must be aligned, and blocks need not be.
    ///
    /// # Errors
    ///
    /// Unless `bytes` has the [size](WeightType::size_bytes) of that shape and is aligned.
    pub fn new(
        weight_type: impl Into<WeightType>,
        bytes: &'a [u8],
        shape: &[usize],
    ) -> Result<Self> {
        let weight_type = weight_type.into();
        same_len("bytes", bytes.len(), weight_type.size_bytes(shape)?)?;
        let layout = Layout::row_major(shape, element_count("the shape", shape)?)?;
        Ok(Self(match weight_type {
            WeightType::Float(float) => {
                Contents::Floats(DynView::from_bytes(float, bytes, shape, layout.strides())?)
            }
            WeightType::Blocks(format) => Contents::Blocks(format, bytes, layout),
        }))
    }

    /// The extent of each axis, in weights.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Contents::Floats(view) => view.shape(),
            Contents::Blocks(_, _, layout) => layout.shape(),
        }
    }

    /// How the weights are stored.
    pub fn weight_type(&self) -> WeightType {
        match self.0 {
            Contents::Floats(view) => view.float_type().into(),
            Contents::Blocks(format, ..) => format.into(),
        }
    }

    /// The view, if the weights are floats.
    pub fn floats(&self) -> Option<DynView<'a>> {
        if let Contents::Floats(view) = self.0 { Some(view) } else { None }
    }

    /// The format and the bytes, if the weights are blocks.
    pub fn blocks(&self) -> Option<(BlockFormat, &'a [u8])> {
        if let Contents::Blocks(format, bytes, _) = self.0 { Some((format, bytes)) } else { None }
    }
}

impl<'a, T: AnyFloat> From<View<'a, T>> for Weights<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(Contents::Floats(view.erased()))
    }
}

impl<'a, T: Float> From<&'a [T]> for Weights<'a> {
    fn from(values: &'a [T]) -> Self {
        View::from(values).into()
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights({}, {:?})", self.weight_type(), self.shape())
    }
}
