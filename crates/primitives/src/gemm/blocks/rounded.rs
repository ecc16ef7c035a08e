//! Activations that are rounded once.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use tilewise_dtypes::internal::{Layout, element_count, reserve};
use tilewise_dtypes::{Float, Result, View, ensure};
use tilewise_simd::{LINE, prefetch};
use tilewise_strided::Raw;
use tilewise_tile::blocks::{CHUNK, GROUP, RoundedChunk};

use crate::rows::{RowShape, read_row, widened};
use crate::work::Batches;

/// Rounding takes about as long as this many plain passes over memory.
const PASSES: usize = 4;

/// Activations rounded as [`Rounding::I8`](crate::Rounding::I8) says, for several products to share.
///
/// They suit every block format. [`Gemm::run_rounded`](crate::Gemm::run_rounded) multiplies them.
#[derive(Clone, Default)]
pub struct RoundedRows {
    /// As `[chunk][row]`, so that a tile's rows are adjacent.
    pub(in crate::gemm) chunks: Vec<RoundedChunk>,
    layout: Option<Layout>,
}

impl RoundedRows {
    /// No rows yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the rows with those of `a`, which is `[.., m, k]`, in the same memory if it is enough.
    ///
    /// # Errors
    ///
    /// Unless `k` is a multiple of 32, or if memory runs out. The rows are then unchanged.
    pub fn round<T: Float>(&mut self, a: View<'_, T>) -> Result<()> {
        self.round_rows(&Raw::new(a), 0..RowShape::new("a", a.shape())?.count)
    }

    /// The shape of what was rounded last.
    pub fn shape(&self) -> &[usize] {
        self.layout.as_ref().map_or(&[], Layout::shape)
    }

    /// The memory that a row of `k` takes.
    pub(in crate::gemm) fn row_bytes(k: usize) -> usize {
        k.div_ceil(CHUNK) * size_of::<RoundedChunk>()
    }

    /// The `rows` are counted through all the matrices of `a`.
    fn round_rows(&mut self, a: &Raw<'_>, rows: Range<usize>) -> Result<()> {
        let k = a.shape()[a.shape().len() - 1];
        let (first_row, rows) = (rows.start, rows.len());
        ensure!(
            k.is_multiple_of(GROUP),
            Shape,
            "a has {k} columns, but a multiple of {GROUP} is expected"
        );
        let count = element_count("a", &[k.div_ceil(CHUNK), rows])?;
        reserve(&mut self.chunks, count)?;
        if self.chunks.len() < count {
            self.chunks.resize(count, RoundedChunk::default());
        }
        // If the executor panics, no mixture of old and new rows is left to multiply.
        self.layout = None;
        let row_stride = a.layout.strides().iter().nth_back(1).copied().unwrap_or(0);
        let row_bytes = row_stride.wrapping_mul(a.format.size());
        Batches::new(count, PASSES * CHUNK).fill(&mut self.chunks[..count], &|first, chunks| {
            let mut wide = [0.0; CHUNK];
            for (index, chunk) in (first..).zip(chunks) {
                let start = index / rows * CHUNK;
                let piece =
                    read_row(a, first_row + index % rows).part(0..1, start..k.min(start + CHUNK));
                // Pieces are too short, and too far apart, for the hardware to follow.
                let later = piece.as_ptr().wrapping_add(row_bytes.wrapping_mul(2));
                for line in (0..CHUNK * a.format.size()).step_by(LINE) {
                    prefetch(later.wrapping_add(line));
                }
                chunk.round(widened(piece, &mut wide));
            }
        });
        self.layout = Some(a.layout);
        Ok(())
    }
}

/// Lends `job` some `rows` of `a`, rounded, in memory that this thread keeps.
pub(crate) fn with_rounded(
    a: &Raw<'_>,
    rows: Range<usize>,
    job: impl FnOnce(&RoundedRows) -> Result<()>,
) -> Result<()> {
    thread_local!(static ROUNDED: Cell<RoundedRows> = Cell::default());
    tilewise_tasks::with_spare(&ROUNDED, |rounded| {
        rounded.round_rows(a, rows)?;
        job(rounded)
    })
}

impl fmt::Debug for RoundedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoundedRows").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
