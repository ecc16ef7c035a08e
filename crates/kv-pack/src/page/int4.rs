//! Rotated rows of 4-bit integers, with one scale or with one for each 32.

use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::Format;
use tilewise_strided::{MatMut, MatRef, copy};
use tilewise_tile::nibbles::{self, MAX_DIM, NibbleBlock, PER_SCALE, PER_WORD};
use tilewise_tile::{PANEL, panel_range, rotation};

use super::plane::Order;
use super::{KvPlanes, PAGE_TOKENS};

/// One token on its way in or out.
struct Token {
    row: [f32; MAX_DIM],
    words: [i32; MAX_DIM / PER_WORD],
    scales: [f32; MAX_DIM / PER_SCALE],
}

impl Token {
    const ZERO: Self = Self { row: [0.0; _], words: [0; _], scales: [0.0; _] };

    /// The elements, words and scale of each group in a row of `dim`.
    fn groups(
        &mut self,
        stored: &KvPlanes,
        dim: usize,
    ) -> impl Iterator<Item = ((&mut [f32], &mut [i32]), &mut f32)> {
        let len = if stored.has_scales_in_blocks() { PER_SCALE } else { MAX_DIM };
        let words = self.words[..stored.elements.len].chunks_mut(len / PER_WORD);
        self.row[..dim].chunks_mut(len).zip(words).zip(&mut self.scales)
    }
}

pub(super) fn write(stored: &KvPlanes, record: &mut [u8], first: usize, rows: MatRef<'_>) {
    let [tokens, dim] = rows.shape();
    let mut token = Token::ZERO;
    for index in 0..tokens {
        copy(rows.part(index..index + 1, 0..dim), MatMut::row(&mut token.row[..dim]));
        rotation::rotate(&mut token.row[..dim]);
        for ((values, words), scale) in token.groups(stored, dim) {
            *scale = nibbles::best_scale(values);
            if stored.scales.format == Format::Bf16 {
                *scale = bf16::from_f32(*scale).to_f32();
            }
            nibbles::quantize(values, *scale, words);
        }
        let KvPlanes { elements, scales } = stored;
        elements.write(record, first + index, MatRef::row(&token.words[..elements.len]));
        scales.write(record, first + index, MatRef::row(&token.scales[..scales.len]));
    }
}

pub(super) fn read(stored: &KvPlanes, record: &[u8], first: usize, mut rows: MatMut<'_>) {
    let [tokens, dim] = rows.as_ref().shape();
    let mut token = Token::ZERO;
    for index in 0..tokens {
        let KvPlanes { elements, scales } = stored;
        elements.read(record, first + index, MatMut::row(&mut token.words[..elements.len]));
        scales.read(record, first + index, MatMut::row(&mut token.scales[..scales.len]));
        for ((values, words), scale) in token.groups(stored, dim) {
            nibbles::dequantize(words, *scale, values);
        }
        rotation::unrotate(&mut token.row[..dim]);
        copy(MatRef::row(&token.row[..dim]), rows.part(index..index + 1, 0..dim));
    }
}

/// One panel as the right operand of its product.
#[inline]
pub(super) fn block<'a>(stored: &KvPlanes, record: &'a [u8], panel: usize) -> NibbleBlock<'a> {
    let KvPlanes { elements, scales } = stored;
    let words = elements.elements(record);
    if elements.order == Order::NibblePanels {
        let (start, width) = elements.nibble_panel(panel);
        return NibbleBlock {
            words: &words[start..][..PAGE_TOKENS / PER_WORD * width],
            width,
            scales: &[],
        };
    }
    let dims = panel_range(panel, elements.len * PER_WORD);
    let rows_of = |per_row| dims.start / per_row * PANEL..dims.end.div_ceil(per_row) * PANEL;
    let scales = &scales.elements(record)[rows_of(PER_SCALE)];
    NibbleBlock { words: &words[rows_of(PER_WORD)], width: PAGE_TOKENS, scales }
}
