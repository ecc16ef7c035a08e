//! The loops of the register tile, for any [`Kernel`].
//!
//! ```text
//! for each tile, of up to six rows
//!     for each pass, of as many vectors as the registers hold
//!         for each row of B, four to an iteration
//!             acc[row][vector] += a[row] * b[vector]
//! ```

mod cursor;
mod kernel;

use std::marker::PhantomData;
use std::ops::Range;

use cursor::Cursor;
pub(crate) use kernel::{Accumulator, Kernel, Position, Vector};
use tilewise_simd::{MAX_LANES, Simd};

use crate::prefetch::{NextTile, Policy, Prefetch};
use crate::shape::{COLUMN_GROUP, Extent, PANEL, TILE_ROWS, UNROLL};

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

/// Cuts `rows` into tiles, and evaluates `body` once for each tile height, with the constant `ROWS`
/// set to that height and `count` to the number of such tiles. For example, 16 rows are one tile of
/// 6 and two of 5. To build quickly, the portable tier on x86 has only heights of 1 and 2.
macro_rules! for_each_tile_height {
    ($S:ty, $rows:expr, |$ROWS:ident, $count:ident| $body:expr) => {
        for $crate::shape::TileRun { height, tiles: $count } in
            $crate::shape::TileRun::covering($rows, if <$S>::IS_MINIMAL { 2 } else { $crate::shape::TILE_ROWS })
        {
            $crate::loops::for_each_tile_height!($S, height, $count, $ROWS, $body; 1 2 3 4 5 6)
        }
    };
    ($S:ty, $height:ident, $count:ident, $ROWS:ident, $body:expr; $($rows:literal)+) => {
        match $height {
            $($rows if const { $rows <= 2 || !<$S>::IS_MINIMAL } && $count > 0 => {
                const $ROWS: usize = $rows;
                $body
            })+
            _ => {}
        }
    };
}
pub(crate) use for_each_tile_height;

/// A staggered pass finishes and stores this many rows at a time. See [`staggers`].
const STAGGER: usize = 2;
const _: () = assert!(STAGGER * UNROLL >= TILE_ROWS);

/// The rows of A and C that are still to be computed. [`new`](Self::new) checks their bounds once,
/// so that the loops need no checks.
pub(crate) struct Tiles<'a, A, C> {
    a: *const A,
    a_stride: usize,
    c: *mut C,
    c_stride: usize,
    rows: usize,
    depth: usize,
    /// The columns that the extent asks for, and the same rounded up to whole column groups.
    wanted: usize,
    width: usize,
    accumulate: bool,
    pub(crate) prefetch: &'a mut Prefetch,
    borrow: PhantomData<(&'a [A], &'a mut [C])>,
}

impl<'a, A: Copy, C: Accumulator> Tiles<'a, A, C> {
    /// Panics if A, C or the shape of B is too small for `extent`, or its columns start within a group.
    #[inline(always)]
    pub(crate) fn new(
        extent: &Extent,
        a: &'a [A],
        b_shape: [usize; 2],
        c: &'a mut [C],
        [a_stride, c_stride]: [usize; 2],
        prefetch: &'a mut Prefetch,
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
            rows: rows.len(),
            depth: depth.len(),
            wanted: columns.len(),
            width: padded_end - columns.start,
            accumulate: *accumulate,
            prefetch,
            borrow: PhantomData,
        }
    }

    /// Computes the next `count` tiles of `ROWS`, each in the widest passes that the registers hold.
    /// Panics if too few rows are left, or if the policy does not suit the strides or the width.
    ///
    /// # Safety
    ///
    /// `b` is at the extent's corner, in a block of the shape that `new` was given.
    #[inline(always)]
    pub(crate) unsafe fn run<S, K, P, const ROWS: usize>(&mut self, s: S, b: K, count: usize)
    where
        S: Simd,
        K: Kernel<S, A = A, Accumulator = C>,
        P: Policy,
    {
        assert!(count <= self.rows / ROWS);
        assert!(P::STRIDES_VARY || [self.a_stride, self.c_stride] == [PANEL; 2]);
        self.rows -= count * ROWS;
        for _ in 0..count {
            let mut column = 0;
            while column < self.wanted {
                let vectors = (self.wanted - column).div_ceil(S::LANES);
                macro_rules! widest_of {
                    ($($width:literal)+) => {
                        $(if const { passes::<S, K, P>(ROWS) >> $width & 1 == 1 }
                            && (const { passes::<S, K, P>(ROWS).trailing_zeros() == $width } || vectors >= $width)
                        {
                            // SAFETY: the assertions above check the rows and the strides, and `b`
                            // is at the extent's corner by this method's safety condition.
                            unsafe { self.pass::<S, K, P, ROWS, $width>(s, b, column) };
                            column += $width * S::LANES;
                            continue;
                        })+
                    };
                }
                widest_of!(8 4 3 2 1);
            }
            self.a = self.a.wrapping_add(ROWS.wrapping_mul(self.a_stride));
            self.c = self.c.wrapping_add(ROWS.wrapping_mul(self.c_stride));
        }
    }

    /// Computes `VECTORS` vectors of every row of the next tile, from `column`.
    ///
    /// # Safety
    ///
    /// As [`run`](Self::run), which has also checked the rows and the strides.
    #[inline(always)]
    unsafe fn pass<S, K, P, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        b: K,
        column: usize,
    ) where
        S: Simd,
        K: Kernel<S, A = A, Accumulator = C>,
        P: Policy,
    {
        let columns = VECTORS * S::LANES;
        assert!(column + columns <= self.width);
        // Constant strides save the loop registers and additions.
        let [a_stride, c_stride] =
            if P::STRIDES_VARY { [self.a_stride, self.c_stride] } else { [PANEL; 2] };
        let mut cursor = Cursor { a: self.a, a_stride, b: b.moved(0, column) };
        let mut next_block =
            self.prefetch.for_pass::<P, K::B>([self.depth, self.width], columns, self.c.cast());
        let mut next_tile =
            NextTile::<P>::new([self.a.cast(), self.c.cast()], ROWS, column..column + columns);

        let mut acc = [[C::zero(s); VECTORS]; ROWS];
        let is_staggered = const { staggers::<S, K>(ROWS, VECTORS) } && self.depth >= UNROLL;
        let depth = if is_staggered { self.depth - UNROLL } else { self.depth };
        for _ in 0..depth / UNROLL {
            let mut a = [s.splat(0.0); ROWS];
            if const { K::TAKES_A_LANE } {
                // SAFETY: the loop runs `depth / UNROLL` times, so four columns of A are left.
                a = unsafe { cursor.iteration_of_a(s) };
            }
            unrolled!(|index| {
                next_block.prefetch(index);
                next_tile.prefetch(index);
                // SAFETY: the loops take `depth` rows of B, and the assertion covers the columns.
                unsafe {
                    if const { K::TAKES_A_LANE } {
                        cursor.add_by_lane(s, &a, index, &mut acc)
                    } else {
                        cursor.add_to(s, &mut acc, 0..ROWS)
                    }
                };
            });
            next_block.advance();
            next_tile.advance();
        }
        for _ in 0..depth % UNROLL {
            // SAFETY: these are the last rows of the depth that `new` checked, and the assertion
            // covers the columns.
            unsafe { cursor.add_to(s, &mut acc, 0..ROWS) };
        }

        let output = PassOutput {
            start: self.c.wrapping_add(column),
            stride: c_stride,
            accumulate: self.accumulate,
        };
        if const { staggers::<S, K>(ROWS, VECTORS) } && is_staggered {
            // The last iteration takes a few rows of A at a time, and stores them while the next multiply.
            unrolled!(|index| {
                next_block.prefetch(index);
                next_tile.prefetch(index);
                let rows = ROWS.min(index * STAGGER)..ROWS.min((index + 1) * STAGGER);
                let mut cursor = cursor;
                // SAFETY: `depth` left out the last four rows of B for this. `run` checked the rows
                // of A and C, and the assertion covers the columns.
                unsafe {
                    unrolled!(|_index| { cursor.add_to(s, &mut acc, rows.clone()) });
                    output.store::<S, ROWS, VECTORS>(acc, rows);
                }
            });
        } else {
            // SAFETY: `run` checked the rows, and the assertion covers the columns.
            unsafe { output.store::<S, ROWS, VECTORS>(acc, 0..ROWS) };
        }
    }
}

/// The passes that are compiled for a tile: bit `n` is set if one has `n` vectors. Each costs build
/// time, so narrow ones exist only where they gain. The narrowest divides a column group.
const fn passes<S: Simd, K: Kernel<S>, P: Policy>(rows: usize) -> u32 {
    let fits_four = rows + K::NEEDS_TEMPORARY as usize <= 3 || S::REGISTERS >= 32;
    let widest = if fits_four { 1 << 4 } else { 1 << 2 };
    // A multiply-add has a latency of 4 cycles on each of 2 ports, so one row needs 8 independent
    // accumulators to keep them busy.
    let for_one_row = if rows == 1 && S::LANES < MAX_LANES { 1 << 8 } else { 0 };
    let all: u32 = match S::LANES {
        MAX_LANES => 0b1_1110,
        8 => for_one_row | widest | 0b110,
        _ if S::REGISTERS >= 32 => for_one_row | widest | 0b100,
        _ => widest,
    };
    if P::IS_FULL_WIDTH { 1 << all.ilog2() } else { all }
}

/// Whether a pass gains from storing its rows [`STAGGER`] at a time. On AVX2, ten or twelve stores
/// in a burst stall Zen 3 for about 25 cycles, which is a sixteenth of the pass.
const fn staggers<S: Simd, K: Kernel<S>>(rows: usize, vectors: usize) -> bool {
    K::LOAD_IS_CHEAP && S::LANES == MAX_LANES / 2 && rows > 2 * STAGGER && vectors > 1
}

/// The part of C that one pass computes.
#[derive(Clone, Copy)]
struct PassOutput<C> {
    start: *mut C,
    stride: usize,
    accumulate: bool,
}

impl<C: Accumulator> PassOutput<C> {
    /// Writes some `rows` of the accumulators, or adds them to what is there.
    ///
    /// # Safety
    ///
    /// C has those rows from the start, of `VECTORS` vectors each.
    #[inline(always)]
    unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        mut acc: [[C::Vector<S>; VECTORS]; ROWS],
        rows: Range<usize>,
    ) {
        let start = self.start.cast::<C::Vector<S>>();
        let stride = self.stride.wrapping_mul(size_of::<C>());
        // SAFETY: C has these rows and vectors, by this method's safety condition, and an
        // accumulator is valid for any bits.
        unsafe {
            if self.accumulate {
                for row in rows.clone() {
                    let start = start.byte_add(row * stride);
                    for vector in 0..VECTORS {
                        acc[row][vector] = acc[row][vector] + start.add(vector).read_unaligned();
                    }
                }
            }
            for row in rows {
                start.byte_add(row * stride).cast::<[_; VECTORS]>().write_unaligned(acc[row]);
            }
        }
    }
}
