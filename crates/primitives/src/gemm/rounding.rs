//! Rounding the rows of A, so that they are multiplied in a narrower type.

use std::cell::Cell;
use std::fmt;

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{ErrorKind, Result};
use tilewise_simd::{Cpu, Simd, dispatch};
use tilewise_strided::{Buffer, Raw, RawMut, largest_magnitude};
use tilewise_tile::{Activations, Choice, choose};

use super::matrix::MatrixB;
use super::overflow::check_depth;
use crate::rows::{RowShape, read_row, sum_of, widened};
use crate::work::Batches;

/// What [`Gemm::run`](crate::Gemm::run) does to `a` before it multiplies.
///
/// A row is rounded the same way in any batch. One that holds a NaN gives NaN, and so does one
/// that holds an infinity and is rounded to integers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Nothing: the products are in `f32`.
    #[default]
    None,
    /// To 16-bit integers with a scale for each row, for
    /// [quantised](crate::PackedMatrix::quantized) weights. The scale is the row's largest
    /// magnitude over 32,767. If that could overflow the `i32` accumulators, it is the sum of the
    /// row's magnitudes over 2^24, or over 2^23 if a weight is -128.
    I16,
    /// To 8-bit integers with an `f32` scale for every 32, for
    /// [block](crate::PackedMatrix::from_blocks) or quantised weights. The scale is their largest
    /// magnitude over 127.
    I8,
    /// To bf16, for any weights. On bf16 weights, AVX-512 BF16 then doubles the peak, and
    /// counts subnormals as zero. Otherwise the rounded values are multiplied in `f32`, and the last
    /// bits may differ.
    Bf16,
    /// As [`I8`](Self::I8) with a scale for every 256, for weights in blocks of 256: the K-quants
    /// and IQ4_XS. It is faster and less accurate, and is how ggml multiplies those formats.
    I8Per256,
}

impl Rounding {
    /// The micro-kernel that multiplies floats, rounded this way, by `b`.
    #[inline]
    pub(super) fn product_with(self, b: &MatrixB<'_>) -> Result<Choice> {
        b.check_is_real()?;
        let choice = |rounding: Self| choose(b.kind(), rounding.activations(), Cpu::current());
        let Some(chosen) = choice(self) else {
            let others = [Self::Bf16, Self::I16, Self::I8, Self::I8Per256]
                .into_iter()
                .filter(|&other| choice(other).is_some());
            let others =
                fmt::from_fn(|f| others.clone().try_for_each(|other| write!(f, " or {other:?}")));
            let message =
                format_args!("rounding is {self:?}, but b holds {b}, which takes None{others}");
            return Err(error(ErrorKind::Parameter, message));
        };
        if self == Self::I16 {
            check_depth(b.shape()[0], [128; 2])?;
        }
        Ok(chosen)
    }

    #[inline]
    pub(super) fn activations(self) -> Activations {
        match self {
            Self::None => Activations::F32,
            Self::I16 => Activations::Int16,
            Self::I8 => Activations::Int8,
            Self::I8Per256 => Activations::Int8Per256,
            Self::Bf16 => Activations::Bf16,
        }
    }
}

/// The limit on the sum of a row's magnitudes, in units of its scale. Rounding adds at most 2^16 to
/// that at the greatest depth, and 127 x (2^24 + 2^16) still fits in an `i32`.
const BUDGET: f64 = (1 << 24) as f64;

/// Calls `job` with a scale for each row of `a`, chosen so that its product with `b` cannot
/// overflow.
pub(super) fn with_scales(
    a: &Raw<'_>,
    b: MatrixB<'_>,
    job: impl FnOnce(&[f32]) -> Result<()>,
) -> Result<()> {
    thread_local!(static SCALES: Cell<Buffer> = Cell::default());
    let RowShape { count, len } = RowShape::new("a", a.shape())?;
    let budget = if matches!(b, MatrixB::Elements(b) if b.largest_magnitude <= 127) {
        BUDGET
    } else {
        BUDGET / 2.0
    };
    tilewise_tasks::with_spare(&SCALES, |buffer| {
        let scales = buffer.at_least::<f32>(count)?;
        let shared = RawMut::slice(scales);
        Batches::new(count, len).run_with_scratch(len, &|scratch, batch| {
            for row in batch {
                let scale = scale_of(widened(read_row(a, row), scratch), budget);
                // SAFETY: each row is in one batch, and has a scale of its own.
                unsafe { shared.line(row, 1)[0] = scale };
            }
        })?;
        job(scales)
    })
}

/// NaN if any value is not finite.
fn scale_of(values: &[f32], budget: f64) -> f32 {
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        return f32::NAN;
    }
    let finest = (largest / f32::from(i16::MAX)).max(f32::MIN_POSITIVE);
    let total = dispatch!(|s| total_magnitude(s, values, 1.0 / finest));
    finest * (total / budget).max(1.0) as f32
}

#[inline(always)]
fn total_magnitude<S: Simd>(s: S, values: &[f32], factor: f32) -> f64 {
    sum_of!(s, values.len(), |lanes| s.abs(s.load(&values[lanes()])) * s.splat(factor))
}
