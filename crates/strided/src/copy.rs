//! The one copy under conversion, packing and transposing.

use std::marker::PhantomData;
use std::slice;

use tilewise_dtypes::internal::Format;
use tilewise_simd::{Bf16, Bits, F16, Lane, MAX_LANES, Simd, convert, dispatch};

use crate::{MatMut, MatRef};

/// With fewer rows or columns than this, moving single elements beats transposing in registers.
const WORTH_TRANSPOSING: usize = 4;
/// From this many bytes, the C library's copy is as fast as ours.
const WORTH_MEMCPY: usize = 1024;

/// Copies `from` into `to`, converting. Equal formats keep their bits.
///
/// Besides the float pairs, it converts `i8` to and from `f32` (rounding, within ±127) and widens
/// bytes to `i16`. Panics on any other pair, or if the shapes differ.
#[inline]
pub fn copy(mut from: MatRef<'_>, mut to: MatMut<'_>) {
    let [rows, columns] = to.as_ref().shape();
    assert!(from.shape()[0] == rows && from.shape()[1] == columns);
    if rows == 0 || columns == 0 {
        return;
    }
    let [down, across] = to.as_ref().strides();
    if rows > 1 && (columns == 1 || (down == 1 && across != 1)) {
        from = from.transposed();
        to = to.transposed();
    }
    by_formats(&from, &mut to);
}

/// A row as contiguous `f32`: in place, or widened into `scratch`.
#[inline]
pub fn widened<'a>(row: MatRef<'a>, scratch: &'a mut [f32]) -> &'a [f32] {
    row.as_row(0).unwrap_or_else(|| {
        let scratch = &mut scratch[..row.shape()[1]];
        copy(row, MatMut::row(scratch));
        scratch
    })
}

fn by_formats(from: &MatRef<'_>, to: &mut MatMut<'_>) {
    let kernel = match (from.format(), to.as_ref().format()) {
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

fn between<T: Lane, U: Lane>(from: &MatRef<'_>, to: &mut MatMut<'_>) {
    let is_plain = from.format() == to.as_ref().format();
    let mut pair = Pair::<T, U>::new(from, to);
    let [rows, columns] = pair.shape;
    // SAFETY: each arm's pattern finds the strides that its method asks for.
    unsafe {
        match (pair.from_strides, pair.to_strides) {
            ([_, 1], [_, 1]) if is_plain && columns * size_of::<T>() >= WORTH_MEMCPY => {
                pair.as_bytes()
            }
            ([_, 0], [_, 1]) => dispatch!(|s| pair.repeating(s)),
            ([_, 1], [_, 1]) => dispatch!(|s| pair.along_rows(s)),
            ([_, 2], [_, 1]) => dispatch!(|s| pair.deinterleaving::<_, 2>(s)),
            // The weights and the windows of a convolution with four taps.
            ([_, 4], [_, 1]) if const { size_of::<T>() == 4 && size_of::<U>() == 4 } => {
                dispatch!(|s| pair.deinterleaving::<_, 4>(s))
            }
            ([1, _], [_, 1]) if rows.min(columns) >= WORTH_TRANSPOSING => {
                dispatch!(|s| pair.transposing(s))
            }
            _ => dispatch!(|s| pair.scattered(s)),
        }
    }
}

/// A matrix of `T` to read and one of `U` to write, of one shape that is not empty.
struct Pair<'a, T, U> {
    from: *const T,
    to: *mut U,
    from_strides: [usize; 2],
    to_strides: [usize; 2],
    shape: [usize; 2],
    borrow: PhantomData<&'a mut U>,
}

impl<'a, T: Lane, U: Lane> Pair<'a, T, U> {
    #[inline(always)]
    fn new(from: &'a MatRef<'_>, to: &'a mut MatMut<'_>) -> Self {
        let target = to.as_ref();
        let [rows, columns] = target.shape();
        assert!(from.format().size() == size_of::<T>() && target.format().size() == size_of::<U>());
        assert!(from.shape()[0] == rows && from.shape()[1] == columns && rows > 0 && columns > 0);
        Self {
            from: from.as_ptr().cast(),
            from_strides: from.strides(),
            to_strides: target.strides(),
            to: to.as_mut_ptr().cast(),
            shape: [rows, columns],
            borrow: PhantomData,
        }
    }

    /// # Safety
    ///
    /// Both have contiguous rows, and elements of one size.
    unsafe fn as_bytes(&mut self) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns], .. } = *self;
        for row in 0..rows {
            // SAFETY: both matrices checked their rows, which are contiguous by this method's safety condition.
            unsafe {
                let from = from.add(row * from_strides[0]);
                to.add(row * to_strides[0]).copy_from_nonoverlapping(from.cast(), columns);
            }
        }
    }

    /// # Safety
    ///
    /// Both have contiguous rows.
    #[inline(always)]
    unsafe fn along_rows<S: Simd>(&mut self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns], .. } = *self;
        for row in 0..rows {
            // SAFETY: both matrices checked their rows, which are contiguous by this method's safety condition.
            unsafe {
                let from = slice::from_raw_parts(from.add(row * from_strides[0]), columns);
                convert(s, from, slice::from_raw_parts_mut(to.add(row * to_strides[0]), columns));
            }
        }
    }

    /// Fills each row with the first value of its source.
    ///
    /// # Safety
    ///
    /// `to` has contiguous rows.
    #[inline(always)]
    unsafe fn repeating<S: Simd>(&mut self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns], .. } = *self;
        for row in 0..rows {
            // SAFETY: both matrices checked their rows, and the caller found this one contiguous.
            unsafe {
                let value = from.add(row * from_strides[0]).read();
                let to = slice::from_raw_parts_mut(to.add(row * to_strides[0]), columns);
                to.fill(U::narrow(s, T::widen(s, &[value; MAX_LANES]))[0]);
            }
        }
    }

    /// # Safety
    ///
    /// `from` has contiguous columns, and `to` contiguous rows.
    #[inline(always)]
    unsafe fn transposing<S: Simd>(&mut self, s: S) {
        let [rows, columns] = self.shape;
        for column in (0..columns).step_by(S::LANES) {
            for row in (0..rows).step_by(S::LANES) {
                // The last squares move back to be whole, if there is room.
                let row = row.min(rows.saturating_sub(S::LANES));
                let column = column.min(columns.saturating_sub(S::LANES));
                let size = [S::LANES.min(rows - row), S::LANES.min(columns - column)];
                // SAFETY: `size` is clipped to the shape, and the strides are this function's
                // safety condition.
                unsafe {
                    if size == [S::LANES; 2] {
                        self.square(s, [row, column], [S::LANES; 2]);
                    } else {
                        self.square(s, [row, column], size);
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// As [`transposing`](Self::transposing), and the square lies within the shape.
    #[inline(always)]
    unsafe fn square<S: Simd>(
        &mut self,
        s: S,
        [row, column]: [usize; 2],
        [height, width]: [usize; 2],
    ) {
        let Self { from, to, from_strides, to_strides, .. } = *self;
        let mut vectors = [s.splat(0.0); MAX_LANES];
        for i in 0..width {
            let offset = (column + i) * from_strides[1] + row;
            // SAFETY: the square lies in the source, whose columns are contiguous, by this
            // function's safety condition.
            vectors[i] = s.load(unsafe { slice::from_raw_parts(from.add(offset), height) });
        }
        s.transpose(&mut vectors);
        for i in 0..height {
            let offset = (row + i) * to_strides[0] + column;
            // SAFETY: the square lies in the target, whose rows are contiguous, by this function's
            // safety condition.
            s.store(unsafe { slice::from_raw_parts_mut(to.add(offset), width) }, vectors[i]);
        }
    }

    /// With a constant stride, the compiler gathers a vector by `STRIDE` loads and shuffles.
    ///
    /// # Safety
    ///
    /// `from` has that stride along its rows, and `to` contiguous rows.
    #[inline(always)]
    unsafe fn deinterleaving<S: Simd, const STRIDE: usize>(&mut self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns], .. } = *self;
        let mut gathered = [T::ZERO; 16 * MAX_LANES];
        for row in 0..rows {
            for first in (0..columns).step_by(gathered.len()) {
                let gathered = &mut gathered[..(columns - first).min(16 * MAX_LANES)];
                // SAFETY: these elements lie in the shape that both matrices checked, and the
                // strides are this function's safety condition.
                let to = unsafe {
                    let from = from.add(row * from_strides[0] + STRIDE * first);
                    gathered
                        .iter_mut()
                        .enumerate()
                        .for_each(|(index, out)| *out = from.add(STRIDE * index).read());
                    slice::from_raw_parts_mut(to.add(row * to_strides[0] + first), gathered.len())
                };
                convert(s, gathered, to);
            }
        }
    }

    #[inline(always)]
    fn scattered<S: Simd>(&mut self, s: S) {
        let Self { from, to, from_strides, to_strides, shape: [rows, columns], .. } = *self;
        let mut gathered = [T::ZERO; MAX_LANES];
        for row in 0..rows {
            for first in (0..columns).step_by(S::LANES) {
                let count = S::LANES.min(columns - first);
                for lane in 0..count {
                    let offset = row * from_strides[0] + (first + lane) * from_strides[1];
                    // SAFETY: the index lies in the shape that the matrix checked.
                    gathered[lane] = unsafe { from.add(offset).read() };
                }
                let converted = U::narrow(s, T::widen(s, &gathered));
                for lane in 0..count {
                    let offset = row * to_strides[0] + (first + lane) * to_strides[1];
                    // SAFETY: the index lies in the shape that the matrix checked.
                    unsafe { to.add(offset).write(converted[lane]) };
                }
            }
        }
    }
}
