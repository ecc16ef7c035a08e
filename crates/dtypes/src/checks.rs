//! The checks that every crate makes, so that their messages read alike.

use crate::error::{error, out_of_memory};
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

/// Makes room in `list` for `total` items in all.
pub fn reserve<T>(list: &mut Vec<T>, total: usize) -> Result<()> {
    list.try_reserve(total.saturating_sub(list.len()))
        .map_err(|_| out_of_memory(total.saturating_mul(size_of::<T>())))
}
