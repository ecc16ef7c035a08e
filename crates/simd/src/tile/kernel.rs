//! The loops of the register tile, for each height, width and kind of B.

use std::marker::PhantomData;
use std::slice;

use super::kinds::{BytePairs, InPlace, Kept, Kind, Pairs, Resident, Tall, Unpacked};
use super::lookahead::NextTile;
use super::panel::Rows;
use super::{Lookahead, PANEL, TILE_ROWS, UNROLL};
use crate::{Format, LINE, MAX_LANES, Simd, dispatch, with_float};

/// Where the rows of A and C are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Residence {
    /// Packed, and few enough for the first-level cache.
    Near,
    /// Packed, and further away.
    Far,
    /// Where the caller has them.
    Unpacked,
}

/// Operands with `depth` aligned rows of `width` in B, and rows that long in A and C. `a` and `c`
/// move down as tiles are done. Their strides are [`PANEL`], unless they are unpacked, and then B is staged.
pub(super) struct Checked<'a> {
    pub(super) depth: usize,
    pub(super) width: usize,
    pub(super) accumulate: bool,
    pub(super) rows: Residence,
    pub(super) a: *const f32,
    pub(super) a_stride: usize,
    pub(super) b: Rows,
    pub(super) c: *mut f32,
    pub(super) c_stride: usize,
    pub(super) ahead: &'a mut Lookahead,
}

/// Evaluates `body` with `T` naming the lane type of a format that tiles widen.
macro_rules! with_widened {
    ($format:expr, |$T:ident| $body:expr) => {
        if $format == Format::I8 {
            type $T = i8;
            $body
        } else {
            with_float!($format, |$T| $body)
        }
    };
}

/// Expands `body` for each step of a turn. The compiler would leave a loop this long rolled.
macro_rules! unrolled {
    (|$index:ident| $body:block) => {
        unrolled!([0, 1, 2, 3], |$index| $body)
    };
    ([$($step:literal),+], |$index:ident| $body:block) => {
        const { assert!([$($step),+].len() == UNROLL) };
        $({
            let $index: usize = $step;
            $body
        })+
    };
}

impl Checked<'_> {
    /// Computes the next `count` tiles of `height` rows.
    ///
    /// # Safety
    ///
    /// A and C have that many rows left, and `height` is from 1 to [`TILE_ROWS`].
    pub(super) unsafe fn run(&mut self, height: usize, count: usize) {
        let resident = self.b.is_resident();
        let tall = resident && self.rows == Residence::Far && self.ahead.fits::<Tall>();
        match self.b.format {
            _ if self.rows == Residence::Unpacked => {
                dispatch!(|s| self.by_height(s, Unpacked, height, count))
            }
            Format::I8 if self.b.paired => {
                dispatch!(|s| self.by_height(s, BytePairs, height, count))
            }
            _ if self.b.paired => dispatch!(|s| self.by_height(s, Pairs, height, count)),
            _ if tall && height == 6 => dispatch!(|s| self.tiles::<_, _, 6>(s, Tall, count)),
            _ if tall && height == 5 => dispatch!(|s| self.tiles::<_, _, 5>(s, Tall, count)),
            _ if resident && self.ahead.fits::<Resident>() => {
                dispatch!(|s| self.by_height(s, Resident, height, count))
            }
            format => with_widened!(format, |T| {
                dispatch!(|s| self.by_height(s, InPlace::<T>(PhantomData), height, count))
            }),
        }
    }

    /// Computes the next full tile, and leaves B in `copy` as `f32`, in rows [`PANEL`] apart.
    ///
    /// # Safety
    ///
    /// A and C have that many rows left, and `copy` has room for `depth` rows.
    pub(super) unsafe fn run_and_keep(&mut self, copy: *mut f32) {
        with_widened!(self.b.format, |T| {
            dispatch!(|s| self.tiles::<_, _, TILE_ROWS>(s, Kept::<T>(copy, PhantomData), 1))
        });
    }

    #[inline(always)]
    fn by_height<S: Simd, K: Kind>(&mut self, s: S, kind: K, height: usize, count: usize) {
        match height {
            1 => self.tiles::<S, K, 1>(s, kind, count),
            2 => self.tiles::<S, K, 2>(s, kind, count),
            3 => self.tiles::<S, K, 3>(s, kind, count),
            4 => self.tiles::<S, K, 4>(s, kind, count),
            5 => self.tiles::<S, K, 5>(s, kind, count),
            _ => self.tiles::<S, K, 6>(s, kind, count),
        }
    }

    /// Covers each tile's width in the widest passes that the registers hold.
    #[inline(always)]
    fn tiles<S: Simd, K: Kind, const ROWS: usize>(&mut self, s: S, kind: K, count: usize) {
        for _ in 0..count {
            let mut column = 0;
            while column < self.width {
                let vectors = (self.width - column) / S::LANES;
                column += if const { ROWS == 1 && S::LANES < MAX_LANES } && vectors >= 8 {
                    self.pass::<S, K, ROWS, 8>(s, kind, column)
                } else if const { ROWS <= 3 - K::PAIRED as usize || S::REGISTERS >= 32 }
                    && vectors >= 4
                {
                    self.pass::<S, K, ROWS, 4>(s, kind, column)
                } else if const { S::LANES == MAX_LANES } && vectors == 3 {
                    self.pass::<S, K, ROWS, 3>(s, kind, column)
                } else if const { S::LANES < MAX_LANES } || vectors == 2 {
                    self.pass::<S, K, ROWS, 2>(s, kind, column)
                } else {
                    self.pass::<S, K, ROWS, 1>(s, kind, column)
                };
            }
            self.a = self.a.wrapping_add(ROWS.wrapping_mul(self.a_stride));
            self.c = self.c.wrapping_add(ROWS.wrapping_mul(self.c_stride));
        }
    }

    /// Computes `VECTORS` vectors of every row from `column`, and returns how many columns that is.
    #[inline(always)]
    fn pass<S: Simd, K: Kind, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        kind: K,
        column: usize,
    ) -> usize {
        let (columns, turns) = (VECTORS * S::LANES, self.depth / UNROLL);
        assert!(column + columns <= self.width);
        // Constant strides save the loop registers and additions.
        let b_stride = if K::B_STRIDED { self.b.stride } else { PANEL };
        let [a_stride, c_stride] =
            if K::A_AND_C_STRIDED { [self.a_stride, self.c_stride] } else { [PANEL; 2] };
        let b = self.b.start.cast::<K::B>().wrapping_add(column);
        let mut step = Step { kind: kind.skip(column), a: self.a, a_stride, b, b_stride };
        let streams = if K::FROM_MEMORY { (columns * K::COLUMN_BYTES).div_ceil(LINE) } else { 1 };
        let mut fetcher = self.ahead.take([self.depth, self.width], columns, streams, self.c);

        let mut next_tile = NextTile::new([self.a, self.c], ROWS, column..column + columns);

        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for _ in 0..turns {
            unrolled!(|index| {
                if index * K::FETCHING_STEPS % UNROLL < K::FETCHING_STEPS {
                    fetcher.fetch(index);
                }
                if K::FETCHES_ROWS {
                    next_tile.fetch(index);
                }
                // SAFETY: the loops take `depth` steps, and the assertion covers the columns.
                unsafe { step.add_to(s, &mut sums) };
            });
            fetcher.next_turn();
            next_tile.next_turn();
        }
        for _ in turns * UNROLL..self.depth {
            // SAFETY: as above.
            unsafe { step.add_to(s, &mut sums) };
        }

        let c = self.c.wrapping_add(column);
        // SAFETY: the caller of `run` vouches for the rows, and the assertion covers the columns.
        let row_of_c =
            |row: usize| unsafe { slice::from_raw_parts_mut(c.add(row * c_stride), columns) };
        if self.accumulate {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let earlier = s.load(&row_of_c(row)[vector * S::LANES..]);
                    sums[row][vector] = K::add(s, sums[row][vector], earlier);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                s.store(&mut row_of_c(row)[vector * S::LANES..], sums[row][vector]);
            }
        }
        columns
    }
}

/// One column of A and one row of B.
struct Step<K: Kind> {
    kind: K,
    a: *const f32,
    a_stride: usize,
    b: *const K::B,
    b_stride: usize,
}

impl<K: Kind> Step<K> {
    /// Adds this step's products to `sums`, and moves on to the next step.
    ///
    /// # Safety
    ///
    /// The step is within the depth, A has `ROWS` rows, and B has `VECTORS` vectors in a row.
    #[inline(always)]
    unsafe fn add_to<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        s: S,
        sums: &mut [[S::F32; VECTORS]; ROWS],
    ) {
        // The shorter side stays in registers, and the other passes through one.
        if const { ROWS < VECTORS && S::REGISTERS < 32 } {
            let mut a = [s.splat(0.0); ROWS];
            for row in 0..ROWS {
                // SAFETY: the caller vouches for the rows.
                a[row] = unsafe { self.load_a(s, row) };
            }
            for vector in 0..VECTORS {
                // SAFETY: the caller vouches for the vectors.
                let b = unsafe { self.load_b(s, vector) };
                for row in 0..ROWS {
                    sums[row][vector] = s.settle(K::mul_add(s, a[row], b, sums[row][vector]));
                }
            }
        } else {
            let mut b = [s.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                // SAFETY: the caller vouches for the vectors.
                b[vector] = unsafe { self.load_b(s, vector) };
            }
            for row in 0..ROWS {
                // SAFETY: the caller vouches for the rows.
                let a = unsafe { self.load_a(s, row) };
                for vector in 0..VECTORS {
                    sums[row][vector] = s.settle(K::mul_add(s, a, b[vector], sums[row][vector]));
                }
            }
        }
        (self.a, self.b) = (self.a.wrapping_add(1), self.b.wrapping_add(self.b_stride));
        self.kind = self.kind.skip(PANEL);
    }

    /// # Safety
    ///
    /// The step is within the depth, and A has this row.
    #[inline(always)]
    unsafe fn load_a<S: Simd>(&self, s: S, row: usize) -> S::F32 {
        // SAFETY: the caller vouches for the row and the step.
        s.splat(unsafe { self.a.add(row * self.a_stride).read() })
    }

    /// # Safety
    ///
    /// The step is within the depth, and a row of B has this vector.
    #[inline(always)]
    unsafe fn load_b<S: Simd>(&self, s: S, vector: usize) -> S::F32 {
        let lane = vector * S::LANES;
        // SAFETY: the caller vouches for this much of the row, and so of its copy.
        unsafe {
            let b = K::load(s, self.b.add(lane), self.b_stride);
            if let Some(copy) = self.kind.copy() {
                s.store(slice::from_raw_parts_mut(copy.add(lane), S::LANES), b);
            }
            b
        }
    }
}
