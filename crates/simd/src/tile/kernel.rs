//! The loops of the register tile, for each height, width and kind of B.

use std::marker::PhantomData;
use std::slice;

use super::panel::Rows;
use super::{Lookahead, PANEL, TILE_ROWS, UNROLL};

use crate::{Format, LINE, Lane, MAX_LANES, Simd, dispatch, with_float};

/// Operands with `depth` aligned rows of `width` in B, and rows that long in A and C. `a` and `c`
/// move down as tiles are done.
pub(super) struct Checked<'a> {
    pub(super) depth: usize,
    pub(super) width: usize,
    pub(super) accumulate: bool,
    pub(super) a: *const f32,
    pub(super) b: Rows,
    pub(super) c: *mut f32,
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

impl Checked<'_> {
    /// Computes the next `count` tiles of `height` rows.
    ///
    /// # Safety
    ///
    /// A and C have that many rows left, and `height` is from 1 to [`TILE_ROWS`].
    pub(super) unsafe fn run(&mut self, height: usize, count: usize) {
        match self.b.format {
            Format::I32 => dispatch!(|s| self.by_height(s, Pairs, height, count)),
            Format::F32 if self.b.stride == PANEL && !self.ahead.is_dense() => {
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
                } else if const { ROWS <= 3 || S::REGISTERS >= 32 } && vectors >= 4 {
                    self.pass::<S, K, ROWS, 4>(s, kind, column)
                } else if const { S::LANES == MAX_LANES } && vectors == 3 {
                    self.pass::<S, K, ROWS, 3>(s, kind, column)
                } else if const { S::LANES < MAX_LANES } || vectors == 2 {
                    self.pass::<S, K, ROWS, 2>(s, kind, column)
                } else {
                    self.pass::<S, K, ROWS, 1>(s, kind, column)
                };
            }
            self.a = self.a.wrapping_add(ROWS * PANEL);
            self.c = self.c.wrapping_add(ROWS * PANEL);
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
        let stride = if K::STRIDED { self.b.stride } else { PANEL };
        let b = self.b.start.cast::<K::B>().wrapping_add(column);
        let mut step = Step { kind: kind.skip(column), a: self.a, b, stride };

        let streams = if K::FROM_MEMORY { (columns * size_of::<K::B>()).div_ceil(LINE) } else { 1 };
        let mut fetcher = self.ahead.take([self.depth, self.width], columns, streams, self.c);

        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for _ in 0..turns {
            for index in 0..UNROLL {
                fetcher.fetch(index);
                // SAFETY: the loops take `depth` steps, and the assertion covers the columns.
                unsafe { step.add_to(s, &mut sums) };
            }
            fetcher.next_turn();
        }
        for _ in turns * UNROLL..self.depth {
            // SAFETY: as above.
            unsafe { step.add_to(s, &mut sums) };
        }

        // SAFETY: the caller of `run` vouches for the rows, and the assertion covers the columns.
        let c =
            unsafe { slice::from_raw_parts_mut(self.c.add(column), (ROWS - 1) * PANEL + columns) };
        if self.accumulate {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let earlier = s.load(&c[row * PANEL + vector * S::LANES..]);
                    sums[row][vector] = K::add(s, sums[row][vector], earlier);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                s.store(&mut c[row * PANEL + vector * S::LANES..], sums[row][vector]);
            }
        }
        columns
    }
}

/// One column of A and one row of B.
struct Step<K: Kind> {
    kind: K,
    a: *const f32,
    b: *const K::B,
    stride: usize,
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
        let mut b = [s.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let lane = vector * S::LANES;
            // SAFETY: the caller vouches for this much of the row, and so of its copy.
            unsafe {
                b[vector] = s.load(slice::from_raw_parts(self.b.add(lane), S::LANES));
                if let Some(copy) = self.kind.copy() {
                    s.store(slice::from_raw_parts_mut(copy.add(lane), S::LANES), b[vector]);
                }
            }
        }
        for row in 0..ROWS {
            // SAFETY: the caller vouches for the rows and the step.
            let a = s.splat(unsafe { self.a.add(row * PANEL).read() });
            for vector in 0..VECTORS {
                sums[row][vector] = K::mul_add(s, a, b[vector], sums[row][vector]);
            }
        }
        (self.a, self.b) = (self.a.wrapping_add(1), self.b.wrapping_add(self.stride));
        self.kind = self.kind.skip(PANEL);
    }
}

/// How one kind of B is read and multiplied.
trait Kind: Copy {
    type B: Lane;
    /// If not, the stride is `PANEL`, which saves the loop some additions.
    const STRIDED: bool;
    /// Whether B may come from memory at the pace of the loop, rather than being reused.
    const FROM_MEMORY: bool = false;

    /// Where the widened elements go, if they are kept.
    #[inline(always)]
    fn copy(self) -> Option<*mut f32> {
        None
    }

    /// Moves that place on.
    #[inline(always)]
    fn skip(self, _elements: usize) -> Self {
        self
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        s.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn add<S: Simd>(_: S, a: S::F32, b: S::F32) -> S::F32 {
        a + b
    }
}

#[derive(Clone, Copy)]
struct Resident;

impl Kind for Resident {
    type B = f32;
    const STRIDED: bool = false;
}

#[derive(Clone, Copy)]
struct InPlace<T>(PhantomData<T>);

impl<T: Lane> Kind for InPlace<T> {
    type B = T;
    const FROM_MEMORY: bool = true;
    const STRIDED: bool = true;
}

/// The stores hide behind the multiplications, which a separate copy's would not.
#[derive(Clone, Copy)]
struct Kept<T>(*mut f32, PhantomData<T>);

impl<T: Lane> Kind for Kept<T> {
    type B = T;
    const STRIDED: bool = true;

    #[inline(always)]
    fn copy(self) -> Option<*mut f32> {
        Some(self.0)
    }

    #[inline(always)]
    fn skip(self, elements: usize) -> Self {
        Self(self.0.wrapping_add(elements), PhantomData)
    }
}

#[derive(Clone, Copy)]
struct Pairs;

impl Kind for Pairs {
    type B = f32;
    const STRIDED: bool = false;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        s.as_floats(s.dot_pairs(s.as_ints(a), s.as_ints(b)) + s.as_ints(sum))
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, a: S::F32, b: S::F32) -> S::F32 {
        s.as_floats(s.as_ints(a) + s.as_ints(b))
    }
}
