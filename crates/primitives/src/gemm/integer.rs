//! Exact integer products.

use tilewise_dtypes::internal::{Format, same_len};
use tilewise_dtypes::{Element, Result, View, ViewMut, ensure};
use tilewise_reduce::Reduction;
use tilewise_strided::{Raw, RawMut};
use tilewise_tile::pairs::Pairs;

use super::batch::RowOrder;
use super::driver;
use super::epilogue::{IntegerEpilogue, round_wrapping};
use super::matrix::{Form, Matrix, Weights};
use super::overflow::{check_depth, largest_magnitude};
use super::product::Product;
use crate::copy::matrix_shape;

/// `c = alpha * a * b + beta * c + compensation` in `i32`, for `i8 x i8`, `u8 x i8` or `i16 x i16`.
/// Shapes are as for [`Gemm`](crate::Gemm).
///
/// `a * b` is exact. The first two terms are added in `f64` and rounded once, to nearest even. The
/// result wraps.
///
/// A product that could overflow is refused: `k` above 131,071 for `i8`, above 65,793 for `u8`, and
/// for `i16` when `k` times the largest magnitudes of `a` and `b` exceeds `i32::MAX`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct IntegerGemm<'a> {
    epilogue: IntegerEpilogue<'a>,
}

impl<'a> IntegerGemm<'a> {
    /// The plain product, which never reads `c`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Scales the product, but not the compensation.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { epilogue: IntegerEpilogue { alpha, ..self.epilogue } }
    }

    /// Adds a multiple of what `c` held. With 0, `c` is never read.
    pub fn beta(self, beta: f32) -> Self {
        Self { epilogue: IntegerEpilogue { beta, ..self.epilogue } }
    }

    /// The same as a [`beta`](Self::beta) of 1.
    pub fn accumulate(self) -> Self {
        self.beta(1.0)
    }

    /// Adds one value to each column, wrapping: a [`shift_compensation`], or a bias.
    pub fn compensation(self, compensation: &'a [i32]) -> Self {
        Self { epilogue: IntegerEpilogue { compensation: Some(compensation), ..self.epilogue } }
    }

    /// Multiplies.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, the types are another pair, the product could overflow, or alpha
    /// or beta is not finite.
    pub fn run<'b, A: Element>(
        &self,
        a: View<'_, A>,
        b: impl Into<Matrix<'b>>,
        c: ViewMut<'_, i32>,
    ) -> Result<()> {
        self.run_raw(Raw::new(a), b.into().0, RawMut::new(c))
    }

    fn run_raw(&self, a: Raw<'_>, b: Weights<'_>, c: RawMut<'_>) -> Result<()> {
        check_finite("alpha", self.epilogue.alpha)?;
        check_finite("beta", self.epilogue.beta)?;
        let b = b.elements("integers")?;
        let mut product = Product::new(a, b, c)?;
        same_len(
            "compensation",
            self.epilogue.compensation.map_or(product.n, <[i32]>::len),
            product.n,
        )?;
        check_range(&product)?;
        product.fold_batch(None, RowOrder::Any);
        driver::run::<Pairs>(product, None, &self.epilogue)
    }
}

/// Writes `-128` times each column's sum, wrapping. It undoes the shift when a `u8` A holds signed
/// values plus 128.
///
/// # Errors
///
/// Unless `b` is `[k, out.len()]`.
pub fn shift_compensation(b: View<'_, i8>, out: &mut [i32]) -> Result<()> {
    scaled_shift_compensation(b, 1.0, out)
}

/// [`shift_compensation`] for a product with an [`alpha`](IntegerGemm::alpha), rounded to nearest
/// even. The product is rounded too, so their sum may be 1 from the signed product's.
///
/// # Errors
///
/// Unless `b` is `[k, out.len()]` and `alpha` is finite.
pub fn scaled_shift_compensation(b: View<'_, i8>, alpha: f32, out: &mut [i32]) -> Result<()> {
    check_finite("alpha", alpha)?;
    same_len("out", out.len(), matrix_shape("b", b.shape())?[1])?;
    Reduction::over(&[0]).sum(b, (&mut *out).into())?;
    out.iter_mut()
        .for_each(|sum| *sum = round_wrapping(-128.0 * f64::from(alpha) * f64::from(*sum)));
    Ok(())
}

fn check_finite(argument: &str, factor: f32) -> Result<()> {
    ensure!(factor.is_finite(), Parameter, "{argument} is {factor}, but it must be finite");
    Ok(())
}

fn check_range(product: &Product<'_>) -> Result<()> {
    let Product { a, b, k, .. } = product;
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
        _ if product.is_empty() => [0, 0],
        (_, Form::Plain(b)) => [largest_magnitude(a)?, largest_magnitude(b)?],
        (_, Form::Packed(b)) => [largest_magnitude(a)?, b.largest_magnitude],
    };
    check_depth(*k, largest)
}
