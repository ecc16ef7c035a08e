//! A tensor of floats.

use anyhow::Result;
use tilewise_primitives::{bf16, convert, f16};

/// Elements in the type that they were stored in.
pub(crate) enum Tensor {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

/// Evaluates `body` with `values` bound to a tensor's elements.
macro_rules! with_values {
    ($tensor:expr, |$values:ident| $body:expr) => {
        match $tensor {
            $crate::files::Tensor::F32($values) => $body,
            $crate::files::Tensor::F16($values) => $body,
            $crate::files::Tensor::Bf16($values) => $body,
        }
    };
}
pub(crate) use with_values;

impl Tensor {
    pub(crate) fn to_f32(&self) -> Result<Vec<f32>> {
        with_values!(self, |values| {
            let mut wide = vec![0.0; values.len()];
            convert(values, &mut wide)?;
            Ok(wide)
        })
    }

    /// The elements of both, in their common type or else in `f32`.
    pub(crate) fn join(self, other: Self) -> Result<Self> {
        Ok(match (self, other) {
            (Self::F16(first), Self::F16(second)) => Self::F16([first, second].concat()),
            (Self::Bf16(first), Self::Bf16(second)) => Self::Bf16([first, second].concat()),
            (first, second) => Self::F32([first.to_f32()?, second.to_f32()?].concat()),
        })
    }
}
