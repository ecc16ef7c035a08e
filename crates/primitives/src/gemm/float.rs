//! Products with float results.

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{Float, Result, View, ViewMut, ensure};
use tilewise_strided::{MatRef, Raw, RawMut};
use tilewise_tile::floats::Floats;
use tilewise_tile::pairs::Pairs;

use super::epilogue::{FloatEpilogue, RowScaled};
use super::matrix::{Form, Matrix};
use super::overflow::check_depth;
use super::packed::{PackedMatrix, check_float_weights};
use super::product::Product;
use super::{driver, rounding, small};
use crate::Function;

/// `c = activation(alpha * a * b + beta * c + bias) + residual`, with `f32` sums.
///
/// `a` is `[m, k]`, `b` is `[k, n]` and `c` is `[m, n]`. Transposes and leading dimensions are the
/// views' strides. Further leading axes of `c` are a batch, to which `a` and `b` broadcast.
///
/// A row's bits do not depend on the other rows, on the threads, or on whether `b` is packed. Scratch
/// is kept for the calling thread, so a repeated call does not allocate. It is at most 5 MB a worker.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gemm<'a> {
    epilogue: FloatEpilogue<'a>,
    rounds_a: bool,
}

impl Default for Gemm<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Gemm<'a> {
    /// The plain product `c = a * b`.
    pub const fn new() -> Self {
        Self { epilogue: FloatEpilogue::COPY, rounds_a: false }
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

    /// Has [`run`](Self::run) round each row of `a` to 16-bit integers with one scale, and multiply
    /// them exactly by [quantised](PackedMatrix::quantized) weights. On x86 that is faster.
    ///
    /// A row's step is its largest magnitude over 32,767, or the sum of its magnitudes over 2^24 if
    /// that is more. A row that holds a NaN or an infinity gives NaN. The rounded copy is scratch too.
    pub const fn round_to_i16(self) -> Self {
        Self { rounds_a: true, ..self }
    }

    /// Multiplies floats by floats, or by [quantised](PackedMatrix::quantized) weights.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, or `b` holds plain integers. After
    /// [`round_to_i16`](Self::round_to_i16), also as [`run_quantized`](Self::run_quantized).
    pub fn run<'b, A: Float, C: Float>(
        &self,
        a: View<'_, A>,
        b: impl Into<Matrix<'b>>,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.run_raw(Raw::new(a), None, b.into().0, RawMut::new(c))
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
        self.run_raw(Raw::new(a), Some(a_scales), Form::Packed(b), RawMut::new(c))
    }

    fn run_raw(
        &self,
        a: Raw<'_>,
        a_scales: Option<&[f32]>,
        b: Form<'_>,
        c: RawMut<'_>,
    ) -> Result<()> {
        check_float_weights(b.format(), b.scales())?;
        let product = Product::new(a, b, c)?;
        same_len("bias", self.epilogue.bias.map_or(product.n, |bias| bias.shape()[1]), product.n)?;
        if a_scales.is_some() || self.rounds_a {
            ensure!(
                b.scales().is_some(),
                Parameter,
                "b holds {}, but quantised weights are expected",
                b.format().name()
            );
            check_depth(product.k, [128; 2])?;
        }
        if let Some(scales) = a_scales {
            same_shape("a", a.shape(), product.a.shape())?;
            same_len("a_scales", scales.len(), product.batches * product.m)?;
        }
        let mut epilogue = FloatEpilogue { column_scales: b.scales(), ..self.epilogue };
        if let Some(residual) = &mut epilogue.residual {
            residual.layout = residual.layout.broadcast("residual", product.c.shape())?;
        }

        match a_scales {
            Some(scales) => run_scaled(product, scales, &epilogue),
            None if product.is_empty() => Ok(()),
            None if self.rounds_a => rounding::with_rounded(product.a, |a, scales| {
                run_scaled(Product { a, ..product }, scales, &epilogue)
            }),
            None if epilogue.is_a_copy() && small::suits(&product) => small::run(product),
            None => driver::run::<Floats>(product, &epilogue),
        }
    }
}

/// Multiplies integers, and scales each row's sums on their way to the epilogue.
fn run_scaled(product: Product<'_>, scales: &[f32], then: &FloatEpilogue<'_>) -> Result<()> {
    let epilogue = RowScaled { scales, rows_per_batch: product.m, then };
    driver::run::<Pairs>(product, &epilogue)
}
