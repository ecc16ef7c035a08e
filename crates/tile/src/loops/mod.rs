//! The loops of the register tile, for any kernel.
//!
//! ```text
//! for each tile, of up to six rows
//!     for each pass, of as many vectors as the registers hold
//!         for each row of B, four to an iteration
//!             sums[row][vector] += a[row] * b[vector]
//! ```

mod cursor;
mod output;

use std::marker::PhantomData;

use cursor::Cursor;
use output::Output;
use tilewise_simd::{MAX_LANES, Simd};

use crate::fetch::{Lookahead, NextTile, Policy};
use crate::kernel::{Kernel, Sum};
use crate::shape::{COLUMN_GROUP, Extent, PANEL, Stack, TILE_ROWS, UNROLL};

/// Expands `body` for each row of B in an iteration. The compiler would leave this loop rolled.
macro_rules! unrolled {
    (|$index:ident| $body:block) => {
        unrolled!([0, 1, 2, 3], |$index| $body)
    };
    ([$($row:literal),+], |$index:ident| $body:block) => {
        const { assert!([$($row),+].len() == UNROLL) };
        $({
            let $index: usize = $row;
            $body
        })+
    };
}

// It uses the macro above.
pub(crate) mod row;

/// The rows that a staggered pass finishes and stores together.
const STAGGER: usize = 2;
const _: () = assert!(STAGGER * UNROLL >= TILE_ROWS);

/// The rows of A and C that are still to do, checked against an extent.
pub(crate) struct Tiles<'a, A, C> {
    a: *const A,
    a_stride: usize,
    c: *mut C,
    c_stride: usize,
    depth: usize,
    /// The columns that are asked for, and those that may be touched, in whole groups.
    wanted: usize,
    width: usize,
    accumulate: bool,
    pub(crate) ahead: &'a mut Lookahead,
    borrow: PhantomData<(&'a [A], &'a mut [C])>,
}

impl<'a, A: Copy, C: Sum> Tiles<'a, A, C> {
    /// Panics if A, C or the shape of B is too small for `extent`, or its columns start within a group.
    #[inline(always)]
    pub(crate) fn new(
        extent: &Extent,
        a: &'a [A],
        b_shape: [usize; 2],
        c: &'a mut [C],
        [a_stride, c_stride]: [usize; 2],
        ahead: &'a mut Lookahead,
    ) -> Self {
        let Extent { rows, depth, columns, accumulate } = extent;
        assert!(rows.start < rows.end && u32::try_from(rows.end).is_ok());
        assert!(depth.start <= depth.end && depth.end <= b_shape[0]);
        assert!(columns.start <= columns.end && columns.start.is_multiple_of(COLUMN_GROUP));
        assert!(columns.end <= b_shape[1] - b_shape[1] % COLUMN_GROUP);
        let padded_end = columns.end.next_multiple_of(COLUMN_GROUP);
        let last_row = |stride: usize| (rows.end - 1).saturating_mul(stride);
        assert!(a[last_row(a_stride)..].len() >= depth.end);
        assert!(c[last_row(c_stride)..].len() >= padded_end);
        Self {
            a: a.as_ptr().wrapping_add(rows.start * a_stride + depth.start),
            a_stride,
            c: c.as_mut_ptr().wrapping_add(rows.start * c_stride + columns.start),
            c_stride,
            depth: depth.len(),
            wanted: columns.len(),
            width: padded_end - columns.start,
            accumulate: *accumulate,
            ahead,
            borrow: PhantomData,
        }
    }

    /// Computes the next tiles.
    ///
    /// # Safety
    ///
    /// - The extent has that many rows left, and the height is from 1 to 6.
    /// - `b` is at the extent's corner, in a block of the shape that `new` was given.
    /// - Both strides are [`PANEL`], unless the policy says that they vary.
    #[inline(always)]
    pub(crate) unsafe fn stack<S: Simd, K: Kernel<S, A = A, Sum = C>, P: Policy>(
        &mut self,
        s: S,
        b: K,
        Stack { height, tiles }: Stack,
    ) {
        // SAFETY: the caller vouches for all of it, and each arm has its own height.
        unsafe {
            match height {
                1 => self.stack_of::<S, K, P, 1>(s, b, tiles),
                2 => self.stack_of::<S, K, P, 2>(s, b, tiles),
                3 => self.stack_of::<S, K, P, 3>(s, b, tiles),
                4 => self.stack_of::<S, K, P, 4>(s, b, tiles),
                5 => self.stack_of::<S, K, P, 5>(s, b, tiles),
                _ => self.stack_of::<S, K, P, 6>(s, b, tiles),
            }
        }
    }

    /// Covers each tile's width in the widest passes that the registers hold.
    ///
    /// # Safety
    ///
    /// As [`stack`](Self::stack).
    #[inline(always)]
    pub(crate) unsafe fn stack_of<S, K, P, const ROWS: usize>(&mut self, s: S, b: K, tiles: usize)
    where
        S: Simd,
        K: Kernel<S, A = A, Sum = C>,
        P: Policy,
    {
        for _ in 0..tiles {
            let mut column = 0;
            while column < self.wanted {
                let vectors = (self.wanted - column).div_ceil(S::LANES);
                // SAFETY: the caller vouches for this tile's rows, and for `b`.
                column += unsafe {
                    if const { ROWS == 1 && S::LANES < MAX_LANES } && vectors >= 8 {
                        self.pass::<S, K, P, ROWS, 8>(s, b, column)
                    } else if const { ROWS + K::NEEDS_TEMPORARY as usize <= 3 || S::REGISTERS >= 32 }
                        && vectors >= 4
                    {
                        self.pass::<S, K, P, ROWS, 4>(s, b, column)
                    } else if const { S::LANES == MAX_LANES } && vectors == 3 {
                        self.pass::<S, K, P, ROWS, 3>(s, b, column)
                    } else if const { S::LANES < MAX_LANES / 2 } || vectors >= 2 {
                        self.pass::<S, K, P, ROWS, 2>(s, b, column)
                    } else {
                        self.pass::<S, K, P, ROWS, 1>(s, b, column)
                    }
                };
            }
            self.a = self.a.wrapping_add(ROWS.wrapping_mul(self.a_stride));
            self.c = self.c.wrapping_add(ROWS.wrapping_mul(self.c_stride));
        }
    }

    /// Computes `VECTORS` vectors of every row from `column`, and returns how many columns that is.
    ///
    /// # Safety
    ///
    /// As [`stack`](Self::stack), for one tile.
    #[inline(always)]
    unsafe fn pass<S, K, P, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        b: K,
        column: usize,
    ) -> usize
    where
        S: Simd,
        K: Kernel<S, A = A, Sum = C>,
        P: Policy,
    {
        let columns = VECTORS * S::LANES;
        assert!(column + columns <= self.width);
        // Constant strides save the loop registers and additions.
        let [a_stride, c_stride] =
            if P::STRIDES_VARY { [self.a_stride, self.c_stride] } else { [PANEL; 2] };
        let mut cursor = Cursor { a: self.a, a_stride, b: b.moved(0, column) };
        let mut next_block =
            self.ahead.for_pass::<P, K::B>([self.depth, self.width], columns, self.c.cast());
        let mut next_tile =
            NextTile::<P>::new([self.a.cast(), self.c.cast()], ROWS, column..column + columns);

        let mut sums = [[C::zero(s); VECTORS]; ROWS];
        let is_staggered = const { VECTORS > 1 && staggers::<S, K>(ROWS) } && self.depth >= UNROLL;
        let depth = if is_staggered { self.depth - UNROLL } else { self.depth };
        let iterations = depth / UNROLL;
        for _ in 0..iterations {
            let mut a = [s.splat(0.0); ROWS];
            if const { K::TAKES_A_LANE } {
                // SAFETY: a whole iteration of the depth is left.
                a = unsafe { cursor.iteration_of_a(s) };
            }
            unrolled!(|index| {
                next_block.fetch(index);
                next_tile.fetch(index);
                // SAFETY: the loops take `depth` rows of B, and the assertion covers the columns.
                unsafe {
                    if const { K::TAKES_A_LANE } {
                        cursor.add_by_lane(s, &a, index, &mut sums)
                    } else {
                        cursor.add_to(s, &mut sums, 0..ROWS)
                    }
                };
            });
            next_block.advance();
            next_tile.advance();
        }
        for _ in iterations * UNROLL..depth {
            // SAFETY: as above.
            unsafe { cursor.add_to(s, &mut sums, 0..ROWS) };
        }

        let start = self.c.wrapping_add(column);
        let output = Output { start, stride: c_stride, accumulate: self.accumulate };
        if !is_staggered {
            // SAFETY: the caller vouches for the rows, and the assertion covers the columns.
            unsafe { output.store(s, sums, 0..ROWS) };
            return columns;
        }
        // The last iteration takes a few rows of A at a time, and stores them while the next multiply.
        unrolled!(|index| {
            next_block.fetch(index);
            next_tile.fetch(index);
            let rows = ROWS.min(index * STAGGER)..ROWS.min((index + 1) * STAGGER);
            let mut cursor = cursor;
            // SAFETY: one iteration of the depth is left, and the rest is as above.
            unsafe {
                unrolled!(|_index| { cursor.add_to(s, &mut sums, rows.clone()) });
                output.store(s, sums, rows);
            }
        });
        columns
    }
}

/// Whether a pass gains from storing its rows [`STAGGER`] at a time. On AVX2, ten or twelve stores
/// in a burst stall Zen 3 for about 25 cycles, which is a sixteenth of the pass.
const fn staggers<S: Simd, K: Kernel<S>>(rows: usize) -> bool {
    K::LOAD_IS_CHEAP && S::LANES == MAX_LANES / 2 && rows > 2 * STAGGER
}
