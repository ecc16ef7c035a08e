//! A linear layer on packed weights.

use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use tilewise_primitives::{BlockFormat, Gemm, Rounding, Weights};

use crate::gradients::{first_tracked, refusing_backward};
use crate::tensor::{IntoCandle, filled, with_view};

/// Stands in for `candle_nn::Linear` and for `QMatMul`: `x · weightᵀ + bias`.
///
/// It packs a copy of the weights, in their own type, so the tensor can be dropped. Clones share
/// that copy. Inputs hold f32, f16 or bf16, whatever the weights do, and the result has their type.
#[derive(Clone, Debug)]
pub struct Linear {
    layer: Arc<tilewise_primitives::Linear>,
    rounding: Rounding,
    /// The weight or the bias, if a backward pass would want its gradient.
    tracked: Option<Tensor>,
}

// Its tensors are never written, so a panic cannot leave one half changed.
impl std::panic::UnwindSafe for Linear {}
impl std::panic::RefUnwindSafe for Linear {}

impl Linear {
    /// From a `weight` of `[outputs, inputs]`, and a `bias` of `[outputs]`.
    ///
    /// # Errors
    ///
    /// Unless they have those shapes, and the weight holds f32, f16 or bf16 on the CPU.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        let layer = with_view("weight", weight, |view| {
            Self::of_weights(view.into(), bias, Rounding::None)
        })?;
        Ok(Self { tracked: first_tracked([Some(weight), bias]).cloned(), ..layer })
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
        let blocks = weight.data()?;
        Self::of_weights(
            Weights::new(format, &blocks, weight.shape().dims()).into_candle()?,
            bias,
            if format.block_len() == 256 { Rounding::I8Per256 } else { Rounding::I8 },
        )
    }

    fn of_weights(weight: Weights<'_>, bias: Option<&Tensor>, rounding: Rounding) -> Result<Self> {
        let &[outputs, _] = weight.shape() else {
            bail!("weight has shape {:?}, but [outputs, inputs] is expected", weight.shape())
        };
        let mut layer = tilewise_primitives::Linear::new(weight).into_candle()?;
        if let Some(bias) = bias {
            if bias.dims() != [outputs] {
                bail!("bias has shape {:?}, but weight has {outputs} outputs", bias.dims());
            }
            layer =
                layer.with_bias(&bias.to_dtype(DType::F32)?.to_vec1::<f32>()?[..]).into_candle()?;
        }
        Ok(Self { layer: Arc::new(layer), rounding, tracked: first_tracked([bias]).cloned() })
    }

    /// Chooses how inputs are rounded. `forward` refuses one that does not suit the weights.
    #[must_use]
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shape = [&x.dims()[..x.rank().saturating_sub(1)], &[self.layer.outputs()]].concat();
        let gemm = Gemm::new().rounding(self.rounding);
        let result = with_view("x", x, |view| {
            filled(x.dtype(), &shape, |out| self.layer.run_with(gemm, view, out).into_candle())
        })?;
        refusing_backward(result, first_tracked([Some(x), self.tracked.as_ref()]))
    }
}
