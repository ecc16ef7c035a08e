//! Reductions that are integer operations, and so exact in any order. The compiler vectorises
//! their loops for each tier.

use std::marker::PhantomData;

use num_traits::AsPrimitive;
use tilewise_dtypes::{Element, bf16, f16};
use tilewise_simd::{LINE, dispatch, prefetch_beyond};
use tilewise_strided::Ordered;
use tilewise_tile::Fetching;

use super::{Accumulator, Indices, Resume, Rows};

/// The bytes in a row that repay a few scalar steps.
const WORTH_ALIGNING: usize = 16 << 10;

/// The loop that fetches ahead takes four lines or more at a time, so its totals are seldom stored.
const FETCHING_LANES: usize = LINE;
const FETCHING_GROUP: usize = 4 * FETCHING_LANES;

/// So many bytes, signed or not, add up within an `i16`.
const BYTES_IN_AN_I16: usize = 128;

pub(crate) trait Monoid {
    type Input: Element;
    type Total: Copy + Send + Sync;
    type Output: Copy + Send;
    const IDENTITY: Self::Total;
    const RESUME: Resume<Self::Output, Self::Total>;

    fn lift(x: Self::Input) -> Self::Total;
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    fn finish(total: Self::Total, count: usize) -> Self::Output;

    #[inline(always)]
    fn fold(mut total: Self::Total, values: &[Self::Input]) -> Self::Total {
        for &x in values {
            total = Self::merge(total, Self::lift(x));
        }
        total
    }
}

pub(crate) struct Exact<M>(M);

impl<M: Monoid> Accumulator for Exact<M> {
    type Input = M::Input;
    type Total = M::Total;
    type Output = M::Output;
    const IDENTITY: M::Total = M::IDENTITY;
    const RESUME: Resume<M::Output, M::Total> = M::RESUME;

    fn merge(a: M::Total, b: M::Total) -> M::Total {
        M::merge(a, b)
    }

    fn rows(rows: Rows<'_, M::Input>, len: usize, _: Indices, totals: &mut [M::Total]) {
        dispatch!(|_s| along::<M>(rows, len, totals));
    }

    fn distant_rows(
        rows: Rows<'_, M::Input>,
        len: usize,
        indices: Indices,
        totals: &mut [M::Total],
    ) {
        let mut done = 0;
        // With wider totals, the plain loop is as fast or faster.
        if const { size_of::<M::Total>() <= 2 } {
            done = len - len % FETCHING_GROUP;
            dispatch!(|_s| along_fetching::<M>(rows, done, totals));
        }
        Self::rows(Rows { data: &rows.data[done..], ..rows }, len - done, indices, totals);
    }

    fn columns(rows: Rows<'_, M::Input>, _: Indices, totals: &mut [M::Total]) {
        dispatch!(|_s| sweep::<M>(rows, totals));
    }

    fn finish(total: M::Total, count: usize) -> M::Output {
        M::finish(total, count)
    }
}

#[inline(always)]
fn along<M: Monoid>(rows: Rows<'_, M::Input>, len: usize, totals: &mut [M::Total]) {
    for (row, slot) in totals.iter_mut().enumerate() {
        let mut total = *slot;
        let mut rest = rows.run(row, 0, len);
        while !rest.is_empty() {
            // A long row is cut at its first cache line, so that no load straddles two.
            let head = rest.as_ptr().align_offset(LINE);
            let whole = head == 0 || size_of_val(rest) < WORTH_ALIGNING;
            let run;
            (run, rest) = rest.split_at(if whole { rest.len() } else { head.min(rest.len()) });
            total = M::fold(total, run);
        }
        *slot = total;
    }
}

/// For a `len` in whole groups. A prefetch would stop the compiler from vectorising [`along`]'s loop.
#[inline(always)]
fn along_fetching<M: Monoid>(rows: Rows<'_, M::Input>, len: usize, totals: &mut [M::Total]) {
    let lead = Fetching::best().lead();
    for (row, total) in totals.iter_mut().enumerate() {
        let mut lanes = [M::IDENTITY; FETCHING_LANES];
        for group in rows.run(row, 0, len).as_chunks::<FETCHING_GROUP>().0 {
            prefetch_beyond(group, lead);
            for lane in 0..FETCHING_LANES {
                let mut total = lanes[lane];
                for quarter in 0..4 {
                    total = M::merge(total, M::lift(group[quarter * FETCHING_LANES + lane]));
                }
                lanes[lane] = total;
            }
        }
        for lane in lanes {
            *total = M::merge(*total, lane);
        }
    }
}

/// Four rows a sweep, so that the totals are loaded and stored a quarter as often.
#[inline(always)]
fn sweep<M: Monoid>(rows: Rows<'_, M::Input>, totals: &mut [M::Total]) {
    let len = totals.len();
    let whole = rows.count / 4 * 4;
    for row in (0..whole).step_by(4) {
        let a = rows.run(row, 0, len);
        let b = rows.run(row + 1, 0, len);
        let c = rows.run(row + 2, 0, len);
        let d = rows.run(row + 3, 0, len);
        for ((((total, &a), &b), &c), &d) in totals.iter_mut().zip(a).zip(b).zip(c).zip(d) {
            *total = M::merge(
                *total,
                M::merge(M::merge(M::lift(a), M::lift(b)), M::merge(M::lift(c), M::lift(d))),
            );
        }
    }
    for row in whole..rows.count {
        for (total, &x) in totals.iter_mut().zip(rows.run(row, 0, len)) {
            *total = M::merge(*total, M::lift(x));
        }
    }
}

pub(crate) struct IntegerSum<T, const SQUARED: bool>(PhantomData<T>);

impl<T: Element + AsPrimitive<i32>, const SQUARED: bool> Monoid for IntegerSum<T, SQUARED> {
    type Input = T;
    type Total = i32;
    type Output = i32;
    const IDENTITY: i32 = 0;
    const RESUME: Resume<i32, i32> = Some(|sum| sum);

    #[inline(always)]
    fn lift(x: T) -> i32 {
        if SQUARED { x.as_().wrapping_mul(x.as_()) } else { x.as_() }
    }

    #[inline(always)]
    fn merge(a: i32, b: i32) -> i32 {
        a.wrapping_add(b)
    }

    fn finish(total: i32, _: usize) -> i32 {
        total
    }

    #[inline(always)]
    fn fold(mut total: i32, mut values: &[T]) -> i32 {
        // Bytes are first added as `i16`, of which a vector holds twice as many.
        if size_of::<T>() == 1 && !SQUARED {
            let groups: &[[T; 32]];
            (groups, values) = values.as_chunks();
            for block in groups.chunks(BYTES_IN_AN_I16) {
                let mut sums = [0_i16; 32];
                for group in block {
                    for (sum, x) in sums.iter_mut().zip(group) {
                        *sum += x.as_() as i16;
                    }
                }
                for sum in sums {
                    total = total.wrapping_add(sum.into());
                }
            }
        }
        for &x in values {
            total = total.wrapping_add(Self::lift(x));
        }
        total
    }
}

pub(crate) struct IntegerMean<T>(PhantomData<T>);

impl<T: Element + AsPrimitive<i64>> Monoid for IntegerMean<T> {
    type Input = T;
    type Total = i64;
    type Output = f32;
    const IDENTITY: i64 = 0;
    const RESUME: Resume<f32, i64> = None;

    #[inline(always)]
    fn lift(x: T) -> i64 {
        x.as_()
    }

    #[inline(always)]
    fn merge(a: i64, b: i64) -> i64 {
        a.wrapping_add(b)
    }

    fn finish(total: i64, count: usize) -> f32 {
        (total as f64 / count as f64) as f32
    }
}

/// The maximum, or the minimum as the maximum in reverse.
pub(crate) struct Extreme<T, const LEAST: bool>(PhantomData<T>);

impl<T: Ordered, const LEAST: bool> Monoid for Extreme<T, LEAST> {
    type Input = T;
    type Total = T::Key;
    type Output = T;
    const IDENTITY: T::Key = T::LEAST_KEY;
    const RESUME: Resume<T, T::Key> = Some(Self::lift);

    #[inline(always)]
    fn lift(x: T) -> T::Key {
        if LEAST { x.reversed().key() } else { x.key() }
    }

    #[inline(always)]
    fn merge(a: T::Key, b: T::Key) -> T::Key {
        a.max(b)
    }

    #[inline(always)]
    fn finish(total: T::Key, _: usize) -> T {
        if LEAST { T::from_key(total).reversed() } else { T::from_key(total) }
    }
}

pub(crate) struct MinMax<T>(PhantomData<T>);

impl<T: Ordered> Monoid for MinMax<T> {
    type Input = T;
    type Total = (T::Key, T::Key);
    type Output = (T, T);
    const IDENTITY: Self::Total = (T::LEAST_KEY, T::LEAST_KEY);
    const RESUME: Resume<(T, T), Self::Total> =
        Some(|(min, max)| (min.reversed().key(), max.key()));

    #[inline(always)]
    fn lift(x: T) -> Self::Total {
        (x.reversed().key(), x.key())
    }

    #[inline(always)]
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total {
        (a.0.max(b.0), a.1.max(b.1))
    }

    fn finish((min, max): Self::Total, _: usize) -> (T, T) {
        (T::from_key(min).reversed(), T::from_key(max))
    }
}

/// Without their sign, floats order as their bits do, with NaN on top.
pub(crate) struct AbsMax<T>(PhantomData<T>);

macro_rules! abs_max {
    ($($type:ty: $bits:ty => $output:ty, $lift:expr, $resume:expr, $finish:expr;)*) => {$(
        impl Monoid for AbsMax<$type> {
            type Input = $type;
            type Total = $bits;
            type Output = $output;
            const IDENTITY: $bits = 0;
            const RESUME: Resume<$output, $bits> = Some($resume);

            #[inline(always)]
            fn lift(x: $type) -> $bits {
                $lift(x)
            }

            #[inline(always)]
            fn merge(a: $bits, b: $bits) -> $bits {
                a.max(b)
            }

            fn finish(total: $bits, _: usize) -> $output {
                $finish(total)
            }
        }
    )*};
}

abs_max! {
    f32: u32 => f32, |x: f32| x.abs().to_bits(), Self::lift, f32::from_bits;
    f16: u16 => f16, |x: f16| x.to_bits() & 0x7FFF, Self::lift, f16::from_bits;
    bf16: u16 => bf16, |x: bf16| x.to_bits() & 0x7FFF, Self::lift, bf16::from_bits;
    i8: u8 => u8, i8::unsigned_abs, u8::from, u8::from;
    u8: u8 => u8, u8::from, u8::from, u8::from;
    i16: u16 => u16, i16::unsigned_abs, u16::from, u16::from;
    i32: u32 => u32, i32::unsigned_abs, u32::from, u32::from;
}
