//! The one copy under conversion, packing and transposing.

use std::slice;

use tilewise_simd::{Bf16, Bits, F16, Format, Lane, MAX_LANES, Simd, dispatch};

use super::{Block, BlockMut};

/// With fewer rows or columns than this, moving single elements beats transposing in registers.
const WORTH_TRANSPOSING: usize = 4;
/// From this many bytes, the C library's copy is as fast as ours.
const WORTH_MEMCPY: usize = 1024;

/// Copies `from` into `to`, converting. Equal formats keep their bits.
///
/// Besides the float pairs, it converts `i8` to and from `f32` (rounding, within ±127) and widens
/// bytes to `i16`. Panics on any other pair, or if the shapes differ.
#[inline]
pub fn copy(from: Block<'_>, to: BlockMut<'_>) {
    let (mut from, mut to) = (from, to.0);
    assert!(from.shape[0] == to.shape[0] && from.shape[1] == to.shape[1]);
    if from.shape[0] == 0 || from.shape[1] == 0 {
        return;
    }
    if to.shape[0] > 1 && (to.shape[1] == 1 || (to.strides[0] == 1 && to.strides[1] != 1)) {
        (from, to) = (from.transposed(), to.transposed());
    }
    by_formats(&from, &to);
}

fn by_formats(from: &Block<'_>, to: &Block<'_>) {
    let kernel = match (from.format, to.format) {
        (Format::F32, Format::F32) | (Format::I32, Format::I32) => between::<f32, f32>,
        (same, other) if same == other && same.size() == 2 => between::<i16, i16>,
        (same, other) if same == other => between::<Bits<i8>, Bits<i8>>,
        (Format::F16, Format::F32) => between::<F16, f32>,
        (Format::Bf16, Format::F32) => between::<Bf16, f32>,
        (Format::I8, Format::F32) => between::<i8, f32>,
        (Format::F32, Format::F16) => between::<f32, F16>,
        (Format::F32, Format::Bf16) => between::<f32, Bf16>,
        (Format::F32, Format::I8) => between::<f32, i8>,
        (Format::F16, Format::Bf16) => between::<F16, Bf16>,
        (Format::Bf16, Format::F16) => between::<Bf16, F16>,
        (Format::I8, Format::I16) => between::<Bits<i8>, i16>,
        (Format::U8, Format::I16) => between::<Bits<u8>, i16>,
        pair => unreachable!("no copy for {pair:?}"),
    };
    kernel(from, to);
}

/// Two blocks of one shape, whose elements have the sizes of `T` and `U`. `to` is exclusive.
struct Pair<T, U> {
    from: *const T,
    to: *mut U,
    from_strides: [usize; 2],
    to_strides: [usize; 2],
    shape: [usize; 2],
}

fn between<T: Lane, U: Lane>(from: &Block<'_>, to: &Block<'_>) {
    assert!(from.format.size() == size_of::<T>() && to.format.size() == size_of::<U>());
    let [rows, columns] = from.shape;
    let pair = Pair::<T, U> {
        from: from.start.cast(),
        to: to.start.cast_mut().cast(),
        from_strides: from.strides,
        to_strides: to.strides,
        shape: from.shape,
    };
    match (from.strides, to.strides) {
        ([_, 1], [_, 1])
            if from.format == to.format && columns * size_of::<T>() >= WORTH_MEMCPY =>
        {
            for row in 0..rows {
                // SAFETY: both blocks checked their rows, which are contiguous and of one type.
                unsafe {
                    pair.to.add(row * to.strides[0]).copy_from_nonoverlapping(
                        pair.from.add(row * from.strides[0]).cast(),
                        columns,
                    )
                };
            }
        }
        ([_, 0], [_, 1]) => dispatch!(|s| pair.repeating(s)),
        ([_, 1], [_, 1]) => dispatch!(|s| pair.along_rows(s)),
        ([1, _], [_, 1]) if rows.min(columns) >= WORTH_TRANSPOSING => {
            dispatch!(|s| pair.transposing(s))
        }
        _ => dispatch!(|s| pair.scattered(s)),
    }
}

impl<T: Lane, U: Lane> Pair<T, U> {
    #[inline(always)]
    fn along_rows<S: Simd>(&self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns] } = *self;
        for row in 0..rows {
            // SAFETY: both blocks checked their rows, and `between` found them contiguous.
            let (from, to) = unsafe {
                (
                    slice::from_raw_parts(from.add(row * from_strides[0]), columns),
                    slice::from_raw_parts_mut(to.add(row * to_strides[0]), columns),
                )
            };
            if columns < S::LANES {
                s.store(to, s.load(from));
                continue;
            }
            let (whole_from, whole_to) =
                (from.chunks_exact(S::LANES), to.chunks_exact_mut(S::LANES));
            for (from, to) in whole_from.zip(whole_to) {
                s.store(to, s.load(from));
            }
            // A last vector that overlaps is faster than a partial one.
            if !columns.is_multiple_of(S::LANES) {
                let last = columns - S::LANES;
                s.store(&mut to[last..], s.load(&from[last..]));
            }
        }
    }

    /// For one value a row in `from`, and contiguous rows in `to`.
    #[inline(always)]
    fn repeating<S: Simd>(&self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns] } = *self;
        for row in 0..rows {
            // SAFETY: both blocks checked their rows, and `between` found those of `to` contiguous.
            let (value, to) = unsafe {
                (
                    from.add(row * from_strides[0]).read(),
                    slice::from_raw_parts_mut(to.add(row * to_strides[0]), columns),
                )
            };
            to.fill(U::narrow(s, T::widen(s, &[value; MAX_LANES]))[0]);
        }
    }

    /// For contiguous columns in `from`, and contiguous rows in `to`.
    #[inline(always)]
    fn transposing<S: Simd>(&self, s: S) {
        let [rows, columns] = self.shape;
        for column in (0..columns).step_by(S::LANES) {
            for row in (0..rows).step_by(S::LANES) {
                // The last squares move back to be whole, if there is room.
                let row = row.min(rows.saturating_sub(S::LANES));
                let column = column.min(columns.saturating_sub(S::LANES));
                let size = [S::LANES.min(rows - row), S::LANES.min(columns - column)];
                if size == [S::LANES; 2] {
                    self.square(s, [row, column], [S::LANES; 2]);
                } else {
                    self.square(s, [row, column], size);
                }
            }
        }
    }

    #[inline(always)]
    fn square<S: Simd>(&self, s: S, [row, column]: [usize; 2], [height, width]: [usize; 2]) {
        let Self { from, to, from_strides, to_strides, .. } = *self;
        let mut vectors = [s.splat(0.0); MAX_LANES];
        for i in 0..width {
            // SAFETY: `transposing` clipped the square to the block, whose columns are contiguous.
            vectors[i] = s.load(unsafe {
                slice::from_raw_parts(from.add((column + i) * from_strides[1] + row), height)
            });
        }
        s.transpose(&mut vectors);
        for i in 0..height {
            // SAFETY: `transposing` clipped the square to the block, whose rows are contiguous.
            s.store(
                unsafe {
                    slice::from_raw_parts_mut(to.add((row + i) * to_strides[0] + column), width)
                },
                vectors[i],
            );
        }
    }

    #[inline(always)]
    fn scattered<S: Simd>(&self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns] } = *self;
        let mut gathered = [T::ZERO; MAX_LANES];
        for row in 0..rows {
            for first in (0..columns).step_by(S::LANES) {
                let count = S::LANES.min(columns - first);
                for lane in 0..count {
                    // SAFETY: the index lies in the shape that the block checked.
                    gathered[lane] = unsafe {
                        from.add(row * from_strides[0] + (first + lane) * from_strides[1]).read()
                    };
                }
                let converted = U::narrow(s, T::widen(s, &gathered));
                for lane in 0..count {
                    // SAFETY: the index lies in the shape that the block checked.
                    unsafe {
                        to.add(row * to_strides[0] + (first + lane) * to_strides[1])
                            .write(converted[lane])
                    };
                }
            }
        }
    }
}
