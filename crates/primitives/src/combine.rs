//! Element-wise arithmetic on two operands.

use std::ops::Range;

use num_traits::{WrappingAdd, WrappingMul, WrappingSub};
use tilewise_dtypes::internal::{Format, bytes, bytes_mut, cast, cast_mut, same_len};
use tilewise_dtypes::{AnyFloat, Element, Result, View, ViewMut, ensure};
use tilewise_simd::{Lane, Simd, dispatch, each_vector, lanes_of, lanes_of_mut};
use tilewise_strided::{Raw, RawMut, with_element, with_float};

use crate::rows::for_each_segment;
use crate::work::{Batches, pieces};

/// The elements that are copied and combined at a time. 4 KiB of each operand stays in L1.
const PIECE: usize = 1024;
/// Up to this many copies of a value are written by one store of a fixed length, with no loop.
const SHORT_RUN: usize = 16;

/// An operation on two numbers. Floats are computed in `f32` and rounded once; integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// `x + operand`.
    Add,
    /// `x - operand`.
    Sub,
    /// `x * operand`.
    Mul,
    /// The lesser, or NaN if either is.
    Min,
    /// The greater, or NaN if either is.
    Max,
}

/// The right-hand side of [`combine`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a, T> {
    /// One value for all of `x`.
    Scalar(T),
    /// One value for each element of `x`.
    Slice(&'a [T]),
    /// One row, repeated along `x`, as a bias is.
    Row(&'a [T]),
    /// One value for each of the equal rows that `x` is cut into.
    PerRow(&'a [T]),
}

/// `out = x op operand`.
///
/// # Errors
///
/// If `out` or a slice operand differs from `x` in length, or rows do not divide `x`.
pub fn combine<T: Element>(op: Op, x: &[T], operand: Operand<'_, T>, out: &mut [T]) -> Result<()> {
    same_len("out", out.len(), x.len())?;
    combine_raw(op, Some(bytes(x)), operand.pattern(x.len())?, RawMut::slice(out));
    Ok(())
}

/// `x = x op operand`.
///
/// # Errors
///
/// As [`combine`].
pub fn combine_in_place<T: Element>(op: Op, x: &mut [T], operand: Operand<'_, T>) -> Result<()> {
    combine_raw(op, None, operand.pattern(x.len())?, RawMut::slice(x));
    Ok(())
}

/// [`combine`] for float views of any strides. `operand` broadcasts to the shape of `x`.
///
/// # Errors
///
/// Unless `x` and `out` have one shape, with at least one axis, and `operand` broadcasts to it.
pub fn combine_view<T: AnyFloat, U: AnyFloat, V: AnyFloat>(
    op: Op,
    x: View<'_, T>,
    operand: View<'_, U>,
    out: ViewMut<'_, V>,
) -> Result<()> {
    combine_segments(op, Some(&Raw::new(x)), Raw::new(operand), RawMut::new(out))
}

/// [`combine_in_place`] for a float view of any strides.
///
/// # Errors
///
/// As [`combine_view`].
pub fn combine_view_in_place<T: AnyFloat, U: AnyFloat>(
    op: Op,
    x: ViewMut<'_, T>,
    operand: View<'_, U>,
) -> Result<()> {
    combine_segments(op, None, Raw::new(operand), RawMut::new(x))
}

fn combine_segments(op: Op, x: Option<&Raw<'_>>, operand: Raw<'_>, out: RawMut<'_>) -> Result<()> {
    let operand = Raw { layout: operand.layout.broadcast("operand", out.shape())?, ..operand };
    for_each_segment(x, Some(&operand), out, &|data, operand| floats(op, data.into_copy(), operand))
}

/// Element `i` of the operand is `values[i / repeat % values.len()]`.
#[derive(Clone, Copy)]
struct Pattern<'a> {
    values: &'a [u8],
    repeat: usize,
}

impl<T: Element> Operand<'_, T> {
    fn pattern(&self, len: usize) -> Result<Pattern<'_>> {
        let values = match self {
            Self::Scalar(value) => std::slice::from_ref(value),
            Self::Slice(values) => same_len("operand", values.len(), len).map(|()| values)?,
            Self::Row(values) | Self::PerRow(values) => values,
        };
        ensure!(
            len.is_multiple_of(values.len()),
            Shape,
            "operand has {} elements, which do not divide the {len} of x",
            values.len()
        );
        let repeat = if matches!(self, Self::Slice(_) | Self::Row(_)) {
            1
        } else {
            len / values.len().max(1)
        };
        Ok(Pattern { values: bytes(values), repeat })
    }
}

impl<'a> Pattern<'a> {
    /// A short row is laid end to end in `buffer`, once, so that any piece of a batch is a slice of
    /// the result. Doubling takes few copies however short the row is.
    fn tiled<T: Element>(self, batch_len: usize, buffer: &'a mut [T]) -> &'a [T] {
        let row: &[T] = cast(self.values);
        let len = row.len() + batch_len.min(PIECE);
        buffer[..row.len()].copy_from_slice(row);
        let mut done = row.len();
        while done < len {
            buffer.copy_within(..done.min(len - done), done);
            done *= 2;
        }
        &buffer[..len]
    }

    /// The operand's elements for `piece`: a slice of the operand if they are contiguous there, or
    /// else a copy in `buffer`.
    fn window<T: Element>(self, piece: Range<usize>, buffer: &'a mut [T]) -> &'a [T] {
        let values: &[T] = cast(self.values);
        let index = piece.start / self.repeat % values.len();
        if self.repeat == 1 {
            let Some(wrapped @ 1..) = (index + piece.len()).checked_sub(values.len()) else {
                return &values[index..][..piece.len()];
            };
            let (first, second) = buffer[..piece.len()].split_at_mut(piece.len() - wrapped);
            first.copy_from_slice(&values[index..]);
            second.copy_from_slice(&values[..wrapped]);
            return &buffer[..piece.len()];
        }
        let skipped = piece.start % self.repeat;
        let values = &values[index..piece.end.div_ceil(self.repeat)];
        if self.repeat <= SHORT_RUN {
            dispatch!(|_s| repeat_short(values, self.repeat, buffer));
            return &buffer[skipped..][..piece.len()];
        }
        let (first, rest) =
            buffer[..piece.len()].split_at_mut(piece.len().min(self.repeat - skipped));
        first.fill(values[0]);
        rest.chunks_mut(self.repeat).zip(&values[1..]).for_each(|(run, &value)| run.fill(value));
        &buffer[..piece.len()]
    }
}

/// Writes each of `values` several times over. `out` must be longer than that by a [`SHORT_RUN`].
#[inline(always)]
fn repeat_short<T: Copy>(values: &[T], repeat: usize, out: &mut [T]) {
    /// With a constant count, the loop becomes shuffles.
    #[inline(always)]
    fn exactly<T: Copy, const REPEAT: usize>(values: &[T], out: &mut [T]) {
        for (run, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *run = [value; REPEAT];
        }
    }
    match repeat {
        2 => exactly::<T, 2>(values, out),
        3 => exactly::<T, 3>(values, out),
        4 => exactly::<T, 4>(values, out),
        // Each run is stored too long, and the next overwrites the excess.
        _ => {
            for (index, &value) in values.iter().enumerate() {
                out[index * repeat..][..SHORT_RUN].fill(value);
            }
        }
    }
}

fn combine_raw(op: Op, x: Option<&[u8]>, operand: Pattern<'_>, out: RawMut<'_>) {
    Batches::new(out.layout().count(), 1).run(&|batch| {
        with_element!(out.format(), |T| {
            let buffer = &mut [T::default(); 2 * PIECE];
            let combine = |piece: Range<usize>, operand: &[T]| {
                // SAFETY: batches, and pieces of them, do not overlap.
                let y: &mut [T] = unsafe { out.line(piece.start, piece.len()) };
                if let Some(x) = x {
                    y.copy_from_slice(&cast(x)[piece]);
                }
                assign(op, y, operand);
            };
            let period = operand.values.len() / size_of::<T>();
            if period < out.layout().count().min(PIECE) && (operand.repeat == 1 || period == 1) {
                let tiled = operand.tiled(batch.len(), buffer);
                for piece in pieces(batch, PIECE) {
                    combine(piece.clone(), &tiled[piece.start % period..][..piece.len()]);
                }
            } else {
                pieces(batch, PIECE)
                    .for_each(|piece| combine(piece.clone(), operand.window(piece, buffer)));
            }
        });
    });
}

fn assign<T: Element>(op: Op, y: &mut [T], operand: &[T]) {
    match T::FORMAT {
        Format::I8 => integers::<i8>(op, cast_mut(y), cast(operand)),
        Format::U8 => integers::<u8>(op, cast_mut(y), cast(operand)),
        Format::I16 => integers::<i16>(op, cast_mut(y), cast(operand)),
        Format::I32 => integers::<i32>(op, cast_mut(y), cast(operand)),
        float => with_float!(float, |L| floats::<L>(
            op,
            lanes_of_mut(bytes_mut(y)),
            lanes_of(bytes(operand))
        )),
    }
}

fn integers<T: Copy + Ord + WrappingAdd + WrappingSub + WrappingMul>(
    op: Op,
    y: &mut [T],
    operand: &[T],
) {
    macro_rules! each {
        (|$a:ident, $b:ident| $result:expr) => {
            for ($a, $b) in y.iter_mut().zip(operand) {
                *$a = $result;
            }
        };
    }
    dispatch!(|_s| match op {
        Op::Add => each!(|a, b| a.wrapping_add(b)),
        Op::Sub => each!(|a, b| a.wrapping_sub(b)),
        Op::Mul => each!(|a, b| a.wrapping_mul(b)),
        Op::Min => each!(|a, b| (*a).min(*b)),
        Op::Max => each!(|a, b| (*a).max(*b)),
    });
}

fn floats<T: Lane>(op: Op, y: &mut [T], operand: &[T]) {
    dispatch!(|s| floats_on(s, op, y, &operand[..y.len()]));
}

#[inline(always)]
fn floats_on<S: Simd, T: Lane>(s: S, op: Op, y: &mut [T], operand: &[T]) {
    each_vector!(S, y.len(), |lanes| {
        let a = s.load(&y[lanes()]);
        let b = s.load(&operand[lanes()]);
        let result = match op {
            Op::Add => a + b,
            Op::Sub => a - b,
            Op::Mul => a * b,
            Op::Min => s.select(s.eq(a, a), s.min(a, b), a),
            Op::Max => s.select(s.eq(a, a), s.max(a, b), a),
        };
        s.store(&mut y[lanes()], result);
    });
}
