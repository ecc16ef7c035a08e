//! Floats times nibbles, which are widened in the loop.

use std::ops::Range;

use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::{bytes, cast};
use tilewise_simd::{MAX_LANES, Simd, outline, prefetch_bytes, with_tier};
use tilewise_strided::MatRef;

use super::{PER_SCALE, PER_WORD};
use crate::floats::Floats;
use crate::loops::for_each_tile_height;
use crate::{Blocking, Extent, Operands, PANEL, PacksInPlace, Prefetch, Product, Region, RowSlot};

/// A nibble is shifted to the top of its word and converted there, which gives its signed value
/// times 2^28 with no second shift. The factor is removed once, with the scale.
const TOP: i32 = 0xF << 28;
const FROM_TOP: f32 = 1.0 / (1 << 28) as f32;

/// A row of A, grouped into the eight elements that multiply each word of nibbles.
type RowOfA = [[f32; PER_WORD]; PANEL / PER_WORD];

/// At most 64 x 64 nibbles.
#[derive(Clone, Copy, Debug)]
pub struct NibbleBlock<'a> {
    /// `[depth / 8][width]`.
    pub words: &'a [i32],
    /// A multiple of [`COLUMN_GROUP`](crate::COLUMN_GROUP).
    pub width: usize,
    /// `[depth / 32][width]`, or none.
    pub scales: &'a [bf16],
}

/// The rows of A and C in one tile, and what to do with them.
struct NibbleTile<'a> {
    a: &'a [RowOfA],
    b: &'a NibbleBlock<'a>,
    c: &'a mut [[f32; PANEL]],
    extent: &'a Extent,
    prefetch: &'a mut Prefetch,
}

impl<'a> NibbleBlock<'a> {
    /// The depth and the width.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        [self.words.len() / self.width * PER_WORD, self.width]
    }

    /// Prefetches the scales, which are few, and returns the words for a [`Prefetch`].
    #[inline]
    pub fn start_prefetch(&self) -> Region {
        prefetch_bytes(self.scales.as_ptr(), size_of_val(self.scales));
        Region::of_bytes(bytes(self.words))
    }
}

/// Floats times nibbles. A is packed as for [`Floats`].
#[derive(Clone, Copy, Debug)]
pub struct Nibbles(pub(crate) Floats);

impl Product for Nibbles {
    type PackedA = [f32; PANEL];
    type Accumulator = f32;
    type B<'a> = NibbleBlock<'a>;
    const BLOCKING: Blocking = Floats::BLOCKING;

    fn pack_a(self, a: MatRef<'_>, scales: &[f32], packed: &mut [[f32; PANEL]], stride: usize) {
        self.0.pack_a(a, scales, packed, stride);
    }

    fn multiply(self, parts: &[Extent], mut operands: Operands<'_, '_, Self>) {
        parts.iter().for_each(|extent| with_tier!(|s| multiply_part(s, extent, &mut operands)));
    }
}

fn multiply_part<S: Simd>(s: S, extent: &Extent, operands: &mut Operands<'_, '_, Nibbles>) {
    let Operands { a, b, c, prefetch, .. } = operands;
    let mut first = extent.rows.start;
    for_each_tile_height!(S, extent.rows.len(), |ROWS, count| for _ in 0..count {
        let (a, c) = (bytemuck::cast_slice(&a[first..][..ROWS]), &mut c[first..][..ROWS]);
        let tile = &mut NibbleTile { a, b, c, extent, prefetch };
        outline!(s, tile.run::<_, ROWS>(s));
        first += ROWS;
    });
}

impl PacksInPlace for Nibbles {
    #[inline]
    fn depth_multiple(self) -> usize {
        PER_WORD
    }

    #[inline(always)]
    fn pack_in_place(self, rows: &mut [RowSlot]) {
        self.0.pack_in_place(rows);
    }
}

impl NibbleTile<'_> {
    /// Covers the columns in the widest passes that the registers hold.
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(&mut self, s: S) {
        let Range { start: mut column, end } = self.extent.columns;
        while column < end {
            let vectors = (end - column) / S::LANES;
            column += if const { 4 * (ROWS + 2) <= S::REGISTERS - 2 } && vectors >= 4 {
                self.pass::<S, ROWS, 4>(s, column)
            } else if const { S::LANES < MAX_LANES } || vectors >= 2 {
                self.pass::<S, ROWS, 2>(s, column)
            } else {
                self.pass::<S, ROWS, 1>(s, column)
            };
        }
    }

    /// Computes `VECTORS` vectors of every row from `column`, and returns how many columns that is.
    #[inline(always)]
    fn pass<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        column: usize,
    ) -> usize {
        let columns = VECTORS * S::LANES;
        let NibbleBlock { width, scales, .. } = *self.b;
        let depth = &self.extent.depth;
        let words = depth.start / PER_WORD..depth.end.div_ceil(PER_WORD).min(PANEL / PER_WORD);
        let per_sum = if scales.is_empty() { PANEL } else { PER_SCALE } / PER_WORD;
        let mut accumulate = self.extent.accumulate;
        let mut first = words.start;
        while first < words.end {
            let last = words.end.min((first / per_sum + 1) * per_sum);
            let acc = self.accumulate::<S, ROWS, VECTORS>(s, first..last, column);
            let mut factors = [s.splat(FROM_TOP); VECTORS];
            if !scales.is_empty() {
                let scales: &[i16] = &cast(scales)[first / per_sum * width + column..][..columns];
                for vector in 0..VECTORS {
                    let bits = s.as_ints(s.load(&scales[vector * S::LANES..]));
                    factors[vector] = factors[vector] * s.as_floats(s.shl(bits, 16));
                }
            }
            for row in 0..ROWS {
                let c = &mut self.c[row][column..][..columns];
                for vector in 0..VECTORS {
                    let c = &mut c[vector * S::LANES..];
                    let earlier = if accumulate { s.load_whole(c) } else { s.splat(0.0) };
                    s.store_whole(c, s.mul_add(acc[row][vector], factors[vector], earlier));
                }
            }
            (first, accumulate) = (last, true);
        }
        columns
    }

    /// The products over some rows of `words`, 2^28 times too large.
    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        words: Range<usize>,
        column: usize,
    ) -> [[S::F32; VECTORS]; ROWS] {
        let columns = VECTORS * S::LANES;
        let a = &self.a[..ROWS];
        let row_bytes = columns * size_of::<i32>();
        let ahead = self.prefetch.take(words.len() * row_bytes);
        let mut acc = [[s.splat(0.0); VECTORS]; ROWS];
        for (index, word) in words.enumerate() {
            prefetch_bytes(ahead.wrapping_add(index * row_bytes), row_bytes);
            let b = &self.b.words[word * self.b.width + column..][..columns];
            let mut packed = [s.splat_int(0); VECTORS];
            for vector in 0..VECTORS {
                packed[vector] = s.load_int(&b[vector * S::LANES..]);
            }
            // The top nibble comes first, so that a constant left shift brings up each next one.
            for nibble in (0..PER_WORD).rev() {
                let mut b = [s.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    b[vector] = s.to_float(packed[vector] & s.splat_int(TOP));
                    packed[vector] = s.shl(packed[vector], 4);
                }
                for row in 0..ROWS {
                    let a = s.splat(a[row][word][nibble]);
                    for vector in 0..VECTORS {
                        acc[row][vector] = s.barrier(s.mul_add(a, b[vector], acc[row][vector]));
                    }
                }
            }
        }
        acc
    }
}
