//! Several vectors that go through each operation together.
//!
//! An elementary function is one long chain of dependent operations, and a core looks only so far
//! ahead for the next chain. Interleaving four keeps its ports busy, and changes no bit.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use crate::{Lanewise, Simd};

/// The vectors in a group.
pub const GROUP: usize = 4;

/// A tier whose values are groups of its vectors.
#[derive(Clone, Copy, Debug)]
pub struct Grouped<S>(pub S);

/// A group of vectors or masks.
#[derive(Clone, Copy, Debug)]
pub struct Group<V>(pub [V; GROUP]);

/// A group made of `value` for each index `i`. `array::from_fn` might not be inlined.
macro_rules! each {
    (|$i:ident| $value:expr) => {
        Group([
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
            {
                let $i = 2;
                $value
            },
            {
                let $i = 3;
                $value
            },
        ])
    };
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<V: Copy + $trait<Output = V>> $trait for Group<V> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(|i| self.0[i].$method(other.0[i]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, BitAnd bitand, BitOr bitor, BitXor bitxor);

macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ident),*) -> $out:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::$type),*) -> Self::$out {
            each!(|i| self.0.$name($($arg.0[i]),*))
        }
    )*};
}

impl<S: Simd> Grouped<S> {
    /// The lanes in a group.
    pub const LANES: usize = GROUP * S::LANES;

    /// Loads the first `LANES` values. Panics if there are fewer.
    #[inline(always)]
    pub fn load(self, values: &[f32]) -> Group<S::F32> {
        each!(|i| self.0.load_whole(&values[..Self::LANES][i * S::LANES..]))
    }

    /// Stores to the first `LANES` values. Panics if there are fewer.
    #[inline(always)]
    pub fn store(self, out: &mut [f32], x: Group<S::F32>) {
        each!(|i| self.0.store_whole(&mut out[..Self::LANES][i * S::LANES..], x.0[i]));
    }
}

impl<S> crate::tiers::Sealed for Grouped<S> {}

impl<S: Simd> Lanewise for Grouped<S> {
    const HAS_FMA: bool = S::HAS_FMA;
    const HAS_TABLES: bool = S::HAS_TABLES;
    type F32 = Group<S::F32>;
    type I32 = Group<S::I32>;
    type Mask = Group<S::Mask>;

    forward! {
        max(a: F32, b: F32) -> F32;
        min(a: F32, b: F32) -> F32;
        scale(x: F32, n: F32) -> F32;
        scale_normal(x: F32, n: F32) -> F32;
        lt(a: F32, b: F32) -> Mask;
        eq(a: F32, b: F32) -> Mask;
        lt_int(a: I32, b: I32) -> Mask;
        select(mask: Mask, yes: F32, no: F32) -> F32;
        as_ints(x: F32) -> I32;
        as_floats(x: I32) -> F32;
        to_float(x: I32) -> F32;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F32 {
        Group([self.0.splat(value); GROUP])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32 {
        // Short of registers, the compiler would run the four chains one after another.
        each!(|i| self.0.barrier(self.0.mul_add(a.0[i], b.0[i], c.0[i])))
    }

    #[inline(always)]
    fn entries(self, table: &[f32; 32], indices: Self::I32) -> Self::F32 {
        each!(|i| self.0.entries(table, indices.0[i]))
    }

    #[inline(always)]
    fn shl(self, x: Self::I32, count: i32) -> Self::I32 {
        each!(|i| self.0.shl(x.0[i], count))
    }

    #[inline(always)]
    fn shr(self, x: Self::I32, count: i32) -> Self::I32 {
        each!(|i| self.0.shr(x.0[i], count))
    }

    #[inline(always)]
    fn all(self, Group([a, b, c, d]): Self::Mask) -> bool {
        self.0.all(a) & self.0.all(b) & self.0.all(c) & self.0.all(d)
    }
}
