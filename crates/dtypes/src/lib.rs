#![doc = include_str!("../README.md")]

mod block_format;
mod checks;
mod convert;
mod dynamic;
mod element;
mod error;
mod format;
#[doc(hidden)]
pub mod internal;
mod layout;
mod view;
mod weights;

pub use block_format::BlockFormat;
pub use convert::convert;
pub use dynamic::{DynView, DynViewMut, Dynamic, FloatType};
pub use element::{AnyElement, AnyFloat, Element, Float};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use layout::MAX_RANK;
pub use view::{View, ViewMut};
pub use weights::{WeightType, Weights};

/// The instruction set that the kernels use: `"avx512"`, `"avx2"`, `"neon"` or `"portable"`.
///
/// It is the best that the CPU has. The environment variable `TILEWISE_TIER`, read once, can name
/// a lower one; any other value is ignored.
pub fn simd_tier() -> &'static str {
    tilewise_simd::Cpu::current().tier.name()
}

/// Whether products that are rounded to bf16 use the CPU's instructions for them.
///
/// Together with [`simd_tier`], it decides the last bits of those products.
pub fn has_bf16_products() -> bool {
    tilewise_simd::Cpu::current().bf16.is_some()
}

/// The name of the instructions that [multiply bf16](has_bf16_products): `"AVX-512 BF16"` or `"AMX"`.
///
/// AMX is used only if the environment variable `TILEWISE_EXTENSIONS` is `amx`.
pub fn bf16_instructions() -> Option<&'static str> {
    let unit = tilewise_simd::Cpu::current().bf16?;
    Some(if unit.has_tiles() { "AMX" } else { "AVX-512 BF16" })
}
