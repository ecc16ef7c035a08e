//! The numbers of element types and block formats.

use tilewise_primitives::{BlockFormat, FloatType, WeightType};

/// 32-bit floats. This and the following types have the numbers of `enum ggml_type`.
pub const TILEWISE_F32: u32 = 0;
/// IEEE half-precision floats.
pub const TILEWISE_F16: u32 = 1;
/// bfloat16.
pub const TILEWISE_BF16: u32 = 30;
/// 32-bit integers, for expert ids and block tables.
pub const TILEWISE_I32: u32 = 26;
/// Weights in the Q4_0 blocks of GGUF.
pub const TILEWISE_Q4_0: u32 = 2;
/// Weights in the Q4_1 blocks of GGUF.
pub const TILEWISE_Q4_1: u32 = 3;
/// Weights in the Q5_0 blocks of GGUF.
pub const TILEWISE_Q5_0: u32 = 6;
/// Weights in the Q5_1 blocks of GGUF.
pub const TILEWISE_Q5_1: u32 = 7;
/// Weights in the Q8_0 blocks of GGUF.
pub const TILEWISE_Q8_0: u32 = 8;
/// Weights in the Q2_K blocks of GGUF.
pub const TILEWISE_Q2_K: u32 = 10;
/// Weights in the Q3_K blocks of GGUF.
pub const TILEWISE_Q3_K: u32 = 11;
/// Weights in the Q4_K blocks of GGUF.
pub const TILEWISE_Q4_K: u32 = 12;
/// Weights in the Q5_K blocks of GGUF.
pub const TILEWISE_Q5_K: u32 = 13;
/// Weights in the Q6_K blocks of GGUF.
pub const TILEWISE_Q6_K: u32 = 14;
/// Weights in the IQ4_NL blocks of GGUF.
pub const TILEWISE_IQ4_NL: u32 = 20;
/// Weights in the IQ4_XS blocks of GGUF.
pub const TILEWISE_IQ4_XS: u32 = 23;
/// Weights in the MXFP4 blocks of GGUF.
pub const TILEWISE_MXFP4: u32 = 39;

pub(crate) fn weight_type(number: u32) -> Option<WeightType> {
    Some(match number {
        TILEWISE_F32 => FloatType::F32.into(),
        TILEWISE_F16 => FloatType::F16.into(),
        TILEWISE_BF16 => FloatType::Bf16.into(),
        TILEWISE_Q4_0 => BlockFormat::Q4_0.into(),
        TILEWISE_Q4_1 => BlockFormat::Q4_1.into(),
        TILEWISE_Q5_0 => BlockFormat::Q5_0.into(),
        TILEWISE_Q5_1 => BlockFormat::Q5_1.into(),
        TILEWISE_Q8_0 => BlockFormat::Q8_0.into(),
        TILEWISE_Q2_K => BlockFormat::Q2_K.into(),
        TILEWISE_Q3_K => BlockFormat::Q3_K.into(),
        TILEWISE_Q4_K => BlockFormat::Q4_K.into(),
        TILEWISE_Q5_K => BlockFormat::Q5_K.into(),
        TILEWISE_Q6_K => BlockFormat::Q6_K.into(),
        TILEWISE_IQ4_NL => BlockFormat::IQ4_NL.into(),
        TILEWISE_IQ4_XS => BlockFormat::IQ4_XS.into(),
        TILEWISE_MXFP4 => BlockFormat::MXFP4.into(),
        _ => return None,
    })
}

/// 1 if a linear layer takes weights of this type, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_is_weight_type(number: u32) -> i32 {
    weight_type(number).is_some().into()
}
