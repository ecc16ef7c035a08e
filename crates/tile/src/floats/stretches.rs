//! One tile times many blocks, in one call.
//!
//! A few rows take a block so quickly that finding, describing and checking each adds a tenth.

use tilewise_dtypes::internal::Format;
use tilewise_simd::{Lane, Simd, outline, with_tier};

use super::kernels::Widening;
use super::{multiply_with_policy, with_widened};
use crate::loops::{Tiles, for_each_stack};
use crate::prefetch::policy::Streamed;
use crate::shape::TILE_ROWS;
use crate::{COLUMN_GROUP, Extent, PANEL, Prefetch, Region, panel_range};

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
    /// `c = a * self`, with the bits of [`Floats::EXACT`](super::Floats::EXACT) on each block in turn. A and
    /// C are `[panel][row][PANEL]`.
    ///
    /// # Panics
    ///
    /// If `rows` are not one tile, an operand is too short, or a stretch is not aligned.
    pub fn multiply(&self, rows: usize, a: &[f32], c: &mut [f32]) {
        assert!((1..=TILE_ROWS).contains(&rows));
        with_widened!(self.format, |T| with_tier!(|s| self.multiply_on::<_, T>(s, rows, a, c)))
    }

    fn multiply_on<S: Simd, T: Lane>(&self, s: S, rows: usize, a: &[f32], c: &mut [f32]) {
        if const { S::IS_MINIMAL } {
            return self.for_each_term::<T>(rows, a, c, |term, shape| {
                term.multiply_any::<S, T>(s, rows, shape)
            });
        }
        for_each_stack!(S, rows, |ROWS, _one| outline!(s, {
            self.for_each_term::<T>(
                ROWS,
                a,
                c,
                #[inline(always)]
                |term, shape| {
                    if shape == [PANEL; 2] {
                        term.multiply_whole::<S, T, ROWS>(s);
                    } else {
                        term.multiply_any::<S, T>(s, ROWS, shape);
                    }
                },
            )
        }));
    }

    /// Calls `each` with every block's product, and the block's shape.
    #[inline(always)]
    fn for_each_term<T>(
        &self,
        rows: usize,
        a: &[f32],
        c: &mut [f32],
        each: impl Fn(Term<'_>, [usize; 2]),
    ) {
        for (index, &stretch) in self.each.iter().enumerate() {
            let following = self.each.get(index + 1).copied().or(self.then).unwrap_or(stretch);
            for within in 0..self.len.div_ceil(PANEL) {
                let len = panel_range(within, self.len).len();
                let (shape, panel_of_a, panel_of_c) = match self.along {
                    Along::Depth => ([len, PANEL], within, index),
                    Along::Width => ([PANEL, len], index, within),
                };
                let start = within * PANEL * PANEL * size_of::<T>();
                let next = if !self.len.is_multiple_of(PANEL) {
                    // A short block ends too soon to prefetch a full one. So each block prefetches
                    // the one at its own place in the next stretch, which has its size.
                    following.as_ptr().wrapping_add(start)
                } else if (within + 1) * PANEL < self.len {
                    stretch.as_ptr().wrapping_add(start + PANEL * PANEL * size_of::<T>())
                } else {
                    following.as_ptr()
                };
                let term = Term {
                    a: &a[panel_of_a * rows * PANEL..],
                    b: &stretch[start..],
                    c: &mut c[panel_of_c * rows * PANEL..],
                    accumulate: panel_of_a > 0,
                    next,
                };
                each(term, shape);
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
    /// Where as much memory as the block's is prefetched.
    next: *const u8,
}

impl<'a> Term<'a> {
    /// With every size a constant, next to nothing is left between the passes.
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

    /// Also aims `prefetch` at the next block.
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
