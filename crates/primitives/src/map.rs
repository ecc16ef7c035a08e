//! Applying a function to each element.

use tilewise_dtypes::internal::{Format, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Float, Result, View, ViewMut};
use tilewise_simd::dispatch;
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

#[inline(always)]
fn multiply(mut data: InOut<'_>, factors: &[f32]) {
    for (y, factor) in data.output().iter_mut().zip(factors) {
        *y *= factor;
    }
}
