//! Exact integer products.

use tilewise_dtypes::internal::{Raw, RawMut, cast, same_len};
use tilewise_dtypes::{Element, MAX_RANK, Result, View, ViewMut, ensure};
use tilewise_reduce::Reduction;
use tilewise_simd::Format;

use super::epilogue::Epilogue;
use super::product::{Form, Product};
use super::{Matrix, driver};
use crate::copy::matrix_shape;

/// `c = a * b` in `i32`, exactly, for `i8 x i8`, `u8 x i8` or `i16 x i16`. Shapes are as for
/// [`Gemm`](crate::Gemm).
///
/// A product that could overflow is refused: `k` above 131,071 for `i8`, above 65,793 for `u8`, and
/// for `i16` when `k` times the largest magnitudes of `a` and `b` exceeds `i32::MAX`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct IntegerGemm<'a> {
    pub(super) accumulate: bool,
    pub(super) compensation: Option<&'a [i32]>,
}

impl<'a> IntegerGemm<'a> {
    /// The plain product, which never reads `c`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the product to `c`, wrapping.
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Adds one value to each column, wrapping: a [`shift_compensation`], or a bias.
    pub fn compensation(self, compensation: &'a [i32]) -> Self {
        Self { compensation: Some(compensation), ..self }
    }

    /// Multiplies.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, the types are another pair, or the product could overflow.
    pub fn run<'b, A: Element>(
        &self,
        a: View<'_, A>,
        b: impl Into<Matrix<'b>>,
        c: ViewMut<'_, i32>,
    ) -> Result<()> {
        self.run_raw(Raw::new(a), b.into().0, &RawMut::new(c))
    }

    fn run_raw(&self, a: Raw<'_>, b: Form<'_>, c: &RawMut<'_>) -> Result<()> {
        let product = Product::new(a, b, c)?;
        same_len("compensation", self.compensation.map_or(product.n, <[i32]>::len), product.n)?;
        check_range(&product)?;
        driver::run(&product, &Epilogue::Integer(self))
    }
}

/// Writes `-128` times each column's sum, wrapping. It undoes the shift when a `u8` A holds signed
/// values plus 128.
///
/// # Errors
///
/// Unless `b` is `[k, out.len()]`.
pub fn shift_compensation(b: View<'_, i8>, out: &mut [i32]) -> Result<()> {
    same_len("out", out.len(), matrix_shape("b", b.shape())?[1])?;
    Reduction::over(&[0]).sum(b, (&mut *out).into())?;
    out.iter_mut().for_each(|sum| *sum = sum.wrapping_mul(-128));
    Ok(())
}

fn check_range(&Product { ref a, ref b, k, .. }: &Product<'_>) -> Result<()> {
    let types = (a.format, b.format());
    let known = matches!(types, (Format::I8 | Format::U8, Format::I8) | (Format::I16, Format::I16));
    ensure!(
        known,
        Parameter,
        "a holds {} and b {}, but i8 x i8, u8 x i8 or i16 x i16 is expected",
        types.0.name(),
        types.1.name()
    );
    let largest = match (a.format, b) {
        (Format::I8, _) => [128, 128],
        (Format::U8, _) => [255, 128],
        (_, Form::Plain(b)) => [largest_magnitude(a)?, largest_magnitude(b)?],
        (_, Form::Packed(b)) => [largest_magnitude(a)?, b.largest_magnitude],
    };
    check_depth(k, largest)
}

/// Refuses a depth at which products of these magnitudes could overflow.
pub(super) fn check_depth(k: usize, largest: [u64; 2]) -> Result<()> {
    let bound = u128::from(largest[0] * largest[1]) * k as u128;
    ensure!(
        bound <= i32::MAX as u128,
        Overflow,
        "k is {k}, so with magnitudes of up to {largest:?} a sum could reach {bound}, beyond {}",
        i32::MAX
    );
    Ok(())
}

/// The largest magnitude in an `i16` view, and 0 for any other type.
pub(super) fn largest_magnitude(view: &Raw<'_>) -> Result<u64> {
    let mut largest = [0];
    if view.format == Format::I16 {
        let axes: [usize; MAX_RANK] = std::array::from_fn(|axis| axis);
        let typed = View::<i16>::strided(cast(view.bytes), view.shape(), view.layout.strides())?;
        Reduction::over(&axes[..view.shape().len()])
            .abs_max(typed, ViewMut::new(&mut largest, &[])?)?;
    }
    Ok(largest[0].into())
}
