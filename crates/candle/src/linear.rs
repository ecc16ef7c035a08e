//! A linear layer on packed weights.

use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor, WithDType, bail};
use tilewise_primitives::{BlockFormat, Float, Gemm, PackedMatrix, Rounding, View, ViewMut};

use crate::gradients::{first_tracked, refusing_backward};
use crate::tensor::{IntoCandle, with_view, zeros};

/// Stands in for `candle_nn::Linear` and for `QMatMul`: `x · weightᵀ + bias`.
///
/// It packs a copy of the weights, in their own type, so the tensor can be dropped. Clones share
/// that copy. Inputs hold f32, f16 or bf16, whatever the weights do, and the result has their type.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Arc<PackedMatrix>,
    bias: Option<Arc<[f32]>>,
    rounding: Rounding,
    /// The weight or the bias, if a backward pass would want its gradient.
    tracked: Option<Tensor>,
}

impl Linear {
    /// From a `weight` of `[outputs, inputs]`, and a `bias` of `[outputs]`.
    ///
    /// # Errors
    ///
    /// Unless they have those shapes, and the weight holds f32, f16 or bf16 on the CPU.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        outputs_and_inputs(weight.dims())?;
        let packed = with_view!(weight, PackedMatrix::new(weight.transposed()).into_candle())?;
        let tracked = first_tracked([Some(weight), bias]).cloned();
        Ok(Self { tracked, ..Self::of_packed(packed, bias, Rounding::None)? })
    }

    /// The same from quantised weights. Like `QMatMul`, it rounds its inputs to 8 bits.
    ///
    /// Float tensors take no rounding. Nor do Q8_1 and Q8_K, which ggml uses only for activations,
    /// and which are widened to f32.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn from_qtensor(weight: &QTensor, bias: Option<&Tensor>) -> Result<Self> {
        let widened = |dtype| Self::new(&weight.dequantize(&Device::Cpu)?.to_dtype(dtype)?, bias);
        let format = match weight.dtype() {
            GgmlDType::F32 | GgmlDType::Q8_1 | GgmlDType::Q8K => return widened(DType::F32),
            GgmlDType::F16 => return widened(DType::F16),
            GgmlDType::BF16 => return widened(DType::BF16),
            GgmlDType::Q4_0 => BlockFormat::Q4_0,
            GgmlDType::Q4_1 => BlockFormat::Q4_1,
            GgmlDType::Q5_0 => BlockFormat::Q5_0,
            GgmlDType::Q5_1 => BlockFormat::Q5_1,
            GgmlDType::Q8_0 => BlockFormat::Q8_0,
            GgmlDType::Q2K => BlockFormat::Q2_K,
            GgmlDType::Q3K => BlockFormat::Q3_K,
            GgmlDType::Q4K => BlockFormat::Q4_K,
            GgmlDType::Q5K => BlockFormat::Q5_K,
            GgmlDType::Q6K => BlockFormat::Q6_K,
        };
        let [outputs, inputs] = outputs_and_inputs(weight.shape().dims())?;
        let packed = PackedMatrix::from_blocks(format, &weight.data()?, [inputs, outputs]);
        Self::of_packed(packed.into_candle()?, bias, Rounding::I8)
    }

    fn of_packed(weight: PackedMatrix, bias: Option<&Tensor>, rounding: Rounding) -> Result<Self> {
        let [_, outputs] = weight.shape();
        if let Some(bias) = bias.filter(|bias| bias.dims() != [outputs]) {
            bail!("bias has shape {:?}, but weight has {outputs} outputs", bias.dims());
        }
        let tracked = first_tracked([bias]).cloned();
        let bias = bias.map(|bias| bias.to_dtype(DType::F32)?.to_vec1()).transpose()?;
        Ok(Self { weight: Arc::new(weight), bias: bias.map(Arc::from), rounding, tracked })
    }

    /// Chooses how inputs are rounded. `forward` refuses one that does not suit the weights.
    #[must_use]
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    fn multiply<T: Float + WithDType>(&self, x: View<'_, T>) -> Result<Tensor> {
        let mut shape = x.shape().to_vec();
        shape[x.shape().len() - 1] = self.weight.shape()[1];
        let mut result = zeros::<T>(&shape)?;
        let gemm = Gemm::new().rounding(self.rounding);
        let gemm = self.bias.as_ref().map_or(gemm, |bias| gemm.bias(bias));
        let out = ViewMut::new(&mut result, &shape).into_candle()?;
        gemm.run(x, &*self.weight, out).into_candle()?;
        Tensor::from_vec(result, shape, &Device::Cpu)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [inputs, outputs] = self.weight.shape();
        let Some(rows) = x.dims().strip_suffix(&[inputs]) else {
            bail!("x has shape {:?}, but the layer takes {inputs} inputs", x.dims())
        };
        // As one matrix, a batch reads the weights once. Only scattered sequences are copied for that.
        let x =
            if x.rank() == 2 { x } else { &x.reshape((rows.iter().product::<usize>(), inputs))? };
        let tracked = first_tracked([Some(x), self.tracked.as_ref()]);
        refusing_backward(with_view!(x, self.multiply(x))?, tracked)?.reshape([rows, &[outputs]].concat())
    }
}

fn outputs_and_inputs(weight: &[usize]) -> Result<[usize; 2]> {
    match *weight {
        [outputs, inputs] => Ok([outputs, inputs]),
        _ => bail!("weight has shape {weight:?}, but [outputs, inputs] is expected"),
    }
}
