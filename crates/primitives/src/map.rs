//! Applying a function to each element.

use std::ops::RangeInclusive;

use tilewise_dtypes::internal::{Format, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Float, Result, View, ViewMut, ensure};
use tilewise_simd::{Grouped, Lanewise, Simd, dispatch, math};
use tilewise_strided::{MatRef, Placement, Raw, RawMut};

use crate::Function;
use crate::rows::{InOut, for_each_segment, through_f32};
use crate::work::{Batches, pieces};

/// Narrow types are widened this many elements at a time, so that the 2 KiB of `f32` stays in L1.
const PIECE: usize = 512;

/// `out[i] = function(x[i])`.
///
/// # Errors
///
/// If the lengths differ.
pub fn map<T: Float, U: Float>(function: Function, x: &[T], out: &mut [U]) -> Result<()> {
    same_len("out", out.len(), x.len())?;
    map_raw(function, Some(MatRef::row(x)), RawMut::slice(out));
    Ok(())
}

/// `x[i] = function(x[i])`.
pub fn map_in_place<T: Float>(function: Function, x: &mut [T]) {
    map_raw(function, None, RawMut::slice(x));
}

/// [`map`] for views of any strides, such as a part of a fused projection.
///
/// # Errors
///
/// Unless they have one shape, with at least one axis.
pub fn map_view<T: AnyFloat, U: AnyFloat>(
    function: Function,
    x: View<'_, T>,
    out: ViewMut<'_, U>,
) -> Result<()> {
    map_segments(function, Some(&Raw::new(x)), RawMut::new(out))
}

/// [`map_in_place`] for a view of any strides.
///
/// # Errors
///
/// If it has no axis.
pub fn map_view_in_place<T: AnyFloat>(function: Function, x: ViewMut<'_, T>) -> Result<()> {
    map_segments(function, None, RawMut::new(x))
}

fn map_segments(function: Function, x: Option<&Raw<'_>>, out: RawMut<'_>) -> Result<()> {
    for_each_segment(x, None, out, &|data, _| function.apply(data))
}

/// Limits each element of `x` to `range`. NaN stays NaN.
///
/// # Errors
///
/// If the range is empty or has a NaN, or `x` has no axis.
pub fn clamp_in_place<T: AnyFloat>(x: ViewMut<'_, T>, range: RangeInclusive<f32>) -> Result<()> {
    clamp_raw(RawMut::new(x), range)
}

fn clamp_raw(x: RawMut<'_>, range: RangeInclusive<f32>) -> Result<()> {
    ensure!(!range.is_empty(), Parameter, "range is {range:?}, which holds no number");
    let (least, most) = range.into_inner();
    for_each_segment(None, None, x, &|mut data, _| {
        dispatch!(|_s| data.output().iter_mut().for_each(|x| *x = x.clamp(least, most)))
    })
}

fn map_raw(function: Function, x: Option<MatRef<'_>>, out: RawMut<'_>) {
    for_each_piece(x, out, &|data| function.apply(data));
}

/// Runs `kernel` on pieces of the slice `out` in `f32`, reading `x`, or `out` itself if there is none.
pub(crate) fn for_each_piece(
    x: Option<MatRef<'_>>,
    out: RawMut<'_>,
    kernel: &(dyn Fn(InOut<'_>) + Sync),
) {
    let narrow = out.format() != Format::F32 || x.is_some_and(|x| x.format() != Format::F32);
    Batches::new(out.layout().count(), 1).run(&|batch| {
        let mut scratch = [0.0; PIECE];
        for piece in pieces(batch.clone(), if narrow { PIECE } else { batch.len() }) {
            // SAFETY: batches, and pieces of them, do not overlap.
            let output = unsafe { out.matrix(Placement::line(piece.start, piece.len())) };
            through_f32(x.map(|x| x.part(0..1, piece)), output, &mut scratch, kernel);
        }
    });
}

/// `out = function(gate) * up`: SwiGLU with [`Function::Swish`], GeGLU with a GELU.
///
/// `gate` and `up` can be the two halves of one fused projection.
///
/// # Errors
///
/// Unless the three views have one shape, with at least one axis.
pub fn gated<T: AnyFloat, U: AnyFloat>(
    function: Function,
    gate: View<'_, T>,
    up: View<'_, T>,
    out: ViewMut<'_, U>,
) -> Result<()> {
    gated_raw(function, &Raw::new(gate), &Raw::new(up), RawMut::new(out))
}

fn gated_raw(function: Function, gate: &Raw<'_>, up: &Raw<'_>, out: RawMut<'_>) -> Result<()> {
    same_shape("up", up.shape(), gate.shape())?;
    for_each_segment(Some(gate), Some(up), out, &|mut data, up| {
        function.apply(data.reborrow());
        dispatch!(|_s| multiply(data, up));
    })
}

/// gpt-oss's SwiGLU: `out = g * sigmoid(1.702 g) * (u + 1)`, where `g` is `gate` cut to at most
/// `limit`, and `u` is `up` clamped to `±limit`.
///
/// That model's gates and ups alternate, so they are the two selections of a last axis of 2.
///
/// # Errors
///
/// As [`gated`], and if `limit` is negative or NaN.
pub fn clamped_swiglu<T: AnyFloat, U: AnyFloat>(
    gate: View<'_, T>,
    up: View<'_, T>,
    limit: f32,
    out: ViewMut<'_, U>,
) -> Result<()> {
    clamped_swiglu_raw(&Raw::new(gate), &Raw::new(up), limit, RawMut::new(out))
}

fn clamped_swiglu_raw(gate: &Raw<'_>, up: &Raw<'_>, limit: f32, out: RawMut<'_>) -> Result<()> {
    #[inline(always)]
    fn lanes<S: Lanewise>(s: S, gate: S::F32, up: S::F32, limit: f32) -> S::F32 {
        let up = s.max(s.splat(-limit), s.min(s.splat(limit), up));
        math::gelu_sigmoid(s, s.min(s.splat(limit), gate)) * (up + s.splat(1.0))
    }
    #[inline(always)]
    fn kernel<S: Simd>(s: S, mut data: InOut<'_>, mut up: &[f32], limit: f32) {
        let group = Grouped(s);
        while let Some(first) = up.split_off(..Grouped::<S>::LANES) {
            let y = lanes(group, group.load(data.input()), group.load(first), limit);
            group.store(data.output(), y);
            data.skip(Grouped::<S>::LANES);
        }
        for up in up.chunks(S::LANES) {
            let y = lanes(s, s.load(data.input()), s.load(up), limit);
            s.store(data.output(), y);
            data.skip(S::LANES);
        }
    }
    ensure!(limit >= 0.0, Parameter, "limit is {limit}, but it must be at least 0");
    same_shape("up", up.shape(), gate.shape())?;
    for_each_segment(Some(gate), Some(up), out, &|data, up| {
        dispatch!(|s| kernel(s, data, up, limit))
    })
}

#[inline(always)]
fn multiply(mut data: InOut<'_>, factors: &[f32]) {
    for (y, factor) in data.output().iter_mut().zip(factors) {
        *y *= factor;
    }
}
