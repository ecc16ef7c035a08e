//! Layer norm and RMS norm.

use tilewise_dtypes::internal::same_len;
use tilewise_dtypes::{Float, Result, View, ViewMut, ensure};
use tilewise_simd::{Simd, dispatch, each_vector};
use tilewise_strided::{MatRef, Raw, RawMut};

use crate::rows::{Companion, InOut, RowShape, for_each_row, sum_of};

/// A normalisation along the last axis. A row's bits do not depend on the other rows.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<'a> {
    centred: bool,
    epsilon: f32,
    weight: MatRef<'a>,
    weight_offset: f32,
    bias: Option<MatRef<'a>>,
}

impl<'a> Norm<'a> {
    /// `x / sqrt(mean(x²) + epsilon) * weight`.
    pub fn rms<W: Float>(weight: &'a [W], epsilon: f32) -> Self {
        Self {
            centred: false,
            epsilon,
            weight: MatRef::row(weight),
            weight_offset: 0.0,
            bias: None,
        }
    }

    /// `(x - mean) / sqrt(variance + epsilon) * weight`. It stays accurate when the mean is far
    /// above the spread.
    pub fn layer<W: Float>(weight: &'a [W], epsilon: f32) -> Self {
        Self { centred: true, ..Self::rms(weight, epsilon) }
    }

    /// Multiplies by `1 + weight` instead, as Gemma does.
    pub fn one_plus_weight(self) -> Self {
        Self { weight_offset: 1.0, ..self }
    }

    /// Adds `bias` at the end.
    pub fn bias<W: Float>(self, bias: &'a [W]) -> Self {
        Self { bias: Some(MatRef::row(bias)), ..self }
    }

    /// Reads `x` and writes `out`.
    ///
    /// # Errors
    ///
    /// If the shapes differ, the weight or bias is not as long as a row, or epsilon is negative or NaN.
    pub fn run<T: Float, U: Float>(&self, x: View<'_, T>, out: ViewMut<'_, U>) -> Result<()> {
        self.run_raw(Some(&Raw::new(x)), RawMut::new(out))
    }

    /// Replaces `x`.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_in_place<T: Float>(&self, x: ViewMut<'_, T>) -> Result<()> {
        self.run_raw(None, RawMut::new(x))
    }

    fn run_raw(&self, x: Option<&Raw<'_>>, out: RawMut<'_>) -> Result<()> {
        let len = RowShape::new("out", out.shape())?.len;
        ensure!(
            self.epsilon >= 0.0,
            Parameter,
            "epsilon is {}, but it must be at least 0",
            self.epsilon
        );
        same_len("weight", self.weight.shape()[1], len)?;
        same_len("bias", self.bias.map_or(len, |bias| bias.shape()[1]), len)?;
        let companions =
            [Companion::Shared(self.weight), self.bias.map_or(Companion::None, Companion::Shared)];
        for_each_row(x, out, companions, &|_, data, [weight, bias]| {
            if self.centred {
                dispatch!(|s| self.row::<_, true>(s, data, weight, bias))
            } else {
                dispatch!(|s| self.row::<_, false>(s, data, weight, bias))
            }
        })
    }

    #[inline(always)]
    fn row<S: Simd, const CENTRED: bool>(
        &self,
        s: S,
        mut data: InOut<'_>,
        weight: &[f32],
        bias: &[f32],
    ) {
        let x = data.input();
        let len = data.len();
        let weight = &weight[..len];
        let per_element = 1.0 / len as f64;
        macro_rules! mean_of {
            (|$x:ident| $term:expr) => {
                (sum_of!(s, len, |lanes| {
                    let $x = s.load(&x[lanes()]);
                    $term
                }) * per_element) as f32
            };
        }
        let mean = if CENTRED { mean_of!(|x| x) } else { 0.0 };
        let rough = s.splat(mean);
        let mut rest = s.splat(0.0);
        let mut variance = mean_of!(|x| (x - rough) * (x - rough));
        // The mean's rounding error would show beside a small spread, so it gets a second part.
        if CENTRED && mean * mean > variance {
            rest = s.splat(mean_of!(|x| x - rough));
            variance = mean_of!(|x| ((x - rough) - rest) * ((x - rough) - rest));
        }
        let scale = s.splat(1.0 / (variance + self.epsilon).sqrt());
        let offset = s.splat(self.weight_offset);
        let bias = bias.get(..len);
        each_vector!(S, len, |lanes| {
            let normal = ((s.load(&data.input()[lanes()]) - rough) - rest) * scale;
            let factor = s.load(&weight[lanes()]) + offset;
            let y = match bias {
                Some(bias) => s.mul_add(normal, factor, s.load(&bias[lanes()])),
                None => normal * factor,
            };
            s.store(&mut data.output()[lanes()], y);
        });
    }
}
