//! Layer norm and RMS norm.

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{AnyFloat, DynView, Float, Result, View, ViewMut, ensure};
use tilewise_simd::{Cpu, Simd, dispatch, each_vector, prefetch};
use tilewise_strided::{MatRef, Raw, RawMut};

use crate::Function;
use crate::rows::{InOut, RowShape, SideInput, for_each_row, sum_of, sums_of};

/// A normalisation along the last axis. A row's bits do not depend on the other rows.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<'a> {
    centred: bool,
    epsilon: f32,
    weight: Option<MatRef<'a>>,
    weight_offset: f32,
    bias: Option<MatRef<'a>>,
    groups: usize,
    gate: Option<Gate<'a>>,
}

#[derive(Clone, Copy, Debug)]
struct Gate<'a> {
    function: Function,
    values: DynView<'a>,
    is_first: bool,
}

impl<'a> Norm<'a> {
    /// `x / sqrt(mean(x²) + epsilon) * weight`.
    pub fn rms<W: Float>(weight: &'a [W], epsilon: f32) -> Self {
        Self { weight: Some(MatRef::row(weight)), ..Self::rms_without_weight(epsilon) }
    }

    /// `x / sqrt(mean(x²) + epsilon)`.
    pub fn rms_without_weight(epsilon: f32) -> Self {
        Self {
            centred: false,
            epsilon,
            weight: None,
            weight_offset: 0.0,
            bias: None,
            groups: 1,
            gate: None,
        }
    }

    /// `(x - mean) / sqrt(variance + epsilon)`.
    pub fn layer_without_weight(epsilon: f32) -> Self {
        Self { centred: true, ..Self::rms_without_weight(epsilon) }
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

    /// Cuts each row into this many equal groups, and normalises each alone. The weight and the bias
    /// are still as long as a row, so each group has its own.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Multiplies the result by `function(gate)`, as Qwen3.5 does. `gate` has the shape of `x`.
    pub fn gate<T: AnyFloat>(self, function: Function, gate: View<'a, T>) -> Self {
        Self { gate: Some(Gate { function, values: gate.erased(), is_first: false }), ..self }
    }

    /// Multiplies `x` by `function(gate)` before it is normalised, as Mamba-2 does.
    pub fn gate_first<T: AnyFloat>(self, function: Function, gate: View<'a, T>) -> Self {
        Self { gate: Some(Gate { function, values: gate.erased(), is_first: true }), ..self }
    }

    /// Reads `x` and writes `out`.
    ///
    /// # Errors
    ///
    /// If the shapes differ, the weight or bias is not as long as a row, the groups do not divide a
    /// row, or epsilon is negative or NaN.
    pub fn run<T: AnyFloat, U: AnyFloat>(&self, x: View<'_, T>, out: ViewMut<'_, U>) -> Result<()> {
        self.run_raw(Some(&Raw::new(x)), RawMut::new(out))
    }

    /// Replaces `x`, which may be part of a tensor. This is Qwen3's norm of each query's heads:
    ///
    /// ```
    /// # use tilewise_primitives::{Error, Norm, ViewMut};
    /// // 3 tokens, with 4 heads of Q, 1 of K and 1 of V side by side.
    /// let mut qkv = [5.0_f32; 3 * 6 * 8];
    /// let queries = ViewMut::new(&mut qkv, &[3, 6, 8])?.narrowed(1, 0..4)?;
    /// Norm::rms(&[2.0_f32; 8], 0.0).run_in_place(queries)?;
    /// assert_eq!(qkv[31..33], [2.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_in_place<T: AnyFloat>(&self, x: ViewMut<'_, T>) -> Result<()> {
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
        for (argument, values) in [("weight", self.weight), ("bias", self.bias)] {
            same_len(argument, values.map_or(len, |values| values.shape()[1]), len)?;
        }
        let groups = self.groups;
        ensure!(
            groups > 0 && len.is_multiple_of(groups),
            Shape,
            "groups is {groups}, which does not divide a row of {len}"
        );
        let gate = self.gate.map(|gate| Raw::new(gate.values));
        same_shape("gate", gate.as_ref().map_or(out.shape(), Raw::shape), out.shape())?;
        let [weight, bias] = [self.weight, self.bias]
            .map(|values| values.map_or(SideInput::None, SideInput::Shared));
        let side_inputs = [weight, bias, gate.as_ref().map_or(SideInput::None, SideInput::PerRow)];
        // Prefetch the next row, which most likely follows in memory, except on Zen 3, whose
        // hardware prefetcher does better alone.
        let prefetches = !Cpu::current().core.prefers_few_prefetches();
        let group_len = len / groups;
        for_each_row(x, out, &side_inputs[..2 + usize::from(gate.is_some())], &|_,
                                                                                mut data,
                                                                                [
            weight,
            bias,
            gates,
        ]| {
            if let Some(Gate { function, is_first: true, .. }) = self.gate {
                data = InOut::new(None, multiply_by_gate(data.into_copy(), function, gates));
            }
            for group in (0..groups).map(|group| group * group_len..(group + 1) * group_len) {
                let mut data = data.reborrow();
                data.truncate(group.end);
                data.skip(group.start);
                let (weight, bias) = (weight.get(group.clone()), bias.get(group));
                dispatch!(|s| match (self.centred, prefetches) {
                    (true, true) => self.row::<_, true, true>(s, data, weight, bias),
                    (true, false) => self.row::<_, true, false>(s, data, weight, bias),
                    (false, true) => self.row::<_, false, true>(s, data, weight, bias),
                    (false, false) => self.row::<_, false, false>(s, data, weight, bias),
                });
            }
            if let Some(Gate { function, is_first: false, .. }) = self.gate {
                multiply_by_gate(data.output(), function, gates);
            }
        })
    }

    #[inline(always)]
    fn row<S: Simd, const CENTRED: bool, const FETCHES: bool>(
        &self,
        s: S,
        data: InOut<'_>,
        weight: Option<&[f32]>,
        bias: Option<&[f32]>,
    ) {
        let len = data.len();
        let Moments { rough, rest, variance } = Moments::of::<S, CENTRED>(s, data.input());
        let rough = s.splat(rough);
        let rest = s.splat(rest);
        let scale = s.splat(1.0 / (variance + self.epsilon).sqrt());
        let offset = s.splat(self.weight_offset);
        let mut done = 0;
        for mut part in data.split_at_line() {
            let own = done..done + part.len();
            done = own.end;
            let [weight, bias] = [weight.map(|all| &all[own.clone()]), bias.map(|all| &all[own])];
            each_vector!(S, part.len(), |lanes| {
                let x = &part.input()[lanes()];
                if FETCHES {
                    prefetch(x.as_ptr().wrapping_add(len));
                }
                let normal = ((s.load(x) - rough) - rest) * scale;
                let factor = match weight {
                    Some(weight) => s.load(&weight[lanes()]) + offset,
                    None => s.splat(1.0),
                };
                let y = match bias {
                    Some(bias) => s.mul_add(normal, factor, s.load(&bias[lanes()])),
                    None => normal * factor,
                };
                s.store(&mut part.output()[lanes()], y);
            });
        }
    }
}

/// `y *= function(gates)`, a piece at a time.
fn multiply_by_gate<'y>(y: &'y mut [f32], function: Function, gates: &[f32]) -> &'y mut [f32] {
    const PIECE: usize = 128;
    let mut factors = [0.0; PIECE];
    for (y, gates) in y.chunks_mut(PIECE).zip(gates.chunks(PIECE)) {
        function.apply(InOut::new(Some(gates), &mut factors[..gates.len()]));
        dispatch!(|_s| y.iter_mut().zip(&factors).for_each(|(y, factor)| *y *= factor));
    }
    y
}

/// A row's mean in two parts, and the mean square about it.
struct Moments {
    rough: f32,
    rest: f32,
    variance: f32,
}

impl Moments {
    /// Unless `CENTRED`, the mean counts as 0.
    #[inline(always)]
    fn of<S: Simd, const CENTRED: bool>(s: S, x: &[f32]) -> Self {
        let len = x.len();
        let per_element = 1.0 / len as f64;
        macro_rules! mean_of {
            (|$x:ident| $term:expr) => {
                (sum_of!(s, len, |lanes| {
                    let $x = s.load(&x[lanes()]);
                    $term
                }) * per_element) as f32
            };
        }
        if !CENTRED {
            return Self { rough: 0.0, rest: 0.0, variance: mean_of!(|x| x * x) };
        }
        let [sum, squares] = sums_of!(s, len, 2, |lanes| {
            let x = s.load(&x[lanes()]);
            [x, x * x]
        });
        let mean = sum * per_element;
        let variance = squares * per_element - mean * mean;
        let rough = mean as f32;
        // If the mean is small beside the spread, E[x²] - mean² loses almost no precision, and one
        // pass is enough.
        if 4.0 * mean * mean <= variance && variance.is_finite() {
            return Self { rough, rest: 0.0, variance: variance as f32 };
        }
        // Beside a small spread, the mean's rounding error would be visible. So a second pass finds
        // the mean of the residuals, as a correction.
        let rest = mean_of!(|x| x - s.splat(rough));
        let variance = mean_of!(|x| {
            let deviation = (x - s.splat(rough)) - s.splat(rest);
            deviation * deviation
        });
        Self { rough, rest, variance }
    }
}
