//! A tensor in memory.

use anyhow::{Result, anyhow};
use tilewise_primitives::{WeightType, Weights, dequantize};

/// Bytes as the file stores them.
pub(crate) struct Tensor {
    pub(super) weight_type: WeightType,
    pub(super) shape: Vec<usize>,
    /// As words, so that floats are aligned. There may be more than the tensor needs.
    pub(super) words: Vec<u32>,
}

impl Tensor {
    pub(crate) fn weights(&self) -> Result<Weights<'_>> {
        let bytes =
            &bytemuck::cast_slice(&self.words)[..self.weight_type.size_bytes(&self.shape)?];
        Ok(Weights::new(self.weight_type, bytes, &self.shape)?)
    }

    pub(crate) fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = zeroed(self.shape.iter().product())?;
        dequantize(self.weights()?, &mut values)?;
        Ok(values)
    }

    /// Its memory, for the next tensor. New memory would take as long as reading into it.
    pub(crate) fn into_memory(self) -> Vec<u32> {
        self.words
    }
}

/// Zeros whose pages are not yet touched, or an error if memory runs out.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| anyhow!("out of memory for {len} elements"))
}
