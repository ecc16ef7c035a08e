//! Finishing sums as floats.

use tilewise_simd::{dispatch, prefetch_bytes};
use tilewise_strided::{MatMut, MatRef, Placement, Raw, copy};
use tilewise_tile::{PANEL, Staging};

use super::{Accumulators, Corner, Epilogue};
use crate::Function;
use crate::rows::InOut;

type PanelRow = [f32; PANEL];

/// `activation(alpha * column_scales * acc + beta * c + bias) + residual`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FloatEpilogue<'a> {
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
    pub(crate) column_scales: Option<&'a [f32]>,
    pub(crate) bias: Option<MatRef<'a>>,
    pub(crate) activation: Option<Function>,
    pub(crate) residual: Option<Raw<'a>>,
}

impl FloatEpilogue<'_> {
    /// The sums as they are.
    pub(crate) const COPY: Self = Self {
        alpha: 1.0,
        beta: 0.0,
        column_scales: None,
        bias: None,
        activation: None,
        residual: None,
    };

    pub(crate) fn is_a_copy(&self) -> bool {
        !self.is_affine()
            && self.beta == 0.0
            && self.activation.is_none()
            && self.residual.is_none()
    }

    fn is_affine(&self) -> bool {
        self.alpha != 1.0 || self.column_scales.is_some() || self.bias.is_some()
    }

    fn apply(
        &self,
        rows: &mut Accumulators<f32>,
        c: MatMut<'_>,
        at: Corner,
        spare: &mut Accumulators<f32>,
    ) {
        let [height, width] = c.as_ref().shape();
        let of_b = at.column_of_b..at.column_of_b + width;
        if self.is_affine() {
            let mut factors = [self.alpha; PANEL];
            let mut bias = [0.0; PANEL];
            if let Some(scales) = self.column_scales {
                for (factor, scale) in factors.iter_mut().zip(&scales[of_b.clone()]) {
                    *factor *= scale;
                }
            }
            if let Some(all) = self.bias {
                copy(all.part(0..1, of_b), MatMut::row(&mut bias[..width]));
            }
            scale_and_shift(rows, &factors, &bias);
        }
        if self.beta != 0.0 {
            add_multiple(rows, self.beta, c.as_ref(), spare);
        }
        if let Some(function) = self.activation {
            rows.iter_mut().for_each(|row| row[width..].fill(0.0));
            function.apply(InOut::new(None, rows.as_flattened_mut()));
        }
        if let Some(residual) = &self.residual {
            let placement = Placement::matrix_of(&residual.layout, at.matrix)
                .part(at.row..at.row + height, at.column..at.column + width);
            add_multiple(rows, 1.0, residual.matrix(placement), spare);
        }
        copy(MatRef::rows(rows.as_flattened(), [height, width], PANEL), c);
    }
}

impl Epilogue<f32> for FloatEpilogue<'_> {
    fn prefetch(&self, column_of_b: usize) {
        if let Some(scales) = self.column_scales {
            prefetch_bytes(scales.as_ptr().wrapping_add(column_of_b), size_of::<PanelRow>() + 1);
        }
    }

    fn finish_rows(
        &self,
        acc: &mut Accumulators<f32>,
        c: MatMut<'_>,
        at: Corner,
        staging: &mut Staging,
    ) {
        self.apply(acc, c, at, staging.floats());
    }
}

/// Turns integer sums into floats, by a scale for each row of A, and then finishes those.
pub(crate) struct RowScaled<'a> {
    pub(crate) scales: &'a [f32],
    /// The row of A for each row of C, if those are not the same.
    pub(crate) sources: Option<&'a [usize]>,
    pub(crate) then: &'a FloatEpilogue<'a>,
}

impl Epilogue<i32> for RowScaled<'_> {
    fn prefetch(&self, column_of_b: usize) {
        self.then.prefetch(column_of_b);
    }

    fn finish_rows(
        &self,
        acc: &mut Accumulators<i32>,
        c: MatMut<'_>,
        at: Corner,
        staging: &mut Staging,
    ) {
        let (floats, spare) = staging.split::<f32, f32>();
        let floats = &mut floats[..acc.len()];
        dispatch!(|_s| {
            for (row, (floats, acc)) in (at.row_among_all..).zip(floats.iter_mut().zip(&*acc)) {
                let (scale, acc) =
                    (self.scales[self.sources.map_or(row, |sources| sources[row])], *acc);
                for column in 0..PANEL {
                    floats[column] = acc[column] as f32 * scale;
                }
            }
        });
        self.then.apply(floats, c, at, spare);
    }
}

fn scale_and_shift(acc: &mut Accumulators<f32>, &factors: &PanelRow, &bias: &PanelRow) {
    dispatch!(|_s| {
        for row in acc {
            for column in 0..PANEL {
                row[column] = row[column] * factors[column] + bias[column];
            }
        }
    });
}

fn add_multiple(
    acc: &mut Accumulators<f32>,
    factor: f32,
    other: MatRef<'_>,
    spare: &mut Accumulators<f32>,
) {
    let staging = spare.as_flattened_mut();
    copy(other, MatMut::rows(staging, other.shape(), PANEL));
    dispatch!(|_s| {
        for (sum, x) in acc.as_flattened_mut().iter_mut().zip(&*staging) {
            *sum += factor * x;
        }
    });
}
