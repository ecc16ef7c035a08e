//! Exact integer products.

use tilewise_dtypes::internal::{Format, same_len};
use tilewise_dtypes::{Element, Result, View, ViewMut, ensure};
use tilewise_reduce::Reduction;
use tilewise_simd::Cpu;
use tilewise_strided::{Raw, RawMut};
use tilewise_tile::{Activations, Choice, WeightKind, choose};

use super::batch::RowOrder;
use super::driver;
use super::epilogue::{IntegerEpilogue, round_wrapping};
use super::matrix::{Matrix, MatrixB};
use super::overflow::{check_depth, largest_magnitude};
use super::problem::{Problem, broadcast};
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

    fn run_raw(&self, mut a: Raw<'_>, b: MatrixB<'_>, c: RawMut<'_>) -> Result<()> {
        check_finite("alpha", self.epilogue.alpha)?;
        check_finite("beta", self.epilogue.beta)?;
        ensure!(
            !matches!(b.kind(), WeightKind::Blocks(_)),
            Parameter,
            "b holds {b}, but integers are expected"
        );
        let mut problem = Problem::dense(a.shape(), b, c)?;
        broadcast("a", &mut a.layout, problem.c.shape())?;
        same_len(
            "compensation",
            self.epilogue.compensation.map_or(problem.n, <[i32]>::len),
            problem.n,
        )?;
        check_range(&a, &problem)?;
        let Some(Choice::Int16Pairs(product)) =
            choose(b.kind(), Activations::Int16, Cpu::current())
        else {
            unreachable!("`check_range` found integers")
        };
        problem.fold_batch(Some(&mut a), None, RowOrder::Any);
        driver::run(product, (&a).into(), problem, &self.epilogue)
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

fn check_range(a: &Raw<'_>, problem @ Problem { b, k, .. }: &Problem<'_>) -> Result<()> {
    let of_b = if a.format == Format::I16 { Format::I16 } else { Format::I8 };
    ensure!(
        matches!(a.format, Format::I8 | Format::U8 | Format::I16)
            && b.kind() == WeightKind::Elements(of_b),
        Parameter,
        "a holds {} and b {b}, but i8 x i8, u8 x i8 or i16 x i16 is expected",
        a.format.name()
    );
    let largest = match (a.format, b) {
        (Format::I8, _) => [128, 128],
        (Format::U8, _) => [255, 128],
        (_, MatrixB::Plain(b)) if !problem.is_empty() => {
            [largest_magnitude(a)?, largest_magnitude(b)?]
        }
        (_, MatrixB::Elements(b)) if !problem.is_empty() => {
            [largest_magnitude(a)?, b.largest_magnitude]
        }
        _ => [0, 0],
    };
    check_depth(*k, largest)
}
