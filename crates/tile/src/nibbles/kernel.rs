//! Floats times nibbles, which are widened in the loop.

use std::ops::Range;

use tilewise_dtypes::bf16;
use tilewise_dtypes::internal::{bytes, cast};
use tilewise_simd::{LINE, MAX_LANES, Simd, dispatch, prefetch};

use super::{PER_SCALE, PER_WORD};
use crate::{Extent, PANEL, row_tiles};

/// A nibble is widened where it stands at the top of its word, which saves shifting it back down.
const TOP: i32 = 0xF << 28;
const FROM_TOP: f32 = 1.0 / (1 << 28) as f32;

/// A row of A, as what each row of words multiplies.
type RowOfA = [[f32; PER_WORD]; PANEL / PER_WORD];

/// At most 64 x 64 nibbles.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// `[depth / 8][width]`.
    pub words: &'a [i32],
    /// A multiple of [`COLUMN_GROUP`](crate::COLUMN_GROUP).
    pub width: usize,
    /// `[depth / 32][width]`, or none.
    pub scales: &'a [bf16],
}

/// The rows of A and C in one tile, and what to do with them.
struct Tile<'a, 'b> {
    a: &'a [RowOfA],
    b: &'a Block<'a>,
    c: &'a mut [[f32; PANEL]],
    extent: &'a Extent,
    ahead: &'a mut &'b [u8],
}

impl<'a> Block<'a> {
    /// The depth and the width.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        [self.words.len() / self.width * PER_WORD, self.width]
    }

    /// Fetches the scales, and returns the words for [`multiply`](Self::multiply) to fetch.
    #[inline]
    pub fn announce(&self) -> &'a [u8] {
        bytes(self.scales).chunks(LINE).for_each(|line| prefetch(line.as_ptr()));
        bytes(self.words)
    }

    /// As [`floats::multiply`](crate::floats::multiply), fetching from the front of `ahead` as many
    /// bytes as it reads. The extent's depth grows to whole words.
    pub fn multiply(&self, extent: &Extent, a: &[f32], c: &mut [f32], ahead: &mut &[u8]) {
        let a = &a.as_chunks().0.as_chunks().0[extent.rows.clone()];
        let c = &mut c.as_chunks_mut().0[extent.rows.clone()];
        for rows in row_tiles(a.len()) {
            let tile = &mut Tile { a: &a[rows.clone()], b: self, c: &mut c[rows], extent, ahead };
            match tile.a.len() {
                1 => dispatch!(|s| tile.run::<_, 1>(s)),
                2 => dispatch!(|s| tile.run::<_, 2>(s)),
                3 => dispatch!(|s| tile.run::<_, 3>(s)),
                4 => dispatch!(|s| tile.run::<_, 4>(s)),
                5 => dispatch!(|s| tile.run::<_, 5>(s)),
                _ => dispatch!(|s| tile.run::<_, 6>(s)),
            }
        }
    }
}

impl Tile<'_, '_> {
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
        let Block { width, scales, .. } = *self.b;
        let depth = &self.extent.depth;
        let words = depth.start / PER_WORD..depth.end.div_ceil(PER_WORD).min(PANEL / PER_WORD);
        let per_sum = if scales.is_empty() { PANEL } else { PER_SCALE } / PER_WORD;
        let mut accumulate = self.extent.accumulate;
        let mut first = words.start;
        while first < words.end {
            let last = words.end.min((first / per_sum + 1) * per_sum);
            let sums = self.sums::<S, ROWS, VECTORS>(s, first..last, column);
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
                    let earlier = if accumulate { s.load(c) } else { s.splat(0.0) };
                    s.store(c, s.mul_add(sums[row][vector], factors[vector], earlier));
                }
            }
            (first, accumulate) = (last, true);
        }
        columns
    }

    /// The products over some rows of `words`, 2^28 times too large.
    #[inline(always)]
    fn sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        words: Range<usize>,
        column: usize,
    ) -> [[S::F32; VECTORS]; ROWS] {
        let columns = VECTORS * S::LANES;
        let a = &self.a[..ROWS];
        let fetched = self.ahead.as_ptr();
        let pace = columns * size_of::<i32>();
        *self.ahead = self.ahead.get(words.len() * pace..).unwrap_or(&self.ahead[..0]);
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for (index, word) in words.enumerate() {
            for line in (0..pace).step_by(LINE) {
                prefetch(fetched.wrapping_add(index * pace + line));
            }
            let b = &self.b.words[word * self.b.width + column..][..columns];
            let mut packed = [s.splat_int(0); VECTORS];
            for vector in 0..VECTORS {
                packed[vector] = s.load_int(&b[vector * S::LANES..]);
            }
            // From the top nibble down, so that one shift by a constant serves each in turn.
            for nibble in (0..PER_WORD).rev() {
                let mut b = [s.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    b[vector] = s.to_float(packed[vector] & s.splat_int(TOP));
                    packed[vector] = s.shl(packed[vector], 4);
                }
                for row in 0..ROWS {
                    let a = s.splat(a[row][word][nibble]);
                    for vector in 0..VECTORS {
                        sums[row][vector] = s.settle(s.mul_add(a, b[vector], sums[row][vector]));
                    }
                }
            }
        }
        sums
    }
}
