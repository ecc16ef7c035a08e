//! Products with float results.

use tilewise_dtypes::internal::{error, same_len, same_shape};
use tilewise_dtypes::{ErrorKind, Float, Result, View, ViewMut, ensure};
use tilewise_strided::{MatRef, Raw, RawMut};
use tilewise_tile::bf16::Bf16Pairs;
use tilewise_tile::floats::Floats;
use tilewise_tile::pairs::Pairs;

use super::batch::RowOrder;
use super::blocks::{BlockProduct, PackedBlocks, RoundedRows};
use super::elements::check_float_weights;
use super::epilogue::{FloatEpilogue, RowScaled};
use super::matrix::{Form, Matrix, Weights};
use super::overflow::check_depth;
use super::packed::PackedMatrix;
use super::product::{Product, broadcast, sizes};
use super::rounding::Rounding;
use super::slabs::Packer;
use super::{driver, rounding, small};
use crate::Function;

/// `c = activation(alpha * a * b + beta * c + bias) + residual`, with `f32` sums.
///
/// `a` is `[m, k]`, `b` is `[k, n]` and `c` is `[m, n]`. Transposes and leading dimensions are the
/// views' strides. Further leading axes of `c` are a batch, to which `a` and `b` broadcast. Matrices
/// that share one `b` are multiplied as one, so `[32, 1, k]` costs what `[32, k]` does.
///
/// A row's bits do not depend on the other rows, on the threads, or on whether `b` is packed. Scratch
/// is kept, so a repeated call does not allocate. It is at most 5 MB a worker, with a scale for each
/// row under [`Rounding::I16`], and 8 MiB of rows of `a` if `b` holds blocks.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gemm<'a> {
    pub(super) epilogue: FloatEpilogue<'a>,
    pub(super) rounding: Rounding,
}

impl Default for Gemm<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Gemm<'a> {
    /// The plain product `c = a * b`.
    pub const fn new() -> Self {
        Self { epilogue: FloatEpilogue::COPY, rounding: Rounding::None }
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
    pub fn residual<T: Float>(mut self, residual: View<'a, T>) -> Self {
        self.epilogue.residual = Some(Raw::new(residual));
        self
    }

    /// Has [`run`](Self::run) round `a` to a narrower type, which is faster to multiply.
    pub const fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    /// The same as [`rounding`](Self::rounding) with [`Rounding::I16`].
    pub const fn round_to_i16(self) -> Self {
        self.rounding(Rounding::I16)
    }

    /// Multiplies floats by floats, or by [quantised](PackedMatrix::quantized) or
    /// [block](PackedMatrix::from_blocks) weights.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, `b` holds plain integers, or the [`Rounding`] does not suit `b`.
    /// With [`Rounding::I16`], also as [`run_quantized`](Self::run_quantized).
    pub fn run<'b, A: Float, C: Float>(
        &self,
        a: View<'_, A>,
        b: impl Into<Matrix<'b>>,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.run_raw(Raw::new(a), b.into().0, RawMut::new(c))
    }

    /// Multiplies rows that are already rounded by block weights. The bits are those of
    /// [`run`](Self::run) with [`Rounding::I8`].
    ///
    /// # Errors
    ///
    /// If `b` does not hold blocks, another [`Rounding`] is set, or the shapes do not fit. `a` does not broadcast.
    pub fn run_rounded<C: Float>(
        &self,
        a: &RoundedRows,
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.on_rounded(a, Matrix::from(b).0, RawMut::new(c))
    }

    /// A linear layer with both sides quantised: the integer product is exact, and is then scaled.
    ///
    /// `a` and `a_scales` come from [`quantize_rows`](crate::quantize_rows), and `b` from
    /// [`PackedMatrix::quantized`].
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, `b` is not quantised, or `k` is above 131,071.
    pub fn run_quantized<C: Float>(
        &self,
        a: View<'_, i8>,
        a_scales: &[f32],
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        let b = Matrix::from(b).0.elements("weights with a scale for each column")?;
        self.on_elements(Raw::new(a), Some(a_scales), b, RawMut::new(c))
    }

    fn run_raw(&self, a: Raw<'_>, b: Weights<'_>, c: RawMut<'_>) -> Result<()> {
        match b {
            Weights::Elements(b) => self.on_elements(a, None, b, c),
            Weights::Blocks(b) => self.on_blocks(a, b, c),
        }
    }

    fn on_blocks(&self, mut a: Raw<'_>, b: &PackedBlocks, c: RawMut<'_>) -> Result<()> {
        let epilogue = self.epilogue_for_blocks(a.shape(), b, c.shape())?;
        broadcast("a", &mut a.layout, c.shape())?;
        match self.rounding {
            _ if c.layout().count() == 0 => Ok(()),
            Rounding::I8 => BlockProduct::new(b, c, epilogue).round_and_run(&a),
            _ => BlockProduct::new(b, c, epilogue).run_floats(&a),
        }
    }

    fn on_rounded(&self, a: &RoundedRows, b: Weights<'_>, c: RawMut<'_>) -> Result<()> {
        let b = match b {
            Weights::Blocks(b) => b,
            Weights::Elements(b) => return Err(needs_blocks(b)),
        };
        let epilogue = self.epilogue_for_blocks(a.shape(), b, c.shape())?;
        same_shape(
            "a's batch",
            &a.shape()[..a.shape().len() - 2],
            &c.shape()[..c.shape().len() - 2],
        )?;
        if c.layout().count() == 0 {
            Ok(())
        } else {
            BlockProduct::new(b, c, epilogue).run_rounded(a)
        }
    }

    /// Checks the options and the shapes.
    fn epilogue_for_blocks(
        &self,
        a: &[usize],
        b: &PackedBlocks,
        c: &[usize],
    ) -> Result<FloatEpilogue<'a>> {
        self.check_blocks(b)?;
        sizes(a, b.shape, c)?;
        self.epilogue.fitted_to(c)
    }

    /// Checks that the rounding suits `b`.
    pub(super) fn check_blocks(&self, b: &PackedBlocks) -> Result<()> {
        let format = b.format;
        ensure!(
            matches!(self.rounding, Rounding::None | Rounding::I8),
            Parameter,
            "rounding is {:?}, but b holds {format}, which takes None or I8",
            self.rounding
        );
        Ok(())
    }

    /// The same, for a depth of `k`. A is quantised already if it `has_scales`.
    pub(super) fn check_elements(&self, b: Form<'_>, k: usize, has_scales: bool) -> Result<()> {
        check_float_weights(b.format(), b.scales())?;
        if self.rounding == Rounding::I8 {
            return Err(needs_blocks(b));
        }
        if has_scales || self.rounding == Rounding::I16 {
            ensure!(
                b.scales().is_some(),
                Parameter,
                "b holds {}, but quantised weights are expected",
                b.format().name()
            );
            check_depth(k, [128; 2])?;
        }
        Ok(())
    }

    fn on_elements(
        &self,
        a: Raw<'_>,
        a_scales: Option<&[f32]>,
        b: Form<'_>,
        c: RawMut<'_>,
    ) -> Result<()> {
        let mut product = Product::new(a, b, c)?;
        self.check_elements(b, product.k, a_scales.is_some())?;
        let mut epilogue = FloatEpilogue {
            column_scales: b.scales(),
            ..self.epilogue.fitted_to(product.c.shape())?
        };
        if let Some(scales) = a_scales {
            same_shape("a", a.shape(), product.a.shape())?;
            same_len("a_scales", scales.len(), product.batches * product.m)?;
        }
        let order = if a_scales.is_some() { RowOrder::Fixed } else { RowOrder::Any };
        product.fold_batch(epilogue.residual.as_mut(), order);

        match a_scales {
            Some(scales) => run_scaled(product, None, scales, &epilogue),
            None if product.is_empty() => Ok(()),
            None if self.rounding == Rounding::I16 => {
                rounding::with_scales(product.a, b.largest_quantized(), |scales| {
                    let round = |rows: MatRef<'_>, first: usize, packed: &mut [i16]| {
                        rounding::round_rows(rows, &scales[first..], packed)
                    };
                    run_scaled(product, Some(&round), scales, &epilogue)
                })
            }
            None if self.rounding == Rounding::Bf16 => {
                if rounding::multiplies_pairs(b.format()) {
                    driver::run::<Bf16Pairs>(product, None, &epilogue)
                } else {
                    driver::run::<Floats>(product, Some(&rounding::pack_as_bf16), &epilogue)
                }
            }
            None if epilogue.is_a_copy() && small::suits(&product) => small::run(product),
            None => driver::run::<Floats>(product, None, &epilogue),
        }
    }
}

fn needs_blocks(b: Form<'_>) -> crate::Error {
    let name = b.format().name();
    error(
        ErrorKind::Parameter,
        format_args!("a is rounded to I8, which needs block weights, but b holds {name}"),
    )
}

/// Multiplies integers, and scales each row's sums on their way to the epilogue.
fn run_scaled(
    product: Product<'_>,
    packer: Option<Packer<'_, i16>>,
    scales: &[f32],
    then: &FloatEpilogue<'_>,
) -> Result<()> {
    let epilogue = RowScaled { scales, rows_per_batch: product.m, then };
    driver::run::<Pairs>(product, packer, &epilogue)
}
