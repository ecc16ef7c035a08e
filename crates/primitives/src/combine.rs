//! Element-wise arithmetic on two operands.

use std::ops::Range;

use num_traits::{WrappingAdd, WrappingMul, WrappingSub};
use tilewise_dtypes::internal::{Format, bytes, bytes_mut, cast, cast_mut, same_len};
use tilewise_dtypes::{Element, Result, ensure};
use tilewise_simd::{Lane, Simd, dispatch, each_vector, lanes_of, lanes_of_mut};
use tilewise_strided::{RawMut, with_element, with_float};

use crate::work::{Batches, pieces};

/// The elements that are copied and combined at a time, in the first-level cache.
const PIECE: usize = 1024;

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
    /// The operand's elements for `piece`: where they lie, or spelled out in `buffer`.
    fn window<T: Element>(self, piece: Range<usize>, buffer: &'a mut [T; PIECE]) -> &'a [T] {
        let values: &[T] = cast(self.values);
        let buffer = &mut buffer[..piece.len()];
        let mut index = piece.start / self.repeat % values.len();
        let mut done = 0;
        if self.repeat == 1 && index + piece.len() <= values.len() {
            return &values[index..][..piece.len()];
        }
        let mut skipped = piece.start % self.repeat;
        while done < buffer.len() {
            let run = if self.repeat == 1 { values.len() - index } else { self.repeat - skipped }
                .min(buffer.len() - done);
            if self.repeat == 1 {
                buffer[done..][..run].copy_from_slice(&values[index..][..run]);
                index = 0;
            } else {
                buffer[done..][..run].fill(values[index]);
                index += 1;
                skipped = 0;
            }
            done += run;
        }
        buffer
    }
}

fn combine_raw(op: Op, x: Option<&[u8]>, operand: Pattern<'_>, out: RawMut<'_>) {
    Batches::new(out.layout().count(), 1).run(&|batch| {
        with_element!(out.format(), |T| {
            let mut buffer = [T::default(); PIECE];
            for piece in pieces(batch, PIECE) {
                // SAFETY: batches, and pieces of them, do not overlap.
                let y: &mut [T] = unsafe { out.line(piece.start, piece.len()) };
                if let Some(x) = x {
                    y.copy_from_slice(&cast(x)[piece.clone()]);
                }
                assign(op, y, operand.window(piece, &mut buffer));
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
