//! Reductions of a whole slice.

use tilewise_dtypes::{Result, View, ViewMut};

use crate::{Reducible, Reduction};

fn scalar<U>(value: &mut U) -> ViewMut<'_, U> {
    std::slice::from_mut(value).into()
}

fn whole<T, U: Default>(
    values: &[T],
    reduce: impl FnOnce(&Reduction<'_>, View<'_, T>, ViewMut<'_, U>) -> Result<()>,
) -> Result<U> {
    let mut result = U::default();
    reduce(&Reduction::over(&[0]), values.into(), scalar(&mut result)).map(|()| result)
}

const VALID: &str = "a slice has axis 0, and one output needs no allocation";

/// [`Reduction::sum`] of a slice.
pub fn sum<T: Reducible>(values: &[T]) -> T::Sum {
    whole(values, |all, x, out| all.sum(x, out)).expect(VALID)
}

/// [`Reduction::sum_squares`] of a slice.
pub fn sum_squares<T: Reducible>(values: &[T]) -> T::Sum {
    whole(values, |all, x, out| all.sum_squares(x, out)).expect(VALID)
}

/// [`Reduction::mean`] of a slice.
pub fn mean<T: Reducible>(values: &[T]) -> f32 {
    whole(values, |all, x, out| all.mean(x, out)).expect(VALID)
}

/// [`Reduction::min`] of a slice.
pub fn min<T: Reducible>(values: &[T]) -> T {
    whole(values, |all, x, out| all.min(x, out)).expect(VALID)
}

/// [`Reduction::max`] of a slice.
pub fn max<T: Reducible>(values: &[T]) -> T {
    whole(values, |all, x, out| all.max(x, out)).expect(VALID)
}

/// [`Reduction::min_max`] of a slice.
pub fn min_max<T: Reducible>(values: &[T]) -> (T, T) {
    let mut max = T::default();
    let min = whole(values, |all, x, min| all.min_max(x, min, scalar(&mut max))).expect(VALID);
    (min, max)
}

/// [`Reduction::abs_max`] of a slice.
pub fn abs_max<T: Reducible>(values: &[T]) -> T::Magnitude {
    whole(values, |all, x, out| all.abs_max(x, out)).expect(VALID)
}

/// [`Reduction::log_sum_exp`] of a slice.
pub fn log_sum_exp<T: Reducible>(values: &[T]) -> f32 {
    whole(values, |all, x, out| all.log_sum_exp(x, out)).expect(VALID)
}

/// [`Reduction::argmin`] of a slice.
///
/// # Errors
///
/// If it is empty.
pub fn argmin<T: Reducible>(values: &[T]) -> Result<usize> {
    whole(values, |all, x, out| all.argmin(x, out))
}

/// [`Reduction::argmax`] of a slice.
///
/// # Errors
///
/// If it is empty.
pub fn argmax<T: Reducible>(values: &[T]) -> Result<usize> {
    whole(values, |all, x, out| all.argmax(x, out))
}
