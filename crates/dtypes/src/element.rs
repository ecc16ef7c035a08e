//! The element types.

use std::fmt::Debug;

use half::{bf16, f16};

use crate::format::Format;

/// A number that tensors hold: `f32`, `f16`, `bf16`, `i8`, `u8`, `i16` or `i32`. Sealed.
pub trait Element: Copy + Default + PartialOrd + Debug + Send + Sync + 'static + Stored {}

/// `f32`, `f16` or `bf16`. Sealed.
pub trait Float: Element + AnyFloat {}

/// The element type of a view of floats: a [`Float`], or [`Dynamic`](crate::Dynamic). Sealed.
pub trait AnyFloat: AnyElement {}

/// The element type of any view that a kernel takes: an [`Element`], or [`Dynamic`](crate::Dynamic). Sealed.
pub trait AnyElement: Viewed {}

/// Seals [`AnyElement`].
///
/// # Safety
///
/// The type has no padding and accepts any bits.
pub unsafe trait Viewed: Copy + Send + Sync + 'static {
    /// `None` if each view says what it holds.
    #[doc(hidden)]
    const STATIC_FORMAT: Option<Format>;
}

/// Seals [`Element`].
///
/// # Safety
///
/// `FORMAT` describes the type, which has no padding and accepts any bits.
pub unsafe trait Stored: AnyElement {
    #[doc(hidden)]
    const FORMAT: Format;
}

macro_rules! elements {
    ($($type:ty: $format:ident),*) => {$(
        // SAFETY: these are primitive numbers, or transparent wrappers of `u16`.
        unsafe impl Stored for $type {
            const FORMAT: Format = Format::$format;
        }
        // SAFETY: as above.
        unsafe impl Viewed for $type {
            const STATIC_FORMAT: Option<Format> = Some(Format::$format);
        }
        impl AnyElement for $type {}
        impl Element for $type {}
    )*};
}

elements!(f32: F32, f16: F16, bf16: Bf16, i8: I8, u8: U8, i16: I16, i32: I32);

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}
impl AnyFloat for f32 {}
impl AnyFloat for f16 {}
impl AnyFloat for bf16 {}

/// The bytes of a slice.
#[inline]
pub fn bytes<T: Element>(values: &[T]) -> &[u8] {
    cast(values)
}

/// The bytes of a slice.
#[inline]
pub fn bytes_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    cast_mut(values)
}

/// The same memory as whole elements of another type. Panics if it is misaligned.
#[inline]
pub fn cast<T: Element, U: Element>(values: &[T]) -> &[U] {
    assert!(values.as_ptr().cast::<U>().is_aligned());
    // SAFETY: alignment is asserted, the length rounds down, and elements accept any bits.
    unsafe {
        std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values) / size_of::<U>())
    }
}

/// The same memory as whole elements of another type. Panics if it is misaligned.
#[inline]
pub fn cast_mut<T: Element, U: Element>(values: &mut [T]) -> &mut [U] {
    assert!(values.as_ptr().cast::<U>().is_aligned());
    // SAFETY: alignment is asserted, the length rounds down, and elements accept any bits.
    unsafe {
        std::slice::from_raw_parts_mut(
            values.as_mut_ptr().cast(),
            size_of_val(values) / size_of::<U>(),
        )
    }
}
