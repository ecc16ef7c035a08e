//! Activations that are rounded once.

use std::fmt;

use tilewise_dtypes::internal::{Layout, element_count, error, reserve};
use tilewise_dtypes::{AnyFloat, ErrorKind, Result, View, ensure};
use tilewise_simd::Cpu;
use tilewise_strided::Raw;
use tilewise_tile::blocks::{CHUNK, GROUP, RoundedChunk};
use tilewise_tile::{Choice, WeightKind, choose};

use super::Rounding;
use super::packed_a::{SourceOfA, Unpacked};
use crate::rows::RowShape;

/// Activations that are rounded to bytes, for several products to share.
///
/// [`Gemm::run_rounded`](crate::Gemm::run_rounded) multiplies them.
#[derive(Clone, Default)]
pub struct RoundedRows {
    /// As `[chunk][row]`, so that a tile's rows are adjacent.
    chunks: Vec<RoundedChunk>,
    rounded: Option<(Layout, Rounding)>,
}

impl RoundedRows {
    /// No rows yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the rows with those of `a`, which is `[.., m, k]`, in the same memory if it is enough.
    /// The rounding is [`Rounding::I8`], which suits every block format.
    ///
    /// # Errors
    ///
    /// Unless `k` is a multiple of 32, or if memory runs out. The rows are then unchanged.
    pub fn round<T: AnyFloat>(&mut self, a: View<'_, T>) -> Result<()> {
        self.round_with(Rounding::I8, a)
    }

    /// Like [`round`](Self::round), with [`Rounding::I8`] or [`Rounding::I8Per256`].
    ///
    /// # Errors
    ///
    /// For any other rounding, unless `k` is a multiple of the values that share a scale, or if
    /// memory runs out. The rows are then unchanged.
    pub fn round_with<T: AnyFloat>(&mut self, rounding: Rounding, a: View<'_, T>) -> Result<()> {
        self.round_raw(rounding, &Raw::new(a))
    }

    /// The shape of what was rounded last.
    pub fn shape(&self) -> &[usize] {
        self.rounded.as_ref().map_or(&[], |(layout, _)| layout.shape())
    }

    pub(super) fn rounding(&self) -> Rounding {
        self.rounded.map_or(Rounding::I8, |(_, rounding)| rounding)
    }

    /// The memory that a rounded `[rows, k]` matrix takes.
    pub(super) fn size_bytes(rows: usize, k: usize) -> usize {
        rows.saturating_mul(k.div_ceil(CHUNK) * size_of::<RoundedChunk>())
    }

    pub(super) fn as_source(&self) -> SourceOfA<'_, RoundedChunk> {
        SourceOfA::Packed(&self.chunks, self.shape().iter().rev().skip(1).product())
    }

    fn round_raw(&mut self, rounding: Rounding, a: &Raw<'_>) -> Result<()> {
        let choice = choose(WeightKind::Blocks(CHUNK), rounding.activations(), Cpu::current());
        let Some(Choice::IntegerBlocks(product)) = choice else {
            let message = format_args!("rounding is {rounding:?}, but I8 or I8Per256 is expected");
            return Err(error(ErrorKind::Parameter, message));
        };
        let RowShape { count: rows, len: k } = RowShape::new("a", a.shape())?;
        let span = if rounding == Rounding::I8 { GROUP } else { CHUNK };
        ensure!(
            k.is_multiple_of(span),
            Shape,
            "a has {k} columns, but a multiple of {span} is expected"
        );
        let count = element_count("a", &[k.div_ceil(CHUNK), rows])?;
        let matrices =
            if a.shape().len() == 1 { a.layout.broadcast("a", &[1, k])? } else { a.layout };
        reserve(&mut self.chunks, count)?;
        if self.chunks.len() < count {
            self.chunks.resize(count, RoundedChunk::default());
        }
        // If the executor panics, no mixture of old and new rows is left to multiply.
        self.rounded = None;
        let matrices = Unpacked { a: &Raw { layout: matrices, ..*a }, scales: &[] };
        matrices.pack_all(product, rows, &mut self.chunks[..count]);
        self.rounded = Some((a.layout, rounding));
        Ok(())
    }
}

impl fmt::Debug for RoundedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoundedRows").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
