//! Activations that are rounded once.

use std::fmt;

use tilewise_dtypes::internal::{Layout, element_count, reserve};
use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_strided::Raw;
use tilewise_tile::blocks::{CHUNK, GROUP, IntegerBlocks, RoundedChunk};

use super::packed_a::{SourceOfA, Unpacked};
use crate::rows::RowShape;

/// Activations rounded as [`Rounding::I8`](crate::Rounding::I8) says, for several products to share.
///
/// They suit every block format. [`Gemm::run_rounded`](crate::Gemm::run_rounded) multiplies them.
#[derive(Clone, Default)]
pub struct RoundedRows {
    /// As `[chunk][row]`, so that a tile's rows are adjacent.
    chunks: Vec<RoundedChunk>,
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
    pub fn round<T: AnyFloat>(&mut self, a: View<'_, T>) -> Result<()> {
        self.round_raw(&Raw::new(a))
    }

    /// The shape of what was rounded last.
    pub fn shape(&self) -> &[usize] {
        self.layout.as_ref().map_or(&[], Layout::shape)
    }

    /// The memory that a rounded `[rows, k]` matrix takes.
    pub(super) fn size_bytes(rows: usize, k: usize) -> usize {
        rows.saturating_mul(k.div_ceil(CHUNK) * size_of::<RoundedChunk>())
    }

    pub(super) fn as_source(&self) -> SourceOfA<'_, RoundedChunk> {
        SourceOfA::Packed(&self.chunks, self.shape().iter().rev().skip(1).product())
    }

    fn round_raw(&mut self, a: &Raw<'_>) -> Result<()> {
        let RowShape { count: rows, len: k } = RowShape::new("a", a.shape())?;
        ensure!(
            k.is_multiple_of(GROUP),
            Shape,
            "a has {k} columns, but a multiple of {GROUP} is expected"
        );
        let count = element_count("a", &[k.div_ceil(CHUNK), rows])?;
        let matrices =
            if a.shape().len() == 1 { a.layout.broadcast("a", &[1, k])? } else { a.layout };
        reserve(&mut self.chunks, count)?;
        if self.chunks.len() < count {
            self.chunks.resize(count, RoundedChunk::default());
        }
        // If the executor panics, no mixture of old and new rows is left to multiply.
        self.layout = None;
        let matrices = Unpacked { a: &Raw { layout: matrices, ..*a }, scales: &[] };
        matrices.pack_all(IntegerBlocks::default(), rows, &mut self.chunks[..count]);
        self.layout = Some(a.layout);
        Ok(())
    }
}

impl fmt::Debug for RoundedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoundedRows").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
