//! A panel of block weights, and the loops over its chunks.

use std::ops::Range;

use tilewise_dtypes::BlockFormat;
use tilewise_dtypes::internal::{bytes_mut, cast_mut};
use tilewise_simd::{Dots, dispatch, with_dots};
use tilewise_strided::MatRef;

use super::coding::with_coding;
use super::integers;
use super::layout::Layout;
use super::pack::unpack_column;
use super::scales::{self, Coefficients, Weights};
use super::{CHUNK, GROUPS, RoundedChunk, floats};
use crate::fetch::Stream;
use crate::floats::{Block, multiply};
use crate::{Extent, Lookahead, PANEL, Region, STAGING, TILE_ROWS};

/// The words of the largest chunk, which is Q8_0's.
const LARGEST_CHUNK: usize = PANEL * (CHUNK / 4 + 4);
/// The words that hold a chunk's coefficients, and a narrow chunk made whole.
const DECODING: usize = size_of::<Coefficients>() / 4 + LARGEST_CHUNK;
/// The `f32` elements of scratch that packing or multiplying a panel needs.
pub const SCRATCH: usize = STAGING + DECODING;

/// Up to 64 columns, as [`pack_panel`](super::pack_panel) leaves them.
#[derive(Clone, Copy, Debug)]
pub struct BlockPanel<'a> {
    /// The format that they were packed from.
    pub format: BlockFormat,
    /// The depth and the width.
    pub shape: [usize; 2],
    /// A whole panel starts on a cache line.
    pub bytes: &'a [u8],
}

impl<'a> BlockPanel<'a> {
    /// Dequantises one column.
    pub fn column(&self, column: usize, out: &mut [f32]) {
        for ((layout, chunk), out) in self.chunks().zip(out.chunks_mut(CHUNK)) {
            unpack_column(&layout, chunk, column).dequantize(&layout, out);
        }
    }

    /// Sets `sums`, in rows of [`PANEL`], to the product of some `rows` of `a`, which is
    /// `[chunk][all_rows]`.
    pub fn multiply_rounded(
        &self,
        a: &[RoundedChunk],
        all_rows: usize,
        rows: Range<usize>,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        with_dots!(|d| self.multiply_with(d, a, all_rows, rows, sums, scratch));
    }

    /// [`multiply_rounded`](Self::multiply_rounded) with a given instruction, or its twin.
    fn multiply_with<D: Dots>(
        &self,
        d: D,
        a: &[RoundedChunk],
        all_rows: usize,
        rows: Range<usize>,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (staging, decoding) = scratch.split_at_mut(STAGING);
        let staging = cast_mut(staging).as_chunks_mut().0;
        let sums = &mut sums.as_chunks_mut().0[..rows.len()];
        let multiply = with_coding!(self.format, |C| integers::multiply::<D, C>);
        sums.fill([0.0; PANEL]);
        for ((layout, chunk), a) in self.chunks().zip(a.chunks_exact(all_rows)) {
            let ahead = &mut Stream::beyond(
                chunk,
                self.codes(&layout, chunk),
                GROUPS * integers::tiles(rows.len()),
            );
            multiply(d, &a[rows.clone()], decode(&layout, chunk, decoding), sums, staging, ahead);
        }
    }

    /// Like [`multiply_rounded`](Self::multiply_rounded), for floats as `[block][all_rows]`.
    pub fn multiply_floats(
        &self,
        a: &[[f32; PANEL]],
        all_rows: usize,
        rows: Range<usize>,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (staging, decoding) = scratch.split_at_mut(STAGING);
        let staging = staging.as_chunks_mut().0.first_chunk_mut().expect("staging is a block");
        let mut blocks_of_a = a.chunks_exact(all_rows).map(|block| &block[rows.clone()]);
        sums[..rows.len() * PANEL].fill(0.0);
        for (layout, chunk) in self.chunks() {
            let b = decode(&layout, chunk, decoding);
            let blocks = blocks_of_a.by_ref().take(layout.depth.div_ceil(PANEL)).enumerate();
            if rows.len() == 1 {
                let sums = sums.first_chunk_mut().expect("there is a row of sums");
                let ahead = &mut Stream::beyond(chunk, self.codes(&layout, chunk), CHUNK / PANEL);
                for (block, a) in blocks {
                    with_coding!(self.format, |C| dispatch!(|s| {
                        floats::multiply_row::<_, C>(s, &a[0], b, block, sums, ahead)
                    }));
                }
                continue;
            }
            let next_chunk = Region::of(MatRef::rows(chunk, [1, chunk.len()], chunk.len()));
            let tiles = CHUNK / PANEL * rows.len().div_ceil(TILE_ROWS);
            let ahead = &mut Lookahead::new(next_chunk.shifted(chunk.len()), tiles);
            for (block, a) in blocks {
                with_coding!(self.format, |C| dispatch!(|s| {
                    floats::stage::<_, C>(s, b, block, staging)
                }));
                let shape = [PANEL.min(layout.depth - block * PANEL), PANEL];
                let block = &mut Block::staged(staging.as_flattened(), shape);
                multiply(
                    &Extent::whole(rows.len(), shape, true),
                    a.as_flattened(),
                    block,
                    sums,
                    ahead,
                );
            }
        }
    }

    fn codes(&self, layout: &Layout, chunk: &'a [u8]) -> &'a [u8] {
        &chunk[chunk.len() - self.shape[1] * 4 * layout.groups() * layout.codes.bits..]
    }

    fn chunks(&self) -> impl Iterator<Item = (Layout, &'a [u8])> {
        let Self { format, shape: [depth, width], bytes } = *self;
        let whole = Layout::new(format, CHUNK);
        let chunks = bytes.chunks(width * whole.column_bytes()).zip((0..depth).step_by(CHUNK));
        chunks
            .map(move |(chunk, first)| (Layout { depth: CHUNK.min(depth - first), ..whole }, chunk))
    }
}

/// Makes a chunk ready. The kernels know only whole panels, so a narrower one is padded here.
fn decode<'a>(layout: &Layout, mut chunk: &'a [u8], decoding: &'a mut [f32]) -> Weights<'a> {
    let (coefficients, spare) =
        decoding.as_chunks_mut().0.split_first_chunk_mut().expect("there is room for coefficients");
    if chunk.len() < PANEL * layout.column_bytes() {
        let whole = &mut bytes_mut(spare.as_flattened_mut())[..PANEL * layout.column_bytes()];
        whole.fill(0);
        layout.copy_columns(chunk, whole);
        chunk = whole;
    }
    let codes = dispatch!(|s| scales::decode(s, layout, chunk, coefficients));
    Weights { codes, coefficients }
}

#[cfg(test)]
mod tests {
    use tilewise_simd::{Extended, Twin};

    use super::super::{column_bytes, pack_panel};
    use super::*;

    /// Scales come out positive and small, so that no sum is NaN.
    fn noise(len: usize) -> Vec<u8> {
        (0..len as u64)
            .map(|i| ((i * i).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8 & 0xBB)
            .collect()
    }

    #[test]
    fn every_instruction_and_twin_of_a_tier_gives_the_same_bits() {
        const ROWS: usize = 19;
        let scratch = &mut vec![f32::NAN; SCRATCH];
        let mut a = [RoundedChunk::default(); ROWS];
        for (a, bytes) in a.iter_mut().zip(noise(ROWS * CHUNK).chunks(CHUNK)) {
            a.round(&Vec::from_iter(bytes.iter().map(|&byte| f32::from(byte) - 90.0)));
        }
        for &format in BlockFormat::ALL {
            let mut words = vec![0_i32; PANEL * column_bytes(format, CHUNK) / 4];
            let blocks = noise(PANEL * format.size_bytes(CHUNK).unwrap());
            pack_panel(format, CHUNK, &blocks, bytes_mut(&mut words), scratch);
            let panel = BlockPanel { format, shape: [CHUNK, PANEL], bytes: bytes_mut(&mut words) };
            let mut sums = [[f32::NAN; ROWS * PANEL]; 3];
            for extended in Extended::available() {
                with_dots!(extended, |d| {
                    let s = d.tier();
                    panel.multiply_with(d, &a, ROWS, 0..ROWS, &mut sums[0], scratch);
                    panel.multiply_with(Twin::<_, 0>(s), &a, ROWS, 0..ROWS, &mut sums[1], scratch);
                    panel.multiply_with(
                        Twin::<_, 128>(s),
                        &a,
                        ROWS,
                        0..ROWS,
                        &mut sums[2],
                        scratch,
                    );
                });
                assert!(sums[0] == sums[1] && sums[0] == sums[2], "{format} on {extended:?}");
            }
        }
    }
}
