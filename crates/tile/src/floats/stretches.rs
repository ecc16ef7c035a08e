//! One tile times many blocks, in one call.
//!
//! A few rows take a block so quickly that finding, describing and checking each adds a tenth.

use tilewise_dtypes::internal::Format;
use tilewise_simd::{Lane, Simd, dispatch};

use super::kernels::Widening;
use super::{run_streamed, with_widened};
use crate::fetch::policy::Streamed;
use crate::loops::Tiles;
use crate::shape::Stack;
use crate::{COLUMN_GROUP, Extent, Lookahead, PANEL, Region, STAGING, TILE_ROWS, panel_range};

/// The direction in which the blocks of a stretch follow each other within B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Along {
    /// Each stretch is a panel, whose last block may be short.
    Depth,
    /// Each stretch is 64 rows, whose last block may be narrow. It is padded to whole groups.
    Width,
}

/// A matrix B whose blocks lie end to end in a few stretches of memory.
#[derive(Clone, Copy, Debug)]
pub struct Stretches<'a> {
    /// A float, or `i8`.
    pub format: Format,
    /// The memory of each.
    pub each: &'a [&'a [u8]],
    /// How they make up B.
    pub along: Along,
    /// The rows, or the columns, that each has in that direction.
    pub len: usize,
    /// The stretch that is read after the last.
    pub then: Option<&'a [u8]>,
}

impl Stretches<'_> {
    /// `c = a * self`, with the bits of [`multiply`](super::multiply) on each block in turn. A and
    /// C are `[panel][row][PANEL]`.
    ///
    /// # Panics
    ///
    /// If `rows` are not one tile, an operand is too short, or a stretch is not aligned.
    pub fn multiply(&self, rows: usize, a: &[f32], c: &mut [f32]) {
        with_widened!(self.format, |T| match rows {
            1 => dispatch!(|s| self.multiply_tile::<_, T, 1>(s, a, c)),
            2 => dispatch!(|s| self.multiply_tile::<_, T, 2>(s, a, c)),
            3 => dispatch!(|s| self.multiply_tile::<_, T, 3>(s, a, c)),
            4 => dispatch!(|s| self.multiply_tile::<_, T, 4>(s, a, c)),
            5 => dispatch!(|s| self.multiply_tile::<_, T, 5>(s, a, c)),
            6 => dispatch!(|s| self.multiply_tile::<_, T, 6>(s, a, c)),
            _ => panic!("{rows} rows are not one tile"),
        })
    }

    #[inline(always)]
    fn multiply_tile<S: Simd, T: Lane, const ROWS: usize>(&self, s: S, a: &[f32], c: &mut [f32]) {
        for (index, &stretch) in self.each.iter().enumerate() {
            let following = self.each.get(index + 1).copied().or(self.then).unwrap_or(stretch);
            for within in 0..self.len.div_ceil(PANEL) {
                let len = panel_range(within, self.len).len();
                let (shape, panel_of_a, panel_of_c) = match self.along {
                    Along::Depth => ([len, PANEL], within, index),
                    Along::Width => ([PANEL, len], index, within),
                };
                let start = within * STAGING * size_of::<T>();
                let next = if !self.len.is_multiple_of(PANEL) {
                    // A small block has no time to fetch a whole one, so each fetches its like.
                    following.as_ptr().wrapping_add(start)
                } else if (within + 1) * PANEL < self.len {
                    stretch.as_ptr().wrapping_add(start + STAGING * size_of::<T>())
                } else {
                    following.as_ptr()
                };
                let term = Term {
                    a: &a[panel_of_a * ROWS * PANEL..],
                    b: &stretch[start..],
                    c: &mut c[panel_of_c * ROWS * PANEL..],
                    accumulate: panel_of_a > 0,
                    next,
                };
                if len == PANEL {
                    term.multiply_whole::<S, T, ROWS>(s);
                } else {
                    term.multiply_ragged::<T>(ROWS, shape);
                }
            }
        }
    }
}

/// One block's product. Each operand starts at its corner.
struct Term<'a> {
    a: &'a [f32],
    b: &'a [u8],
    c: &'a mut [f32],
    accumulate: bool,
    /// Where as much memory as the block's is fetched.
    next: *const u8,
}

impl<'a> Term<'a> {
    /// With every size a constant, next to nothing is left between the passes.
    #[inline(always)]
    fn multiply_whole<S: Simd, T: Lane, const ROWS: usize>(self, s: S) {
        let ahead = &mut Lookahead::none();
        let (mut tiles, b) = self.checked::<T>(ROWS, [PANEL; 2], ahead);
        // SAFETY: `checked` found one tile of `ROWS`, and a block of that shape.
        unsafe { tiles.stack_of::<S, _, Streamed, ROWS>(s, b, 1) };
    }

    #[inline(never)]
    fn multiply_ragged<T: Lane>(self, rows: usize, shape: [usize; 2]) {
        assert!(rows <= TILE_ROWS);
        let ahead = &mut Lookahead::none();
        let (mut tiles, b) = self.checked::<T>(rows, shape, ahead);
        // SAFETY: `checked` found those rows and a block of that shape, and they are one tile.
        unsafe { run_streamed(&mut tiles, b, Stack { height: rows, tiles: 1 }) };
    }

    /// Also aims `ahead` at the next block.
    #[inline(always)]
    fn checked<T>(
        self,
        rows: usize,
        [depth, columns]: [usize; 2],
        ahead: &'a mut Lookahead,
    ) -> (Tiles<'a, f32, f32>, Widening<T>) {
        let width = columns.next_multiple_of(COLUMN_GROUP);
        let bytes = depth * width * size_of::<T>();
        let start = self.b.as_ptr().cast::<T>();
        assert!(self.b.len() >= bytes && start.is_aligned());
        *ahead = Lookahead::new(Region::span(self.next, bytes), 1);
        let extent = Extent::whole(rows, [depth, columns], self.accumulate);
        let tiles = Tiles::new(&extent, self.a, [depth, width], self.c, [PANEL; 2], ahead);
        (tiles, Widening { start, stride: width })
    }
}
