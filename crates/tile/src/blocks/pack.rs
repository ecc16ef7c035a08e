//! Repacking blocks into a panel, and reading a column back.

use tilewise_dtypes::internal::{bytes_mut, cast_mut};
use tilewise_simd::{LINE, prefetch_l2};
use tilewise_strided::{MatMut, MatRef, copy};

use super::fields::Fields;
use super::layout::ChunkLayout;
use super::{BlockSpec, CHUNK};
use crate::{PANEL, Staging};

impl BlockSpec {
    /// Packs up to 64 `rows` of ggml's blocks, each of `depth` weights, as the columns of a panel.
    /// `panel` has [`column_bytes`](Self::column_bytes) for each.
    pub fn pack_panel<'a>(
        &'static self,
        depth: usize,
        rows: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
        mut panel: &mut [u8],
        staging: &mut Staging,
    ) {
        let (by_column, spare) = staging.split::<i32, i32>();
        for first in (0..depth).step_by(CHUNK) {
            let layout = ChunkLayout::new(self, depth - first);
            let bytes = self.file_bytes(first)..self.file_bytes(first + layout.depth);
            let blocks = &mut rows.clone().map(|row| &row[bytes.clone()]);
            let chunk;
            (chunk, panel) = panel.split_at_mut(rows.len() * layout.column_bytes());
            if rows.len() == PANEL {
                pack_chunk(&layout, blocks, chunk, by_column.as_flattened_mut());
            } else {
                let whole =
                    &mut bytes_mut(spare.as_flattened_mut())[..PANEL * layout.column_bytes()];
                pack_chunk(&layout, blocks, whole, by_column.as_flattened_mut());
                layout.copy_columns(whole, chunk);
            }
        }
    }
}

fn pack_chunk(
    layout: &ChunkLayout,
    columns: &mut dyn Iterator<Item = &[u8]>,
    chunk: &mut [u8],
    by_column: &mut [i32],
) {
    let words = layout.words();
    let (factors, planes) = chunk.split_at_mut(PANEL * layout.factors() * layout.factor_bytes());
    for (column, blocks) in columns.enumerate() {
        // The hardware prefetcher cannot track 64 streams, so each row prefetches its own next
        // chunk.
        blocks.chunks(LINE).for_each(|line| prefetch_l2(line.as_ptr().wrapping_add(blocks.len())));
        let mut fields = Fields::ZERO;
        (layout.spec.read)(blocks, &mut fields);
        for (index, &factor) in fields.factors[..layout.factors()].iter().enumerate() {
            match layout.factor_bytes() {
                1 => factors[index * PANEL + column] = factor as u8,
                _ => factors.as_chunks_mut().0[index * PANEL + column] = factor.to_le_bytes(),
            }
        }
        fields.write_words(layout, bytes_mut(&mut by_column[column * words..][..words]));
    }
    let by_plane = MatRef::rows(by_column, [PANEL, words], words).transposed();
    copy(by_plane, MatMut::rows::<i32>(cast_mut(planes), [words, PANEL], PANEL));
}

impl ChunkLayout {
    /// One column of a chunk of any width.
    pub(super) fn unpack_column(&self, chunk: &[u8], column: usize) -> Fields {
        let width = chunk.len() / self.column_bytes();
        let (factors, planes) = chunk.split_at(width * self.factors() * self.factor_bytes());
        let mut fields = Fields::ZERO;
        for (index, factor) in fields.factors[..self.factors()].iter_mut().enumerate() {
            *factor = match self.factor_bytes() {
                1 => factors[index * width + column].into(),
                _ => u16::from_le_bytes(factors.as_chunks().0[index * width + column]),
            };
        }
        let mut words = [[0; 4]; CHUNK / 4];
        let words = &mut words[..self.words()];
        for (word, plane) in words.iter_mut().zip(planes.as_chunks().0.chunks(width)) {
            *word = plane[column];
        }
        fields.read_words(self, words.as_flattened());
        fields
    }
}
