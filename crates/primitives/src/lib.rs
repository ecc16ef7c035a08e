#![doc = include_str!("../README.md")]

mod adjust;
mod blocks;
mod combine;
mod copy;
mod fill;
mod function;
mod gemm;
mod logits;
mod map;
mod norm;
mod quantize;
mod rotary;
mod routing;
mod rows;
mod sampler;
mod softmax;
mod work;

pub use adjust::{bias_logits, penalize_counts, penalize_repeats, soft_cap};
pub use blocks::{dequantize, dequantize_blocks, quantize_blocks};
pub use combine::{Op, Operand, combine, combine_in_place, combine_view, combine_view_in_place};
pub use copy::{convert, copy, gather_rows, transpose};
pub use fill::{fill, fill_indexed, length_mask};
pub use function::Function;
pub use gemm::{
    Gemm, IntegerGemm, Linear, Matrix, PackedMatrix, RoundedRows, Rounding,
    scaled_shift_compensation, shift_compensation,
};
pub use logits::{top_k, top_k_rows};
pub use map::{
    clamp_in_place, clamped_swiglu, gated, map, map_in_place, map_view, map_view_in_place,
};
pub use norm::Norm;
pub use quantize::quantize_rows;
pub use rotary::{Rotary, Yarn};
pub use routing::Routing;
pub use sampler::{Sampler, top_p};
pub use softmax::Softmax;
pub use tilewise_dtypes::{
    AnyElement, AnyFloat, BlockFormat, DynView, DynViewMut, Dynamic, Element, Error, ErrorKind,
    Float, FloatType, Result, View, ViewMut, WeightType, Weights, bf16, bf16_instructions, f16,
    has_bf16_products, simd_tier,
};
pub use tilewise_reduce::{Reducible, abs_max, argmax, log_sum_exp, max, mean, sum};
pub use tilewise_tasks::{Executor, Team, for_each_chunk, with_executor};
