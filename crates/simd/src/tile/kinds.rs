//! How each kind of B is read and multiplied.

use std::marker::PhantomData;
use std::slice;

use super::UNROLL;
use crate::{Lane, MAX_LANES, Simd};

pub(super) trait Kind: Copy {
    type B: Lane;
    const B_STRIDED: bool = false;
    const A_AND_C_STRIDED: bool = false;
    /// Whether B may come from memory at the pace of the loop, rather than being reused.
    const FROM_MEMORY: bool = false;
    /// The steps in each turn of the loop that fetch ahead. A fetch takes a load port, as B does.
    const FETCHING_STEPS: usize = UNROLL;
    /// Whether each tile fetches the next one's rows of A and C.
    const FETCHES_ROWS: bool = false;

    /// The bytes of B that a step reads for each column.
    const COLUMN_BYTES: usize = size_of::<Self::B>();
    /// Whether lanes hold integers: two `i16` in A and B, and an `i32` in C.
    const PAIRED: bool = false;

    /// # Safety
    ///
    /// A row of B, which is `stride` from the next, has a vector at `b`.
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, b: *const Self::B, _stride: usize) -> S::F32 {
        // SAFETY: the caller vouches for the vector.
        s.load(unsafe { slice::from_raw_parts(b, S::LANES) })
    }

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
        if Self::PAIRED {
            Self::add(s, s.as_floats(s.dot_pairs(s.as_ints(a), s.as_ints(b))), sum)
        } else {
            s.mul_add(a, b, sum)
        }
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, a: S::F32, b: S::F32) -> S::F32 {
        if Self::PAIRED { s.as_floats(s.as_ints(a) + s.as_ints(b)) } else { a + b }
    }
}

/// Staged, or packed as `f32`: in cache, and read many times.
#[derive(Clone, Copy)]
pub(super) struct Resident;

impl Kind for Resident {
    type B = f32;
}

/// A resident B, with more rows of A and C than fit beside it in the first-level cache.
#[derive(Clone, Copy)]
pub(super) struct Tall;

impl Kind for Tall {
    type B = f32;
    const FETCHING_STEPS: usize = 2;
    const FETCHES_ROWS: bool = true;
}

/// A small product in cache, with A and C where the caller has them.
#[derive(Clone, Copy)]
pub(super) struct Unpacked;

impl Kind for Unpacked {
    type B = f32;
    const A_AND_C_STRIDED: bool = true;
    const FETCHING_STEPS: usize = 0;
}

/// Widened as it is read.
#[derive(Clone, Copy)]
pub(super) struct InPlace<T>(pub(super) PhantomData<T>);

impl<T: Lane> Kind for InPlace<T> {
    type B = T;
    const FROM_MEMORY: bool = true;
    const B_STRIDED: bool = true;
}

/// Widened and stored. The stores hide behind the multiplications, which a separate copy's would not.
#[derive(Clone, Copy)]
pub(super) struct Kept<T>(pub(super) *mut f32, pub(super) PhantomData<T>);

impl<T: Lane> Kind for Kept<T> {
    type B = T;
    const B_STRIDED: bool = true;

    #[inline(always)]
    fn copy(self) -> Option<*mut f32> {
        Some(self.0)
    }

    #[inline(always)]
    fn skip(self, elements: usize) -> Self {
        Self(self.0.wrapping_add(elements), PhantomData)
    }
}

/// Integers, multiplied two at a time.
#[derive(Clone, Copy)]
pub(super) struct Pairs;

impl Kind for Pairs {
    type B = f32;
    const PAIRED: bool = true;
}

/// Bytes, paired as they are read.
#[derive(Clone, Copy)]
pub(super) struct BytePairs;

impl Kind for BytePairs {
    type B = i8;
    const B_STRIDED: bool = true;
    const FROM_MEMORY: bool = true;
    const COLUMN_BYTES: usize = 2;
    const PAIRED: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, b: *const i8, stride: usize) -> S::F32 {
        let (mut low, mut high) = ([0; MAX_LANES], [0; MAX_LANES]);
        // SAFETY: the caller vouches for the vector, which `Panel::of_byte_pairs` has in two rows.
        unsafe {
            b.copy_to_nonoverlapping(low.as_mut_ptr(), S::LANES);
            b.add(stride / 2).copy_to_nonoverlapping(high.as_mut_ptr(), S::LANES);
        }
        s.as_floats(s.pair_i8(&low, &high))
    }
}
