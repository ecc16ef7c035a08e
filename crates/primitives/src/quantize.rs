//! Quantising activations.

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Result, View, ViewMut};
use tilewise_strided::{MatMut, Raw, RawMut, copy, quantize_row};

use crate::rows::{RowShape, read_row, write_row};
use crate::work::Batches;

/// Quantises each row along the last axis to integers within ±127, so that `x ≈ out * scale`.
///
/// A row's scale is its largest magnitude over 127: 1 if it is all zero, and NaN if it holds a NaN
/// or an infinity. It is never below `f32::MIN_POSITIVE`, so a row whose magnitudes are all under
/// 1.5e-36 gets fewer levels. Rounding is to nearest even.
///
/// # Errors
///
/// If the shapes differ, or there is not one scale for each row.
pub fn quantize_rows<T: AnyFloat>(
    x: View<'_, T>,
    out: ViewMut<'_, i8>,
    scales: &mut [f32],
) -> Result<()> {
    quantize_raw(&Raw::new(x), RawMut::new(out), RawMut::slice(scales))
}

fn quantize_raw(x: &Raw<'_>, out: RawMut<'_>, scales: RawMut<'_>) -> Result<()> {
    let rows = RowShape::new("x", x.shape())?;
    same_shape("out", out.shape(), x.shape())?;
    same_len("scales", scales.layout().count(), rows.count)?;
    Batches::new(rows.count, rows.len).run_with_scratch(rows.len, &|scratch, batch| {
        for row in batch {
            let wide = &mut scratch[..rows.len];
            copy(read_row(x, row), MatMut::row(wide));
            // SAFETY: each row is in one batch, and the view does not overlap itself.
            unsafe { scales.line(row, 1)[0] = quantize_row(wide, write_row(&out, row)) };
        }
    })
}
