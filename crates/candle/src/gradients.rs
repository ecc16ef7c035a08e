//! Making a backward pass through one of our results an error, and not a gradient of zero.

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor};

/// Passes its first argument on. The trait's own `bwd` is the error, and quotes the name.
struct NoBackward;

impl CustomOp2 for NoBackward {
    fn name(&self) -> &'static str {
        "tilewise, which is for inference and has no gradients"
    }

    fn cpu_fwd(
        &self,
        result: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((result.clone(), layout.shape().clone()))
    }
}

/// The first of `tensors` that is a variable or was computed from one, if any is.
pub(crate) fn first_tracked<'a>(
    tensors: impl IntoIterator<Item = Option<&'a Tensor>>,
) -> Option<&'a Tensor> {
    tensors.into_iter().flatten().find(|tensor| tensor.track_op())
}

/// Ties a new, contiguous `result` to the `tracked` input that it came from, at the cost of a copy.
pub(crate) fn refusing_backward(result: Tensor, tracked: Option<&Tensor>) -> Result<Tensor> {
    match tracked {
        Some(input) => result.apply_op2(&input.to_device(result.device())?, NoBackward),
        None => Ok(result),
    }
}
