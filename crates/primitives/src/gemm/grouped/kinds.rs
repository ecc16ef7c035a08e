//! Packing and multiplying a strip, for each kind of weights. Sums are cut as in a plain product.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{cast, cast_mut};
use tilewise_simd::{LINE, prefetch};
use tilewise_strided::MatRef;
use tilewise_tile::bf16::Bf16Pairs;
use tilewise_tile::blocks::{CHUNK, RoundedChunk};
use tilewise_tile::floats::Floats;
use tilewise_tile::pairs::Pairs;
use tilewise_tile::{Arithmetic, Lookahead, PANEL};

use super::driver::{Kind, Output, Packed, SlotRows};
use crate::gemm::blocks::{PackedBlocks, RoundedRows, rows_per_chunk, with_rounded};
use crate::gemm::elements::PackedElements;
use crate::gemm::epilogue::scale_rows;
use crate::gemm::rounding::{self, Rounding};
use crate::gemm::slabs::Packer;
use crate::rows::widened;
use crate::work::pieces;

pub(super) fn on_blocks(
    a: SlotRows<'_>,
    b: &PackedBlocks,
    how: Rounding,
    c: Output<'_>,
) -> Result<()> {
    if how != Rounding::I8 {
        return c.fill(&FloatsOnBlocks { a, b });
    }
    let rows = a.view.shape()[0];
    if rows > rows_per_chunk(RoundedRows::row_bytes(b.shape[0])) {
        return c.fill(&RoundedOnBlocks { a, chunks: None, b });
    }
    with_rounded(&a.view, 0..rows, |rounded| {
        c.fill(&RoundedOnBlocks { a, chunks: Some(&rounded.chunks), b })
    })
}

pub(super) fn on_elements(
    a: SlotRows<'_>,
    b: &PackedElements,
    how: Rounding,
    c: Output<'_>,
) -> Result<()> {
    match how {
        Rounding::I16 => rounding::with_scales(a.view, b.largest_magnitude, |scales| {
            let round = |row: MatRef<'_>, source: usize, packed: &mut [i16]| {
                rounding::round_rows(row, &scales[source..], packed)
            };
            c.fill(&OnElements::<Pairs> { a, b, packer: Some(&round), scales: Some(scales) })
        }),
        Rounding::Bf16 if rounding::multiplies_pairs(b.format) => {
            c.fill(&OnElements::<Bf16Pairs> { a, b, packer: None, scales: None })
        }
        Rounding::Bf16 => {
            let packer: Packer<'_, f32> = &rounding::pack_as_bf16;
            c.fill(&OnElements::<Floats> { a, b, packer: Some(packer), scales: None })
        }
        _ => c.fill(&OnElements::<Floats> { a, b, packer: None, scales: None }),
    }
}

/// Packs the rows of some slots as `[block][slot][T::DEPTH]`.
fn gather<T: Arithmetic>(
    a: SlotRows<'_>,
    packer: Option<Packer<'_, T::A>>,
    slots: Range<usize>,
    packed: &mut [T::A],
) {
    for (index, slot) in slots.clone().enumerate() {
        let row = a.row(slot);
        let blocks = packed.chunks_exact_mut(slots.len() * T::DEPTH);
        for (depth, block) in pieces(0..row.shape()[1], T::DEPTH).zip(blocks) {
            let packed = &mut block[index * T::DEPTH..][..T::DEPTH];
            match packer {
                Some(pack) => pack(row.part(0..1, depth), a.source(slot), packed),
                None => T::pack(row.part(0..1, depth), packed),
            }
        }
    }
}

struct OnElements<'a, T: Arithmetic> {
    a: SlotRows<'a>,
    b: &'a PackedElements,
    packer: Option<Packer<'a, T::A>>,
    /// A scale for each row of A, if the sums are integers.
    scales: Option<&'a [f32]>,
}

impl<T: Arithmetic> Kind for OnElements<'_, T> {
    fn row_words(&self) -> usize {
        self.b.shape[0].next_multiple_of(T::DEPTH) * size_of::<T::A>() / 4
    }

    fn pack(&self, slots: Range<usize>, packed: &mut [f32]) {
        gather::<T>(self.a, self.packer, slots, cast_mut(packed));
    }

    fn multiply(&self, strip: Packed<'_>, panel: usize, sums: &mut [f32], staging: &mut [f32]) {
        let b = self.b.panel(panel);
        let [k, width] = b.shape();
        let height = strip.slots.len();
        if k == 0 {
            sums.fill(0.0);
        }
        for depth in pieces(0..k, T::DEPTH) {
            let a = &cast(strip.words)[depth.start * height..];
            let block = b.part(depth.clone(), 0..width);
            let ahead = &mut Lookahead::beyond(block, height);
            T::multiply(a, block, cast_mut(sums), depth.start > 0, staging, ahead);
        }
        if let Some(scales) = self.scales {
            scale_rows(cast_mut(sums), strip.slots.map(|slot| scales[self.a.source(slot)]));
        }
    }
}

struct FloatsOnBlocks<'a> {
    a: SlotRows<'a>,
    b: &'a PackedBlocks,
}

impl Kind for FloatsOnBlocks<'_> {
    fn row_words(&self) -> usize {
        self.b.shape[0].next_multiple_of(PANEL)
    }

    fn pack(&self, slots: Range<usize>, packed: &mut [f32]) {
        gather::<Floats>(self.a, None, slots, packed);
    }

    fn multiply(&self, strip: Packed<'_>, panel: usize, sums: &mut [f32], scratch: &mut [f32]) {
        let height = strip.slots.len();
        let a = strip.words.as_chunks().0;
        self.b.panel(panel).multiply_floats(a, height, 0..height, sums, scratch);
    }
}

struct RoundedOnBlocks<'a> {
    a: SlotRows<'a>,
    /// All of A, as `[chunk][row]`, so that a token is rounded once however many experts it chose.
    /// If that is too much to keep, each strip rounds its own rows.
    chunks: Option<&'a [RoundedChunk]>,
    b: &'a PackedBlocks,
}

impl Kind for RoundedOnBlocks<'_> {
    fn row_words(&self) -> usize {
        RoundedRows::row_bytes(self.b.shape[0]) / 4
    }

    fn pack(&self, slots: Range<usize>, packed: &mut [f32]) {
        let all_rows = self.a.view.shape()[0];
        let packed = RoundedChunk::in_words_mut(packed).chunks_exact_mut(slots.len());
        let Some(chunks) = self.chunks else {
            let wide = &mut [0.0; CHUNK];
            for (packed, columns) in packed.zip(pieces(0..self.b.shape[0], CHUNK)) {
                for (packed, slot) in packed.iter_mut().zip(slots.clone()) {
                    packed.round(widened(self.a.row(slot).part(0..1, columns.clone()), wide));
                }
            }
            return;
        };
        for (packed, rows) in packed.zip(chunks.chunks_exact(all_rows)) {
            for (packed, slot) in packed.iter_mut().zip(slots.clone()) {
                let chunk = &rows[self.a.source(slot)];
                // The rows are scattered, so each fetches its next chunk.
                let next = std::ptr::from_ref(chunk).wrapping_add(all_rows);
                for line in (0..size_of::<RoundedChunk>() + LINE).step_by(LINE) {
                    prefetch(next.wrapping_byte_add(line));
                }
                *packed = *chunk;
            }
        }
    }

    fn multiply(&self, strip: Packed<'_>, panel: usize, sums: &mut [f32], scratch: &mut [f32]) {
        let height = strip.slots.len();
        let a = RoundedChunk::in_words(strip.words);
        self.b.panel(panel).multiply_rounded(a, height, 0..height, sums, scratch);
    }
}
