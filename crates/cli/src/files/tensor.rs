//! A tensor of floats.

use anyhow::{Result, anyhow};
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
            let mut wide = zeroed(values.len())?;
            convert(values, &mut wide)?;
            Ok(wide)
        })
    }

    /// The elements of both, in their common type or else in `f32`.
    pub(crate) fn join(self, other: Self) -> Result<Self> {
        Ok(match (self, other) {
            (Self::F16(first), Self::F16(second)) => Self::F16(joined(first, &second)?),
            (Self::Bf16(first), Self::Bf16(second)) => Self::Bf16(joined(first, &second)?),
            (Self::F32(first), second) => Self::F32(joined(first, &second.to_f32()?)?),
            (first, second) => Self::F32(joined(first.to_f32()?, &second.to_f32()?)?),
        })
    }
}

fn joined<T: Copy>(mut first: Vec<T>, second: &[T]) -> Result<Vec<T>> {
    first.try_reserve_exact(second.len())?;
    first.extend_from_slice(second);
    Ok(first)
}

/// Zeros whose pages are not yet touched, or an error if memory runs out.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| anyhow!("out of memory for {len} elements"))
}
