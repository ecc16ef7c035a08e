//! Repacking blocks into a panel, and reading a column back.

use tilewise_dtypes::BlockFormat;
use tilewise_dtypes::internal::{bytes_mut, cast_mut};
use tilewise_simd::{LINE, prefetch_far};
use tilewise_strided::{MatMut, MatRef, copy};

use super::fields::Fields;
use super::layout::Layout;
use super::{CHUNK, ggml};
use crate::PANEL;

/// Packs up to 64 `rows` of ggml's blocks, each of `depth` weights, as the columns of a panel.
/// `panel` has [`column_bytes`](super::column_bytes) for each, and `scratch` is [`SCRATCH`](super::SCRATCH).
pub fn pack_panel(
    format: BlockFormat,
    depth: usize,
    rows: &[u8],
    mut panel: &mut [u8],
    scratch: &mut [f32],
) {
    let bytes_of = |weights| ggml::bytes_of(format, weights);
    let rows = rows.chunks_exact(bytes_of(depth));
    let (by_column, spare) = scratch.split_at_mut(PANEL * CHUNK / 4);
    for first in (0..depth).step_by(CHUNK) {
        let layout = Layout::new(format, depth - first);
        let blocks = rows.clone().map(|row| &row[bytes_of(first)..bytes_of(first + layout.depth)]);
        let chunk;
        (chunk, panel) = panel.split_at_mut(rows.len() * layout.column_bytes());
        if rows.len() == PANEL {
            pack_chunk(&layout, blocks, chunk, cast_mut(by_column));
        } else {
            let whole = &mut bytes_mut(spare)[..PANEL * layout.column_bytes()];
            pack_chunk(&layout, blocks, whole, cast_mut(by_column));
            layout.copy_columns(whole, chunk);
        }
    }
}

fn pack_chunk<'a>(
    layout: &Layout,
    columns: impl Iterator<Item = &'a [u8]>,
    chunk: &mut [u8],
    by_column: &mut [i32],
) {
    let words = layout.words();
    let (factors, planes) = chunk.split_at_mut(PANEL * layout.factors() * layout.factor_bytes());
    for (column, blocks) in columns.enumerate() {
        // The core does not follow 64 rows at once, so each fetches its own next chunk.
        blocks.chunks(LINE).for_each(|line| prefetch_far(line.as_ptr().wrapping_add(blocks.len())));
        let mut fields = Fields::ZERO;
        ggml::read(layout.format, blocks, &mut fields);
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

/// One column of a chunk of any width.
pub(super) fn unpack_column(layout: &Layout, chunk: &[u8], column: usize) -> Fields {
    let width = chunk.len() / layout.column_bytes();
    let (factors, planes) = chunk.split_at(width * layout.factors() * layout.factor_bytes());
    let mut fields = Fields::ZERO;
    for (index, factor) in fields.factors[..layout.factors()].iter_mut().enumerate() {
        *factor = match layout.factor_bytes() {
            1 => factors[index * width + column].into(),
            _ => u16::from_le_bytes(factors.as_chunks().0[index * width + column]),
        };
    }
    let mut words = [[0; 4]; CHUNK / 4];
    let words = &mut words[..layout.words()];
    for (word, plane) in words.iter_mut().zip(planes.as_chunks().0.chunks(width)) {
        *word = plane[column];
    }
    fields.read_words(layout, words.as_flattened());
    fields
}
