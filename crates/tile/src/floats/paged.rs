//! One register tile times all the blocks of several cache pages, in one call. This is the inner
//! loop of decoding.
//!
//! With so few rows a block takes very little time, so looking up and checking each block in a call
//! of its own would add a tenth.

use tilewise_dtypes::internal::Format;
use tilewise_simd::{Lane, Simd, outline, with_tier};

use super::kernels::Widening;
use super::{multiply_with_policy, with_widened};
use crate::loops::{Tiles, for_each_tile_height};
use crate::prefetch::policy::Streamed;
use crate::shape::TILE_ROWS;
use crate::{COLUMN_GROUP, Extent, PANEL, Prefetch, Region, panel_range};

/// The direction within B in which the blocks of one page follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Along {
    /// Each page is a panel of B, as for keys. Its last block may have fewer than 64 rows.
    Depth,
    /// Each page is 64 rows of B, as for values. Its last block may be narrow, and is padded to
    /// whole column groups.
    Width,
}

/// A matrix B that is stored in several pages. Within a page, the blocks are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct PagedB<'a> {
    /// A float, or `i8`.
    pub format: Format,
    /// The bytes of each page.
    pub pages: &'a [&'a [u8]],
    /// How they make up B.
    pub along: Along,
    /// The rows or columns that each page has in that direction: the head size.
    pub len: usize,
    /// The page that will be read after the last one, and so is prefetched.
    pub then: Option<&'a [u8]>,
}

impl PagedB<'_> {
    /// `c = a * self`, with the bits of [`Floats::EXACT`](super::Floats::EXACT) on each block in turn. A and
    /// C are `[panel][row][PANEL]`.
    ///
    /// # Panics
    ///
    /// If `rows` are more than one tile, an operand is too short, or a page is not aligned.
    pub fn multiply(&self, rows: usize, a: &[f32], c: &mut [f32]) {
        assert!((1..=TILE_ROWS).contains(&rows));
        with_widened!(self.format, |T| with_tier!(|s| self.multiply_on::<_, T>(s, rows, a, c)))
    }

    fn multiply_on<S: Simd, T: Lane>(&self, s: S, rows: usize, a: &[f32], c: &mut [f32]) {
        if const { S::IS_MINIMAL } {
            return self.for_each_block::<T>(rows, a, c, |product, shape| {
                product.multiply_any::<S, T>(s, rows, shape)
            });
        }
        for_each_tile_height!(S, rows, |ROWS, _one| outline!(s, {
            self.for_each_block::<T>(
                ROWS,
                a,
                c,
                #[inline(always)]
                |product, shape| {
                    if shape == [PANEL; 2] {
                        product.multiply_whole::<S, T, ROWS>(s);
                    } else {
                        product.multiply_any::<S, T>(s, ROWS, shape);
                    }
                },
            )
        }));
    }

    /// Calls `each` with every block's product, and the block's shape.
    #[inline(always)]
    fn for_each_block<T>(
        &self,
        rows: usize,
        a: &[f32],
        c: &mut [f32],
        each: impl Fn(BlockProduct<'_>, [usize; 2]),
    ) {
        for (index, &page) in self.pages.iter().enumerate() {
            let following = self.pages.get(index + 1).copied().or(self.then).unwrap_or(page);
            for within in 0..self.len.div_ceil(PANEL) {
                let len = panel_range(within, self.len).len();
                let (shape, panel_of_a, panel_of_c) = match self.along {
                    Along::Depth => ([len, PANEL], within, index),
                    Along::Width => ([PANEL, len], index, within),
                };
                let start = within * PANEL * PANEL * size_of::<T>();
                let next = if !self.len.is_multiple_of(PANEL) {
                    // The last block is short, and ends too soon to prefetch a full one. So each
                    // block prefetches the block at the same offset of the next page, which has the
                    // same size.
                    following.as_ptr().wrapping_add(start)
                } else if (within + 1) * PANEL < self.len {
                    page.as_ptr().wrapping_add(start + PANEL * PANEL * size_of::<T>())
                } else {
                    following.as_ptr()
                };
                let product = BlockProduct {
                    a: &a[panel_of_a * rows * PANEL..],
                    b: &page[start..],
                    c: &mut c[panel_of_c * rows * PANEL..],
                    accumulate: panel_of_a > 0,
                    next,
                };
                each(product, shape);
            }
        }
    }
}

/// One block's product. Each operand starts at its corner.
struct BlockProduct<'a> {
    a: &'a [f32],
    b: &'a [u8],
    c: &'a mut [f32],
    accumulate: bool,
    /// The start of the memory to prefetch, which is as long as the block.
    next: *const u8,
}

impl<'a> BlockProduct<'a> {
    /// The fast path for a full block. Every size is a constant, so almost no code is left between
    /// the passes.
    #[inline(always)]
    fn multiply_whole<S: Simd, T: Lane, const ROWS: usize>(self, s: S) {
        let prefetch = &mut Prefetch::none();
        let (mut tiles, b) = self.checked::<T>(ROWS, [PANEL; 2], prefetch);
        // SAFETY: `checked` found a block of that shape.
        unsafe { tiles.run::<S, _, Streamed<true>, ROWS>(s, b, 1) };
    }

    #[inline(never)]
    fn multiply_any<S: Simd, T: Lane>(self, s: S, rows: usize, shape: [usize; 2]) {
        let prefetch = &mut Prefetch::none();
        let (mut tiles, b) = self.checked::<T>(rows, shape, prefetch);
        // SAFETY: `checked` found a block of that shape.
        unsafe { multiply_with_policy::<_, _, Streamed>(s, &mut tiles, b, rows) };
    }

    /// Checks the operands against the shape, and points `prefetch` at the next block.
    #[inline(always)]
    fn checked<T>(
        self,
        rows: usize,
        [depth, columns]: [usize; 2],
        prefetch: &'a mut Prefetch,
    ) -> (Tiles<'a, f32, f32>, Widening<T>) {
        let width = columns.next_multiple_of(COLUMN_GROUP);
        let bytes = depth * width * size_of::<T>();
        let start = self.b.as_ptr().cast::<T>();
        assert!(self.b.len() >= bytes && start.is_aligned());
        *prefetch = Prefetch::new(Region::span(self.next, bytes), 1);
        let extent = Extent::whole(rows, [depth, columns], self.accumulate);
        let tiles = Tiles::new(&extent, self.a, [depth, width], self.c, [PANEL; 2], prefetch);
        (tiles, Widening { start, stride: width })
    }
}
