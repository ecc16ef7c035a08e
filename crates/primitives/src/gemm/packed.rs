//! Weights that are packed once.

use tilewise_dtypes::internal::{error, reserve, same_len, same_shape};
use tilewise_dtypes::{AnyElement, AnyFloat, BlockFormat, ErrorKind, Result, View, ViewMut};
use tilewise_strided::{MatRef, Raw, RawMut, copy};
use tilewise_tile::PANEL;

use super::packed_blocks::PackedBlocks;
use super::packed_elements::PackedElements;
use crate::copy::{check_ids, matrix_shape};
use crate::rows::write_row;
use crate::work::Batches;

/// A `[k, n]` matrix in the order that the kernels read it: panels of 64 columns, one after another.
///
/// It keeps its element type or block format, so narrow weights stay narrow. A [`Linear`](crate::Linear)
/// makes one from a layer's `[n, k]` weights.
///
/// On Linux, one of 128 KiB or more is mapped in huge pages, so the global allocator does not see it.
#[derive(Debug)]
pub struct PackedMatrix(pub(super) Packing);

#[derive(Debug)]
pub(super) enum Packing {
    Elements(PackedElements),
    Blocks(PackedBlocks),
}

impl PackedMatrix {
    /// Packs `b`.
    ///
    /// # Errors
    ///
    /// Unless `b` has two axes, or if memory runs out.
    pub fn new<T: AnyElement>(b: View<'_, T>) -> Result<Self> {
        PackedElements::pack(&Raw::new(b)).map(Packing::Elements).map(Self)
    }

    /// Packs `b` as `i8` with a scale for each column, as [`quantize_rows`](crate::quantize_rows)
    /// does for rows.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn quantized<T: AnyFloat>(b: View<'_, T>) -> Result<Self> {
        PackedElements::quantize(&Raw::new(b)).map(Packing::Elements).map(Self)
    }

    /// Like [`quantized`](Self::quantized), for weights that already are: column `j` stands for
    /// its values times `scales[j]`.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and unless there is a scale for each column.
    pub fn from_quantized(b: View<'_, i8>, scales: &[f32]) -> Result<Self> {
        same_len("scales", scales.len(), matrix_shape("b", b.shape())?[1])?;
        let mut owned = Vec::new();
        reserve(&mut owned, scales.len())?;
        owned.extend_from_slice(scales);
        let mut packed = PackedElements::pack(&Raw::new(b))?;
        packed.set_scales(owned);
        Ok(Self(Packing::Elements(packed)))
    }

    /// Packs a GGUF tensor without loss, in at most 1.02 times its size.
    ///
    /// `shape` is `[k, n]`, as a GGUF file gives it. `blocks` is `n` rows of `k` weights, one for
    /// each output, and need not be aligned.
    ///
    /// # Errors
    ///
    /// Unless `k` is whole blocks and `blocks` has the size of `n` such rows, or if memory runs out.
    pub fn from_blocks(format: BlockFormat, blocks: &[u8], shape: [usize; 2]) -> Result<Self> {
        PackedBlocks::new(format, blocks, shape).map(Packing::Blocks).map(Self)
    }

    /// Writes the very bytes that [`from_blocks`](Self::from_blocks) was given.
    ///
    /// # Errors
    ///
    /// If the matrix does not hold blocks, or `blocks` has another size.
    pub fn to_blocks(&self, blocks: &mut [u8]) -> Result<()> {
        let Packing::Blocks(packed) = &self.0 else {
            let message = format_args!("b holds {}, but blocks are expected", self.as_b());
            return Err(error(ErrorKind::Parameter, message));
        };
        packed.unpack(blocks)
    }

    /// The rows `k` and the columns `n`.
    pub fn shape(&self) -> [usize; 2] {
        match &self.0 {
            Packing::Elements(packed) => packed.shape,
            Packing::Blocks(packed) => packed.shape,
        }
    }

    /// The format, if the matrix was made [from blocks](Self::from_blocks).
    pub fn block_format(&self) -> Option<BlockFormat> {
        match &self.0 {
            Packing::Elements(_) => None,
            Packing::Blocks(packed) => Some(packed.spec.format),
        }
    }

    /// The memory that the elements and scales take.
    pub fn size_bytes(&self) -> usize {
        match &self.0 {
            Packing::Elements(packed) => packed.size_bytes(),
            Packing::Blocks(packed) => packed.size_bytes(),
        }
    }

    /// Copies column `ids[i]` to row `i` of `out`, so that a tied embedding is held only once.
    ///
    /// # Errors
    ///
    /// If an id is out of range, `out` is not `[ids.len(), k]`, or the matrix holds plain integers.
    pub fn gather_columns<T: AnyFloat>(&self, ids: &[u32], out: ViewMut<'_, T>) -> Result<()> {
        self.gather_raw(ids, RawMut::new(out))
    }

    fn gather_raw(&self, ids: &[u32], out: RawMut<'_>) -> Result<()> {
        let [k, n] = self.shape();
        self.as_b().check_is_real()?;
        same_shape("out", out.shape(), &[ids.len(), k])?;
        check_ids("ids", ids, n)?;
        Batches::new(ids.len(), k).run_with_scratch(k, &|scratch, rows| {
            for row in rows {
                let id = ids[row] as usize;
                let wide = &mut scratch[..k];
                match &self.0 {
                    Packing::Elements(packed) => packed.column(id, wide),
                    Packing::Blocks(packed) => packed.panel(id / PANEL).column(id % PANEL, wide),
                }
                // SAFETY: each row is in one batch, and the view does not overlap itself.
                copy(MatRef::row(wide), unsafe { write_row(&out, row) });
            }
        })
    }
}
