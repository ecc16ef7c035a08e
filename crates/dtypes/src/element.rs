//! The element types.

use std::fmt::Debug;

use half::{bf16, f16};
use tilewise_simd::Format;

/// A number that tensors hold: `f32`, `f16`, `bf16`, `i8`, `u8`, `i16` or `i32`. Sealed.
pub trait Element: Copy + Default + PartialOrd + Debug + Send + Sync + 'static + Stored {}

/// `f32`, `f16` or `bf16`. Sealed.
pub trait Float: Element {}

/// Seals [`Element`].
///
/// # Safety
///
/// `FORMAT` describes the type, which has no padding and accepts any bits.
pub unsafe trait Stored {
    #[doc(hidden)]
    const FORMAT: Format;
}

macro_rules! elements {
    ($($type:ty: $format:ident),*) => {$(
        // SAFETY: these are primitive numbers, or transparent wrappers of `u16`.
        unsafe impl Stored for $type {
            const FORMAT: Format = Format::$format;
        }
        impl Element for $type {}
    )*};
}

elements!(f32: F32, f16: F16, bf16: Bf16, i8: I8, u8: U8, i16: I16, i32: I32);

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}
