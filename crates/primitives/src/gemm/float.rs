//! Products with float results.

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{AnyFloat, DynView, Float, Result, View, ViewMut, ensure};
use tilewise_strided::{MatRef, Raw, RawMut};
use tilewise_tile::Choice;
use tilewise_tile::floats::Floats;

use super::batch::RowOrder;
use super::epilogue::{FloatEpilogue, RowScaled};
use super::matrix::{Matrix, MatrixB};
use super::packed_a::{SourceOfA, Unpacked};
use super::problem::{Problem, broadcast};
use super::rounding::with_scales;
use super::{PackedMatrix, RoundedRows, Rounding, driver, small};
use crate::Function;

/// `c = activation(alpha * a * b + beta * c + bias) + residual`, with `f32` sums.
///
/// `a` is `[m, k]`, `b` is `[k, n]` and `c` is `[m, n]`. Transposes and leading dimensions are the
/// views' strides. Further leading axes of `c` are a batch, to which `a` and `b` broadcast. Matrices
/// that share one `b` are multiplied as one, so `[32, 1, k]` costs what `[32, k]` does.
///
/// A row's bits do not depend on the other rows, on the threads, or on whether `b` is packed. Scratch
/// is kept, so a repeated call does not allocate. It is about 5 MB a worker, as much again for rows of
/// `a` that the workers share, and a scale for each row under [`Rounding::I16`].
///
/// For a model's layers, [`Linear`](crate::Linear) is shorter.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gemm<'a> {
    pub(super) epilogue: FloatEpilogue<'a>,
    pub(super) residual: Option<DynView<'a>>,
    pub(super) rounding: Option<Rounding>,
}

impl Default for Gemm<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Gemm<'a> {
    /// The plain product `c = a * b`.
    pub const fn new() -> Self {
        Self { epilogue: FloatEpilogue::COPY, residual: None, rounding: None }
    }

    /// Scales the product.
    pub const fn alpha(mut self, alpha: f32) -> Self {
        self.epilogue.alpha = alpha;
        self
    }

    /// Adds a multiple of what `c` held. With 0, `c` is never read.
    pub const fn beta(mut self, beta: f32) -> Self {
        self.epilogue.beta = beta;
        self
    }

    /// Adds one value to each column.
    pub fn bias<T: Float>(mut self, bias: &'a [T]) -> Self {
        self.epilogue.bias = Some(MatRef::row(bias));
        self
    }

    /// Applies a function after the bias.
    pub const fn activation(mut self, function: Function) -> Self {
        self.epilogue.activation = Some(function);
        self
    }

    /// Adds a view that broadcasts to `c`, after the activation.
    pub fn residual<T: AnyFloat>(mut self, residual: View<'a, T>) -> Self {
        self.residual = Some(residual.erased());
        self
    }

    /// Has [`run`](Self::run) round `a` to a narrower type, which is faster to multiply.
    pub const fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..self }
    }

    /// Multiplies floats by floats, or by [quantised](PackedMatrix::quantized) or
    /// [block](PackedMatrix::from_blocks) weights.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, `b` holds plain integers, or the [`Rounding`] does not suit `b`.
    /// With [`Rounding::I16`], also as [`run_quantized`](Self::run_quantized).
    pub fn run<'b, A: AnyFloat, C: AnyFloat>(
        &self,
        a: View<'_, A>,
        b: impl Into<Matrix<'b>>,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.run_raw(Raw::new(a), b.into().0, RawMut::new(c))
    }

    /// Multiplies rows that are already rounded. The bits are those of [`run`](Self::run) with the
    /// same [`Rounding`].
    ///
    /// # Errors
    ///
    /// If that rounding does not suit `b`, another is set, or the shapes do not fit. `a` does not broadcast.
    pub fn run_rounded<C: AnyFloat>(
        &self,
        a: &RoundedRows,
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.on_rounded(a, b.as_b(), RawMut::new(c))
    }

    /// A linear layer with both sides quantised: the integer product is exact, and is then scaled.
    ///
    /// `a` and `a_scales` come from [`quantize_rows`](crate::quantize_rows), and `b` from
    /// [`PackedMatrix::quantized`].
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, `b` is not quantised, or `k` is above 131,071.
    pub fn run_quantized<C: AnyFloat>(
        &self,
        a: View<'_, i8>,
        a_scales: &[f32],
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.on_quantized(Raw::new(a), a_scales, b.as_b(), RawMut::new(c))
    }

    fn run_raw(&self, mut a: Raw<'_>, b: MatrixB<'_>, c: RawMut<'_>) -> Result<()> {
        let mut problem = Problem::dense(a.shape(), b, c)?;
        broadcast("a", &mut a.layout, problem.c.shape())?;
        let choice = self.rounding.unwrap_or_default().product_with(&b)?;
        let mut epilogue = self.epilogue_for(&problem)?;
        problem.fold_batch(Some(&mut a), epilogue.residual.as_mut(), RowOrder::Any);
        multiply(choice, &a, problem, &epilogue)
    }

    fn on_rounded(&self, a: &RoundedRows, b: MatrixB<'_>, c: RawMut<'_>) -> Result<()> {
        let (rounding, asked) = (a.rounding(), self.rounding.unwrap_or_default());
        let choice = rounding.product_with(&b)?;
        ensure!(
            asked == Rounding::None || asked == rounding,
            Parameter,
            "rounding is {asked:?}, but a is rounded to {rounding:?}"
        );
        let mut problem = Problem::dense(a.shape(), b, c)?;
        let mut epilogue = self.epilogue_for(&problem)?;
        let batch = |shape: &[usize]| shape.len() - 2;
        let c = problem.c.shape();
        same_shape("a's batch", &a.shape()[..batch(a.shape())], &c[..batch(c)])?;
        problem.fold_batch(None, epilogue.residual.as_mut(), RowOrder::Fixed);
        match choice {
            Choice::IntegerBlocks(product) => {
                driver::run(product, a.as_source(), problem, &epilogue)
            }
            Choice::Int8Quads(product) => driver::run(product, a.as_source(), problem, &epilogue),
            other => unreachable!("{other:?} takes no rounded bytes"),
        }
    }

    fn on_quantized(
        &self,
        mut a: Raw<'_>,
        scales: &[f32],
        b: MatrixB<'_>,
        c: RawMut<'_>,
    ) -> Result<()> {
        ensure!(
            b.scales().is_some(),
            Parameter,
            "b holds {b}, but weights with a scale for each column are expected"
        );
        let Choice::Int16Pairs(product) = Rounding::I16.product_with(&b)? else {
            unreachable!("only one product takes i16")
        };
        self.rounding.unwrap_or_default().product_with(&b)?;
        let mut problem = Problem::dense(a.shape(), b, c)?;
        let mut then = self.epilogue_for(&problem)?;
        let given = a.layout;
        broadcast("a", &mut a.layout, problem.c.shape())?;
        same_shape("a", given.shape(), a.shape())?;
        same_len("a_scales", scales.len(), a.shape().iter().rev().skip(1).product())?;
        problem.fold_batch(Some(&mut a), then.residual.as_mut(), RowOrder::Fixed);
        let epilogue = &RowScaled { scales, sources: None, then: &then };
        driver::run(product, (&a).into(), problem, epilogue)
    }

    #[inline]
    pub(super) fn epilogue_for<'b>(&self, problem: &Problem<'b>) -> Result<FloatEpilogue<'b>>
    where
        'a: 'b,
    {
        let (b, c) = (&problem.b, problem.c.shape());
        Ok(FloatEpilogue {
            column_scales: b.scales(),
            ..self.fitted_epilogue(b.shape()[b.shape().len() - 1], c)?
        })
    }

    /// Checks the bias against the `columns` of B, and broadcasts the residual to the shape of C.
    #[inline]
    pub(super) fn fitted_epilogue(&self, columns: usize, c: &[usize]) -> Result<FloatEpilogue<'a>> {
        let mut epilogue = self.epilogue;
        same_len("bias", epilogue.bias.map_or(columns, |bias| bias.shape()[1]), columns)?;
        if let Some(residual) = self.residual.map(Raw::new) {
            epilogue.residual =
                Some(Raw { layout: residual.layout.broadcast("residual", c)?, ..residual });
        }
        Ok(epilogue)
    }
}

/// Runs a product of floats on the micro-kernel that was chosen for it.
pub(super) fn multiply(
    choice: Choice,
    a: &Raw<'_>,
    problem: Problem<'_>,
    epilogue: &FloatEpilogue<'_>,
) -> Result<()> {
    match choice {
        _ if problem.is_empty() => Ok(()),
        Choice::Floats(Floats::EXACT) if epilogue.is_a_copy() && small::suits(a, &problem) => {
            small::run(a, problem)
        }
        Choice::Floats(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::Bf16Pairs(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::Bf16Tiles(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::Int8Quads(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::DequantizedBlocks(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::IntegerBlocks(product) => driver::run(product, a.into(), problem, epilogue),
        Choice::Int16Pairs(product) => with_scales(a, problem.b, |scales| {
            let epilogue = &RowScaled { scales, sources: problem.sources, then: epilogue };
            driver::run(product, SourceOfA::Unpacked(Unpacked { a, scales }), problem, epilogue)
        }),
        other => unreachable!("{other:?} takes no matrix"),
    }
}
