//! Finishing sums as floats.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{cast_mut, same_len};
use tilewise_simd::{LINE, dispatch, prefetch};
use tilewise_strided::{MatMut, MatRef, Placement, Raw, copy};
use tilewise_tile::PANEL;

use super::Epilogue;
use crate::Function;
use crate::rows::InOut;

type Row = [f32; PANEL];

/// `activation(alpha * column_scales * sums + beta * c + bias) + residual`.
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

    /// Checks the bias and the residual against the shape of C.
    #[inline]
    pub(crate) fn fitted_to(self, c: &[usize]) -> Result<Self> {
        self.with_columns(c[c.len() - 1], c)
    }

    /// The same, where B has `n` columns, of which each row of C meets only some.
    #[inline]
    pub(crate) fn with_columns(mut self, n: usize, c: &[usize]) -> Result<Self> {
        same_len("bias", self.bias.map_or(n, |bias| bias.shape()[1]), n)?;
        if let Some(residual) = &mut self.residual {
            residual.layout = residual.layout.broadcast("residual", c)?;
        }
        Ok(self)
    }

    /// For a product with only these columns of B.
    pub(crate) fn of_columns(&self, columns: Range<usize>) -> Self {
        Self {
            column_scales: self.column_scales.map(|scales| &scales[columns.clone()]),
            bias: self.bias.map(|bias| bias.part(0..1, columns)),
            ..*self
        }
    }

    pub(crate) fn is_a_copy(&self) -> bool {
        !self.is_affine()
            && self.beta == 0.0
            && self.activation.is_none()
            && self.residual.is_none()
    }

    fn is_affine(&self) -> bool {
        self.alpha != 1.0 || self.column_scales.is_some() || self.bias.is_some()
    }
}

impl Epilogue<f32> for FloatEpilogue<'_> {
    fn prefetch(&self, column: usize) {
        if let Some(scales) = self.column_scales {
            for offset in (0..=PANEL).step_by(LINE / size_of::<f32>()) {
                prefetch(scales.as_ptr().wrapping_add(column + offset));
            }
        }
    }

    fn finish_block(
        &self,
        sums: &mut [f32],
        c: MatMut<'_>,
        batch: usize,
        [row, column]: [usize; 2],
        staging: &mut [f32],
    ) {
        let [height, width] = c.as_ref().shape();
        let rows: &mut [Row] = sums.as_chunks_mut().0;
        if self.is_affine() {
            let mut factors = [self.alpha; PANEL];
            let mut bias = [0.0; PANEL];
            if let Some(scales) = self.column_scales {
                for (factor, scale) in factors.iter_mut().zip(&scales[column..][..width]) {
                    *factor *= scale;
                }
            }
            if let Some(all) = self.bias {
                copy(all.part(0..1, column..column + width), MatMut::row(&mut bias[..width]));
            }
            scale_and_shift(rows, &factors, &bias);
        }
        if self.beta != 0.0 {
            add_multiple(rows, self.beta, c.as_ref(), staging);
        }
        if let Some(function) = self.activation {
            rows.iter_mut().for_each(|row| row[width..].fill(0.0));
            function.apply(InOut::new(None, rows.as_flattened_mut()));
        }
        if let Some(residual) = &self.residual {
            let placement = Placement::matrix_of(&residual.layout, batch)
                .part(row..row + height, column..column + width);
            add_multiple(rows, 1.0, residual.matrix(placement), staging);
        }
        copy(MatRef::rows(sums, [height, width], PANEL), c);
    }
}

/// Turns integer sums into floats, by a scale for each row of A, and then finishes those.
pub(crate) struct RowScaled<'a> {
    pub(crate) scales: &'a [f32],
    pub(crate) rows_per_batch: usize,
    pub(crate) then: &'a FloatEpilogue<'a>,
}

impl Epilogue<i32> for RowScaled<'_> {
    fn prefetch(&self, column: usize) {
        self.then.prefetch(column);
    }

    fn finish_block(
        &self,
        sums: &mut [i32],
        c: MatMut<'_>,
        batch: usize,
        corner: [usize; 2],
        staging: &mut [f32],
    ) {
        let scales = &self.scales[batch * self.rows_per_batch + corner[0]..];
        scale_rows(sums, scales.iter().copied());
        self.then.finish_block(cast_mut(sums), c, batch, corner, staging);
    }
}

/// Scales each row of integers. The bits of each float take the place of its integer.
pub(crate) fn scale_rows(sums: &mut [i32], scales: impl Iterator<Item = f32>) {
    dispatch!(|_s| {
        for (row, scale) in sums.as_chunks_mut::<PANEL>().0.iter_mut().zip(scales) {
            for sum in row {
                *sum = (*sum as f32 * scale).to_bits().cast_signed();
            }
        }
    });
}

fn scale_and_shift(sums: &mut [Row], &factors: &Row, &bias: &Row) {
    dispatch!(|_s| {
        for row in sums {
            for column in 0..PANEL {
                row[column] = row[column] * factors[column] + bias[column];
            }
        }
    });
}

fn add_multiple(sums: &mut [Row], factor: f32, other: MatRef<'_>, staging: &mut [f32]) {
    copy(other, MatMut::rows(staging, other.shape(), PANEL));
    dispatch!(|_s| {
        for (sum, x) in sums.as_flattened_mut().iter_mut().zip(&*staging) {
            *sum += factor * x;
        }
    });
}
