//! The table of block formats. To add one, write its reader in `ggml.rs` and its writer in
//! `ggml_writers.rs`, and give it a row here.

use tilewise_dtypes::BlockFormat;

use super::by_chunk::ByChunk;
use super::by_group::ByGroup;
use super::coding::*;
use super::fields::Fields;
use super::product::BlockPanel;
use super::quantize::{self, Quantizer};
use super::{PanelRow, floats, ggml, ggml_writers, integers};
use crate::{PANEL, Staging};

/// How the scale of each sub-block, and its minimum if the codes have one, are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scales {
    /// As an `f16` each.
    F16,
    /// As the exponent of a power of two, in a byte.
    Exponents,
    /// As one `f16` for the chunk, times an unsigned integer of `bits` bits from which `offset` is
    /// subtracted.
    Multiples { bits: usize, offset: i32 },
}

/// All that is known of one format, with its kernels. A program that never asks for one links none.
#[derive(Debug)]
pub struct BlockSpec {
    /// The format's public name and sizes.
    pub format: BlockFormat,
    pub(super) codes: Codes,
    pub(super) scales: Scales,
    /// Reads the blocks of at most one chunk, into fields that are zero.
    pub(super) read: fn(&[u8], &mut Fields),
    /// The inverse of `read`.
    pub(super) write: fn(&Fields, &mut [u8]),
    /// Set if floats can be quantised to this format.
    pub quantizer: Option<Quantizer>,
    pub(super) kernels: Kernels,
}

/// The code that is compiled for one [`Coding`].
#[derive(Debug)]
pub(super) struct Kernels {
    pub(super) write_groups: fn(&Fields, &mut [u8]),
    pub(super) by_group: integers::Kernel,
    /// Only for blocks of 256.
    pub(super) by_chunk: Option<integers::Kernel>,
    pub(super) dequantize_block: fn(&BlockPanel<'_>, &mut Staging),
    pub(super) multiply_row: fn(&[[f32; PANEL]], &BlockPanel<'_>, &mut PanelRow, &mut Staging),
}

macro_rules! table {
    ($format:expr; $($name:ident: $coding:ty, $scales:expr, $layout:ident $(<$($size:literal),+>)?, $quantizer:expr;)*) => {
        match $format {
            $(BlockFormat::$name => Some(&const {
                let kernels = Kernels {
                    write_groups: Fields::write_groups::<$coding>,
                    by_group: integers::multiply::<$coding, ByGroup>,
                    by_chunk: match $scales {
                        Multiples { .. } => Some(integers::multiply::<$coding, ByChunk>),
                        _ => None,
                    },
                    dequantize_block: floats::dequantize_block::<$coding>,
                    multiply_row: floats::multiply_row::<$coding>,
                };
                let (format, codes) = (BlockFormat::$name, <$coding>::CODES);
                let read = ggml::$layout $(::<$($size),+>)?;
                let write = ggml_writers::$layout $(::<$($size),+>)?;
                Self { format, codes, scales: $scales, read, write, quantizer: $quantizer, kernels }
            }),)*
            _ => None,
        }
    };
}

impl BlockSpec {
    /// `None` for a format that only a later `tilewise-dtypes` has.
    // Inlined, it would make the calling crate compile the kernels.
    #[inline(never)]
    pub fn of(format: BlockFormat) -> Option<&'static Self> {
        use Scales::*;
        table! { format;
            //      codes            scales                              layout in a file   quantiser
            Q8_0:   Eight,           F16,                                q8_0,              Some(quantize::Q8_0);
            Q4_0:   Four,            F16,                                nibbles<18, 1>,    Some(quantize::Q4_0);
            Q4_1:   FourFromMinimum, F16,                                nibbles<20, 2>,    None;
            Q5_0:   Five,            F16,                                nibbles<22, 1>,    None;
            Q5_1:   FiveFromMinimum, F16,                                nibbles<24, 2>,    None;
            Q2_K:   TwoFromMinimum,  Multiples { bits: 4, offset: 0 },   q2_k,              None;
            Q3_K:   Three,           Multiples { bits: 6, offset: 32 },  q3_k,              None;
            Q4_K:   FourFromMinimum, Multiples { bits: 6, offset: 0 },   q4_k_or_q5_k<144>, Some(quantize::Q4_K);
            Q5_K:   FiveFromMinimum, Multiples { bits: 6, offset: 0 },   q4_k_or_q5_k<176>, None;
            Q6_K:   Six,             Multiples { bits: 8, offset: 128 }, q6_k,              None;
            IQ4_NL: NonLinear,       F16,                                nibbles<18, 1>,    None;
            IQ4_XS: NonLinear,       Multiples { bits: 8, offset: 32 },  iq4_xs,            None;
            MXFP4:  Fp4,             Exponents,                          mxfp4,             None;
        }
    }

    /// The size in a file of some `weights`, which are known to be whole blocks.
    #[inline]
    pub fn file_bytes(&self, weights: usize) -> usize {
        weights / self.format.block_len() * self.format.block_bytes()
    }
}
