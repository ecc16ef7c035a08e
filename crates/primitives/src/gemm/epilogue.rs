//! What happens to finished sums on their way to C.

use tilewise_dtypes::internal::{Block, BlockMut, Raw, cast, cast_mut, copy};
use tilewise_simd::tile::PANEL;
use tilewise_simd::{LINE, dispatch, prefetch};

use super::product::matrix;
use super::{Gemm, IntegerGemm};
use crate::rows::InOut;
use crate::work::pieces;

pub(super) enum Epilogue<'a> {
    Float {
        options: &'a Gemm<'a>,
        /// Broadcast to the shape of C.
        residual: Option<Raw<'a>>,
        /// Present when A is quantised, and so the sums are integers.
        row_scales: Option<(&'a [f32], usize)>,
        column_scales: Option<&'a [f32]>,
    },
    Integer(&'a IntegerGemm<'a>),
}

type Row = [f32; PANEL];

impl Epilogue<'_> {
    /// Whether float sums go to C as they are.
    pub(super) fn is_a_copy(&self) -> bool {
        matches!(
            self,
            Self::Float {
                options: Gemm { alpha: 1.0, beta: 0.0, bias: None, activation: None, .. },
                residual: None,
                row_scales: None,
                column_scales: None
            }
        )
    }

    /// Fetches what [`finish`](Self::finish) reads for each column of a panel.
    #[inline]
    pub(super) fn prefetch(&self, column: usize) {
        if let Self::Float { column_scales: Some(scales), .. } = self {
            for offset in (0..=PANEL).step_by(LINE / size_of::<f32>()) {
                prefetch(scales.as_ptr().wrapping_add(column + offset));
            }
        }
    }

    /// Writes one panel of `sums` to `c`, which starts at `[row, column]` of its matrix.
    pub(super) fn finish(
        &self,
        sums: &mut [f32],
        mut c: BlockMut<'_>,
        batch: usize,
        [row, column]: [usize; 2],
        staging: &mut [f32],
    ) {
        let [height, width] = c.as_block().shape();
        // Each pass over a block finds it in the first-level cache.
        for rows in pieces(0..height, PANEL) {
            let (sums, shape) =
                (&mut sums[rows.start * PANEL..rows.end * PANEL], [rows.len(), width]);
            let c = c.part(rows.clone(), 0..width);
            match self {
                Self::Float { .. } => {
                    self.finish_floats(
                        sums.as_chunks_mut().0,
                        c.as_block(),
                        batch,
                        [row + rows.start, column],
                        staging,
                    );
                    copy(Block::rows(sums, shape, PANEL), c);
                }
                Self::Integer(options) => {
                    finish_integers(
                        options,
                        cast_mut(sums),
                        c.as_block(),
                        column,
                        cast_mut(staging),
                    );
                    copy(Block::rows::<i32>(cast(sums), shape, PANEL), c);
                }
            }
        }
    }

    fn finish_floats(
        &self,
        sums: &mut [Row],
        c: Block<'_>,
        batch: usize,
        [row, column]: [usize; 2],
        staging: &mut [f32],
    ) {
        let Self::Float { options, residual, row_scales, column_scales } = self else { return };
        let [height, width] = c.shape();
        if let Some((scales, rows)) = row_scales {
            dequantize(sums, &scales[batch * rows + row..]);
        }
        if options.alpha != 1.0 || column_scales.is_some() || options.bias.is_some() {
            let (mut factors, mut bias) = ([options.alpha; PANEL], [0.0; PANEL]);
            if let Some(scales) = column_scales {
                for (factor, scale) in factors.iter_mut().zip(&scales[column..][..width]) {
                    *factor *= scale;
                }
            }
            if let Some(all) = options.bias {
                copy(all.part(0..1, column..column + width), BlockMut::row(&mut bias[..width]));
            }
            scale_and_shift(sums, &factors, &bias);
        }
        if options.beta != 0.0 {
            add_multiple(sums, options.beta, c, staging);
        }
        if let Some(function) = options.activation {
            sums.iter_mut().for_each(|row| row[width..].fill(0.0));
            function.apply(InOut::new(None, sums.as_flattened_mut()));
        }
        if let Some(residual) = residual {
            add_multiple(
                sums,
                1.0,
                matrix(residual, batch).part(row..row + height, column..column + width),
                staging,
            );
        }
    }
}

fn dequantize(sums: &mut [Row], scales: &[f32]) {
    dispatch!(|_s| {
        for (row, &scale) in sums.iter_mut().zip(scales) {
            for x in row {
                *x = x.to_bits().cast_signed() as f32 * scale;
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

fn add_multiple(sums: &mut [Row], factor: f32, other: Block<'_>, staging: &mut [f32]) {
    copy(other, BlockMut::rows(staging, other.shape(), PANEL));
    dispatch!(|_s| {
        for (sum, x) in sums.as_flattened_mut().iter_mut().zip(&*staging) {
            *sum += factor * x;
        }
    });
}

fn finish_integers(
    options: &IntegerGemm<'_>,
    sums: &mut [i32],
    c: Block<'_>,
    column: usize,
    staging: &mut [i32],
) {
    if options.accumulate {
        copy(c, BlockMut::rows(staging, c.shape(), PANEL));
        add_wrapping(sums, staging);
    }
    if let Some(compensation) = options.compensation {
        sums.chunks_exact_mut(PANEL).for_each(|row| add_wrapping(row, &compensation[column..]));
    }
}

fn add_wrapping(sums: &mut [i32], other: &[i32]) {
    dispatch!(|_s| {
        for (sum, x) in sums.iter_mut().zip(other) {
            *sum = sum.wrapping_add(*x);
        }
    });
}
