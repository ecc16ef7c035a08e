//! A panel of block weights, and the two products that multiply it.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut, from_bytes_mut};
use tilewise_simd::{Extended, dispatch};
use tilewise_strided::MatRef;

use super::layout::ChunkLayout;
use super::rounding::round_rows;
use super::scales::{self, DecodedChunk, Multipliers};
use super::{BlockSpec, CHUNK, GROUP, PanelRow, RoundedChunk, integers};
use crate::floats::{self, FloatBlock, Floats};
use crate::prefetch::Stream;
use crate::{Blocking, Extent, Operands, PANEL, Panel, Prefetch, Product, Region};

/// Some rows of up to 64 columns, as [`BlockSpec::pack_panel`] leaves them.
#[derive(Clone, Copy, Debug)]
pub struct BlockPanel<'a> {
    /// The layout of the chunk in which the rows start. `bytes` starts with that chunk.
    pub(super) layout: ChunkLayout,
    bytes: &'a [u8],
    /// The first row within that chunk, and the number of rows.
    pub(super) first: usize,
    pub(super) depth: usize,
    width: usize,
    /// The size of a full chunk.
    chunk_bytes: usize,
}

impl<'a> BlockPanel<'a> {
    /// A whole panel of `[depth, width]`. One of full width starts on a cache line.
    #[inline]
    pub fn new(spec: &'static BlockSpec, bytes: &'a [u8], [depth, width]: [usize; 2]) -> Self {
        let chunk_bytes = width * ChunkLayout::new(spec, CHUNK).column_bytes();
        Self { layout: ChunkLayout::new(spec, depth), bytes, first: 0, depth, width, chunk_bytes }
    }

    /// Dequantises one column of a whole panel.
    pub fn column(&self, column: usize, out: &mut [f32]) {
        for (chunk, out) in self.chunks().zip(out.chunks_mut(CHUNK)) {
            chunk.layout.unpack_column(chunk.chunk(), column).dequantize(&chunk.layout, out);
        }
    }

    /// Writes one column of a whole panel as the row of ggml's blocks that it was packed from.
    pub fn column_as_blocks(&self, column: usize, out: &mut [u8]) {
        let spec = self.layout.spec;
        out.fill(0);
        for (chunk, out) in self.chunks().zip(out.chunks_mut(spec.file_bytes(CHUNK))) {
            (spec.write)(&chunk.layout.unpack_column(chunk.chunk(), column), out);
        }
    }

    #[inline(always)]
    pub(super) fn chunks(self) -> impl Iterator<Item = Self> {
        (0..self.depth)
            .step_by(CHUNK)
            .map(move |first| self.block(first..self.depth.min(first + CHUNK)))
    }

    #[inline(always)]
    fn chunk(&self) -> &'a [u8] {
        &self.bytes[..self.bytes.len().min(self.chunk_bytes)]
    }

    /// Where the codes of a row start within the chunk.
    #[inline(always)]
    fn codes_offset(&self, row: usize) -> usize {
        let later_words = (self.layout.depth - row) / GROUP * self.layout.spec.codes.bits;
        self.chunk().len() - later_words * 4 * self.width
    }

    /// A prefetch stream for the later chunks, spread over the given number of `advances`.
    #[inline(always)]
    pub(super) fn stream(&self, advances: usize) -> Stream {
        Stream::beyond(self.chunk(), advances)
    }

    /// Decodes the scales and minima of these rows, which lie in one chunk.
    pub(super) fn decode(&self, spare: &'a mut [PanelRow]) -> DecodedChunk<'a> {
        let (chunk, scales) = self.padded(spare);
        let rows = self.first..self.first + self.depth;
        let codes = dispatch!(|s| scales::decode(s, &self.layout, chunk, rows, scales));
        DecodedChunk { codes, scales }
    }

    /// Like [`decode`](Self::decode), for one whole block of 256, whose multipliers stay integers.
    pub(super) fn decode_multipliers(
        &self,
        for_partials: bool,
        spare: &'a mut [PanelRow],
    ) -> DecodedChunk<'a, Multipliers> {
        let (chunk, scales) = self.padded(spare);
        let codes =
            dispatch!(|s| scales::decode_multipliers(s, &self.layout, chunk, for_partials, scales));
        DecodedChunk { codes, scales }
    }

    /// The chunk, and memory for its decoded scales. The kernels take only panels of full width, so
    /// a narrower chunk is padded here.
    #[inline(always)]
    fn padded<T: Pod>(&self, spare: &'a mut [PanelRow]) -> (&'a [u8], &'a mut T) {
        let (scales, spare) = cast_slice_mut(spare).split_at_mut(size_of::<T>());
        let mut chunk = self.chunk();
        if self.width < PANEL {
            let padded = &mut spare[..PANEL * self.layout.column_bytes()];
            padded.fill(0);
            self.layout.copy_columns(chunk, padded);
            chunk = padded;
        }
        (chunk, from_bytes_mut(scales))
    }
}

impl Panel for BlockPanel<'_> {
    #[inline(always)]
    fn shape(&self) -> [usize; 2] {
        [self.depth, self.width]
    }

    #[inline(always)]
    fn block(self, rows: Range<usize>) -> Self {
        let (chunk, first) = (rows.start / CHUNK, rows.start % CHUNK);
        let layout = ChunkLayout::new(self.layout.spec, self.depth - chunk * CHUNK);
        let bytes = &self.bytes[self.bytes.len().min(chunk * self.chunk_bytes)..];
        Self { layout, bytes, first, depth: rows.len(), ..self }
    }

    /// A chunk's scales go with its first rows.
    #[inline(always)]
    fn region(&self) -> Region {
        let start = if self.first == 0 { 0 } else { self.codes_offset(self.first) };
        let end = self.codes_offset(self.layout.depth.min(self.first + self.depth));
        Region::of_bytes(&self.chunk()[start..end])
    }

    /// One block ahead would be too short a prefetch distance, so this prefetches the same rows of
    /// the next chunk.
    #[inline(always)]
    fn prefetch_beyond(&self, _: usize, tiles: usize) -> Prefetch {
        Prefetch::new(self.region().shifted(self.chunk_bytes), tiles)
    }
}

/// Activations that are rounded to bytes, times the codes of block weights, in integers.
#[derive(Clone, Copy, Debug)]
pub struct IntegerBlocks {
    pub(crate) dots: Extended,
    /// The activations that share a scale: [`GROUP`], or for blocks of 256 also [`CHUNK`].
    pub(crate) span: usize,
}

impl IntegerBlocks {
    #[inline]
    fn kernel(self, b: &BlockPanel<'_>) -> integers::Kernel {
        let kernels = &b.layout.spec.kernels;
        kernels.by_chunk.filter(|_| self.span == CHUNK).unwrap_or(kernels.by_group)
    }
}

/// The rows of a part that has all of a block's `depth`, with its accumulators ready to be added to.
#[inline(always)]
pub(super) fn start_part<'a, 'c>(
    part: &Extent,
    depth: usize,
    a: &'a [RoundedChunk],
    c: &'c mut [PanelRow],
) -> (&'a [RoundedChunk], &'c mut [PanelRow]) {
    assert!(part.depth == (0..depth));
    let c = &mut c[part.rows.clone()];
    if !part.accumulate {
        c.fill([0.0; PANEL]);
    }
    (&a[part.rows.clone()], c)
}

impl Product for IntegerBlocks {
    type PackedA = RoundedChunk;
    type Accumulator = f32;
    type B<'a> = BlockPanel<'a>;
    /// A is not cut into slabs, so each panel is read from end to end.
    const BLOCKING: Blocking = Blocking {
        depth: CHUNK,
        tile_rows: integers::STAGED_ROWS,
        strip_rows: 44 * integers::STAGED_ROWS,
        slab_size: usize::MAX,
        packs_once: true,
        prefetches_b: true,
        grain: 1_000_000,
    };

    fn pack_a(self, a: MatRef<'_>, _: &[f32], packed: &mut [RoundedChunk], stride: usize) {
        round_rows(a, self.span, packed, stride);
    }

    fn multiply(self, parts: &[Extent], Operands { a, b, c, staging, .. }: Operands<'_, '_, Self>) {
        for part in parts {
            let (a, c) = start_part(part, b.layout.depth, a, c);
            self.kernel(&b)(self.dots, a, &b, c, staging);
        }
    }

    /// One row spends so little time in a chunk that the driver's work for each would show.
    fn multiply_row(self, Operands { a, b, c, staging, .. }: Operands<'_, '_, Self>) -> bool {
        let (multiply, c) = (self.kernel(&b), &mut c[..1]);
        c[0] = [0.0; PANEL];
        for (b, a) in b.chunks().zip(a.chunks(1)) {
            multiply(self.dots, a, &b, c, staging);
        }
        true
    }
}

/// Floats times block weights, which are dequantised exactly. The bits are those of [`Floats`] on
/// the dequantised matrix.
#[derive(Clone, Copy, Debug)]
pub struct DequantizedBlocks(pub(crate) Floats);

impl Product for DequantizedBlocks {
    type PackedA = [f32; PANEL];
    type Accumulator = f32;
    type B<'a> = BlockPanel<'a>;
    const BLOCKING: Blocking = Floats::BLOCKING;

    fn pack_a(self, a: MatRef<'_>, scales: &[f32], packed: &mut [[f32; PANEL]], stride: usize) {
        self.0.pack_a(a, scales, packed, stride);
    }

    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>) {
        let Operands { a, b, c, staging, prefetch } = operands;
        (b.layout.spec.kernels.dequantize_block)(&b, staging);
        let block = &mut FloatBlock::staged(staging.floats(), [b.depth, PANEL]);
        parts.iter().for_each(|extent| floats::multiply(extent, a, block, c, prefetch));
    }

    fn multiply_row(self, Operands { a, b, c, staging, .. }: Operands<'_, '_, Self>) -> bool {
        (b.layout.spec.kernels.multiply_row)(a, &b, &mut c[0], staging);
        true
    }
}
