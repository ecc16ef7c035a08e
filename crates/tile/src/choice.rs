//! The one table from weights, activations and CPU to a micro-kernel.

use tilewise_dtypes::internal::Format;
use tilewise_simd::Cpu;

#[cfg(feature = "integers")]
use crate::blocks::{CHUNK, DequantizedBlocks, GROUP, Int8Quads, IntegerBlocks};
use crate::floats::Floats;
#[cfg(feature = "attention")]
use crate::nibbles::Nibbles;
#[cfg(feature = "integers")]
use crate::pairs::Int16Pairs;
use crate::pairs::{Bf16Pairs, Bf16Tiles};

/// What B holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightKind {
    /// One number for each element.
    Elements(Format),
    /// ggml's blocks, of this many weights each.
    Blocks(usize),
    /// The keys or values of a 4-bit cache.
    Nibbles,
}

/// The type in which A is multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activations {
    /// As `f32`, with no rounding.
    #[default]
    F32,
    /// Rounded to bf16.
    Bf16,
    /// Rounded to bf16, and so is B.
    BothBf16,
    /// As `i16`: integers as they are, and floats rounded with a scale for each row.
    Int16,
    /// Rounded to `i8`, with a scale for every 32.
    Int8,
    /// Rounded to `i8`, with a scale for every 256.
    Int8Per256,
}

/// A [`Product`](crate::Product) of any type.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant holds the product of that name")]
pub enum Choice {
    Floats(Floats),
    Bf16Pairs(Bf16Pairs),
    Bf16Tiles(Bf16Tiles),
    #[cfg(feature = "attention")]
    Nibbles(Nibbles),
    #[cfg(feature = "integers")]
    Int16Pairs(Int16Pairs),
    #[cfg(feature = "integers")]
    DequantizedBlocks(DequantizedBlocks),
    #[cfg(feature = "integers")]
    IntegerBlocks(IntegerBlocks),
    #[cfg(feature = "integers")]
    Int8Quads(Int8Quads),
}

/// The fastest product of these operands, or `None` if no kernel multiplies them.
#[inline]
pub fn choose(weights: WeightKind, activations: Activations, cpu: Cpu) -> Option<Choice> {
    use Activations::*;
    use WeightKind::Elements;
    let floats = Floats(activations);
    Some(match (weights, activations, cpu.bf16) {
        (Elements(Format::Bf16), Bf16, Some(unit)) | (Elements(_), BothBf16, Some(unit)) => {
            if unit.has_tiles() {
                Choice::Bf16Tiles(Bf16Tiles(unit))
            } else {
                Choice::Bf16Pairs(Bf16Pairs(unit))
            }
        }
        (Elements(_), F32 | Bf16 | BothBf16, _) => Choice::Floats(floats),
        #[cfg(feature = "attention")]
        (WeightKind::Nibbles, F32 | Bf16 | BothBf16, _) => Choice::Nibbles(Nibbles(floats)),
        #[cfg(feature = "integers")]
        (Elements(Format::I8 | Format::I16), Int16, _) => Choice::Int16Pairs(Int16Pairs(cpu.dots)),
        #[cfg(feature = "integers")]
        (WeightKind::Blocks(_), F32 | Bf16, _) => {
            Choice::DequantizedBlocks(DequantizedBlocks(floats))
        }
        #[cfg(feature = "integers")]
        (WeightKind::Blocks(_), Int8, _) => {
            Choice::IntegerBlocks(IntegerBlocks { dots: cpu.dots, span: GROUP })
        }
        #[cfg(feature = "integers")]
        (WeightKind::Blocks(CHUNK), Int8Per256, _) => {
            Choice::IntegerBlocks(IntegerBlocks { dots: cpu.dots, span: CHUNK })
        }
        #[cfg(feature = "integers")]
        (Elements(Format::I8), Int8, _) => Choice::Int8Quads(Int8Quads(cpu.dots)),
        _ => return None,
    })
}
