//! Reductions over chosen axes.

use tilewise_dtypes::{Result, View, ViewMut};

use crate::Reducible;

/// The axes to reduce, and whether to add to what the output holds.
///
/// Each method reads `x` and writes `out`, whose shape is that of `x` with the reduced axes dropped,
/// or kept with extent 1. Both may have any strides. Each fails, with nothing written, if an axis
/// is out of range or repeated, or if `out` has another shape.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reduction<'a> {
    pub(crate) axes: &'a [usize],
    pub(crate) accumulate: bool,
}

impl<'a> Reduction<'a> {
    /// Reduces `axes`, given in any order. With none, each element is reduced alone.
    pub fn over(axes: &'a [usize]) -> Self {
        Self { axes, accumulate: false }
    }

    /// Treats each output as the result of the same reduction over earlier data, and goes on from
    /// it. The mean, argmin and argmax cannot be continued so, and refuse.
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// The sum: 0 when empty, the same bits on every tier for floats, and wrapping for integers.
    pub fn sum<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, T::Sum>) -> Result<()> {
        (T::kernels().sum)(self, x, out)
    }

    /// The sum of squares, which are widened first and not fused with the addition.
    pub fn sum_squares<T: Reducible>(
        &self,
        x: View<'_, T>,
        out: ViewMut<'_, T::Sum>,
    ) -> Result<()> {
        (T::kernels().sum_squares)(self, x, out)
    }

    /// The mean: NaN when empty. Integers are summed in 64 bits for it.
    pub fn mean<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, f32>) -> Result<()> {
        (T::kernels().mean)(self, x, out)
    }

    /// The least element, or NaN if there is one. When empty, infinity or the largest integer.
    pub fn min<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, T>) -> Result<()> {
        (T::kernels().min)(self, x, out)
    }

    /// The greatest element, or NaN if there is one. When empty, -infinity or the least integer.
    pub fn max<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, T>) -> Result<()> {
        (T::kernels().max)(self, x, out)
    }

    /// [`min`](Self::min) and [`max`](Self::max) in one pass.
    pub fn min_max<T: Reducible>(
        &self,
        x: View<'_, T>,
        min: ViewMut<'_, T>,
        max: ViewMut<'_, T>,
    ) -> Result<()> {
        (T::kernels().min_max)(self, x, min, max)
    }

    /// The greatest absolute value, or NaN if there is one; 0 when empty.
    pub fn abs_max<T: Reducible>(
        &self,
        x: View<'_, T>,
        out: ViewMut<'_, T::Magnitude>,
    ) -> Result<()> {
        (T::kernels().abs_max)(self, x, out)
    }

    /// `ln(Σ e^x)`, without overflow; -infinity when empty.
    pub fn log_sum_exp<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, f32>) -> Result<()> {
        (T::kernels().log_sum_exp)(self, x, out)
    }

    /// The index of the first NaN, or else of the first least element, counted row-major within
    /// the reduced axes. An empty reduction is an error.
    pub fn argmin<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, usize>) -> Result<()> {
        (T::kernels().argmin)(self, x, out)
    }

    /// Like [`argmin`](Self::argmin), for the first greatest element.
    pub fn argmax<T: Reducible>(&self, x: View<'_, T>, out: ViewMut<'_, usize>) -> Result<()> {
        (T::kernels().argmax)(self, x, out)
    }
}
