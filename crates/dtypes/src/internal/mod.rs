//! How the Tilewise crates talk to each other. **Internal**: it changes in any release.

mod axes;
mod block;
mod buffer;
mod copy;
mod order;
mod quantize;
mod raw;
mod stage;

pub use axes::{Axis, merge_axes};
pub use block::{Block, BlockMut};
pub use buffer::{Buffer, reserve};
pub use copy::copy;
pub use num_traits::{AsPrimitive, WrappingAdd, WrappingMul, WrappingSub};
pub use order::Ordered;
pub use quantize::{largest_magnitude, quantize_row};
pub use raw::{
    Raw, RawMut, bytes, bytes_mut, cast, cast_mut, lanes_of, lanes_of_mut, parts, parts_mut,
};
pub use stage::{STAGING, byte_pairs, panel_range, stage, stage_copy};

pub use crate::error::error;
pub use crate::layout::Layout;
use crate::{ErrorKind, Result};

/// Returns an error of the given kind and message unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if let false = $condition {
            return Err($crate::internal::error($crate::ErrorKind::$kind, format_args!($($message)+)));
        }
    };
}

/// Evaluates `body` with `T` naming the element type of a `Format`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_element {
    ($format:expr, |$T:ident| $body:expr) => {
        $crate::with_element!($format, $T, $body; F32 f32, F16 $crate::f16, Bf16 $crate::bf16, I8 i8, U8 u8, I16 i16, I32 i32)
    };
    ($format:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $format {$(
            tilewise_simd::Format::$variant => {
                type $T = $type;
                $body
            }
        )*}
    };
}

/// Checks the length of a slice.
#[inline]
pub fn same_len(argument: &str, len: usize, expected: usize) -> Result<()> {
    ensure!(len == expected, Shape, "{argument} has {len} elements, but {expected} are expected");
    Ok(())
}

/// Checks the shape of a view.
#[inline]
pub fn same_shape(argument: &str, shape: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        shape == expected,
        Shape,
        "{argument} has shape {shape:?}, but {expected:?} is expected"
    );
    Ok(())
}

/// The product of `factors`, which must fit in `isize`.
#[inline]
pub fn element_count(argument: &str, factors: &[usize]) -> Result<usize> {
    let product = factors.iter().try_fold(1_usize, |product, &factor| product.checked_mul(factor));
    let too_large = || {
        error(
            ErrorKind::Overflow,
            format_args!("{argument} is too large: the product of {factors:?} overflows"),
        )
    };
    product.filter(|&product| isize::try_from(product).is_ok()).ok_or_else(too_large)
}
