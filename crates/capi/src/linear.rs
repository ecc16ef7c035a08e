//! Linear layers.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use tilewise_primitives::{DynViewMut, Linear, WeightType};

use crate::arguments::{self, array, refill, required};
use crate::status::{guarded, require};
use crate::tensor::{Argument, output};
use crate::threads::on_threads;
use crate::{Status, Tensor, Threads};

/// A packed copy of a layer's weights. Any number of threads may run one at once.
#[derive(Debug)]
pub struct Layer {
    pub(crate) linear: Linear,
    weight_type: WeightType,
    /// The first extent of weights that have three axes.
    pub(crate) experts: Option<usize>,
}

/// The options of `tilewise_linear_new`. Set `size`, and leave zero in what you do not need.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LayerOptions {
    /// `sizeof(tilewise_linear_options)`. It lets later releases add fields.
    pub size: usize,
    /// One value to add to each output, of each expert.
    pub bias: *const Tensor,
    /// If not 0, inputs are not rounded. By default they are rounded to 8 bits for block weights, as in
    /// ggml, and to bf16 for bf16 weights if the CPU multiplies bf16.
    pub f32_activations: usize,
}

/// Packs `weights` of `[outputs, inputs]`, or of `[experts, outputs, inputs]`, into a new `*layer`.
/// `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_linear_new(
    weights: Option<&Tensor>,
    options: *const LayerOptions,
    threads: Option<&Threads>,
    layer: *mut *mut Layer,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and `LayerOptions` is a size followed by plain data.
    guarded(|| unsafe {
        let layer = required("layer", layer.cast::<MaybeUninit<*mut Layer>>().as_mut())?;
        let (weights, options) =
            (Argument::new("weights", weights)?.weights()?, arguments::options(options)?);
        let bias = Argument::optional("bias", options.bias.as_ref())?;
        let shape = weights.shape();
        require!(
            matches!(shape.len(), 2 | 3),
            "weights has {} axes, but 2 or 3 are expected",
            shape.len()
        );
        let experts = (shape.len() == 3).then_some(shape[0]);
        on_threads(threads, || {
            let mut linear = Linear::new(weights)?;
            if let Some(bias) = bias {
                linear = linear.with_bias(bias.weights()?)?;
            }
            if options.f32_activations != 0 {
                linear = linear.with_f32_activations();
            }
            layer.write(Box::into_raw(Box::new(Layer {
                linear,
                weight_type: weights.weight_type(),
                experts,
            })));
            Ok(())
        })
    })
}

/// Frees a layer. It may be null.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_linear_free(layer: Option<Box<Layer>>) {
    drop(layer);
}

/// Multiplies `x` of `[.., inputs]` into `out` of `[.., outputs]`. A row's result is bit-identical in any batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_linear_run(
    layer: Option<&Layer>,
    x: Option<&Tensor>,
    out: Option<&Tensor>,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and `x` is the only input.
    guarded(|| unsafe {
        let (layer, x) = (required("layer", layer)?, Argument::new("x", x)?);
        let out = output(out, &[x.bytes()])?;
        on_threads(threads, || Ok(layer.linear.run(x.floats()?, out)?))
    })
}

/// Writes the weights that a layer was made from, contiguous and in their own type, to `size` bytes at `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_linear_weights(
    layer: Option<&Layer>,
    out: *mut c_void,
    size: usize,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and `array` checks `out` before it is a slice.
    guarded(|| unsafe {
        let Layer { linear, weight_type, .. } = required("layer", layer)?;
        let shape = [linear.outputs(), linear.inputs()];
        let needed = weight_type.size_bytes(&shape)?;
        require!(size == needed, "size is {size}, but the weights take {needed} bytes");
        if array("out", out.cast_const().cast::<u8>(), size)?.is_empty() {
            return Ok(());
        }
        let out = slice::from_raw_parts_mut(out.cast(), size);
        on_threads(threads, || {
            let WeightType::Float(float) = *weight_type else { return Ok(linear.to_blocks(out)?) };
            require!(
                u32::try_from(shape[0]).is_ok(),
                "the layer has {} rows, but the limit is 2^32",
                shape[0]
            );
            let mut rows = Vec::new();
            refill(&mut rows, shape[0], 0)?;
            rows.iter_mut().zip(0..).for_each(|(row, index)| *row = index);
            Ok(linear
                .gather_rows(&rows, DynViewMut::from_bytes(float, out, &shape, &[shape[1], 1])?)?)
        })
    })
}
