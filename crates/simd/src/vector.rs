//! The operations that depend on a tier's width.

use crate::{Lane, Lanewise, Token};

/// The lanes of the widest tier.
pub const MAX_LANES: usize = 16;

/// A zero-sized proof that the CPU has a tier. Only detection makes one, so its operations are safe.
pub trait Simd: Lanewise + Token {
    /// The 32-bit lanes in a vector.
    const LANES: usize;
    /// The architectural vector registers that a tile may count on.
    const REGISTERS: usize;
    /// Whether this is SSE2 or wasm. Their arithmetic is slow enough that small tiles keep it busy, so
    /// kernels are compiled in fewer shapes for them.
    const IS_MINIMAL: bool = Self::LANES == 4 && Self::REGISTERS < 32;
    /// Whether a multiply-add can take a factor from one lane of a vector, with no broadcast.
    const MULTIPLIES_BY_LANE: bool = false;

    /// The sum of the lanes, by adding the upper half to the lower until one is left.
    fn sum_lanes(self, x: Self::F32) -> f32;
    /// The largest lane. A NaN may be lost.
    fn max_lanes(self, x: Self::F32) -> f32;
    /// Transposes the square that the first `LANES` vectors form.
    fn transpose(self, rows: &mut [Self::F32; MAX_LANES]);

    /// Lane `i` is bit `i`. Higher bits are ignored.
    fn bits_to_mask(self, bits: u32) -> Self::Mask;
    /// Bit `i` is lane `i`.
    fn mask_to_bits(self, mask: Self::Mask) -> u32;

    /// The low 32 bits of each product.
    fn mul_int(self, a: Self::I32, b: Self::I32) -> Self::I32;

    /// Reads each lane as two `i16`, and adds their two products.
    fn dot_pairs(self, a: Self::I32, b: Self::I32) -> Self::I32;

    /// Makes a lane from byte `i` of each of four vectors, for every `i` in order.
    #[inline(always)]
    fn interleave_bytes(self, rows: [Self::I32; 4]) -> [Self::I32; 4] {
        let mut words = [[0; MAX_LANES]; 4];
        for row in 0..4 {
            self.store_int(&mut words[row], rows[row]);
        }
        let mut quads = [0; 4 * MAX_LANES];
        for i in 0..4 * Self::LANES {
            quads[i] = i32::from_le_bytes(words.map(|row| row[i / 4].to_le_bytes()[i % 4]));
        }
        [0, 1, 2, 3].map(|vector| self.load_int(&quads[vector * Self::LANES..]))
    }

    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::I32) -> Self::I32;

    /// Widens the bits of IEEE half-precision values.
    fn widen_f16(self, bits: &[i16; MAX_LANES]) -> Self::F32;
    /// Sign-extends.
    fn widen_i16(self, values: &[i16; MAX_LANES]) -> Self::I32;
    /// Sign-extends.
    fn widen_i8(self, values: &[i8; MAX_LANES]) -> Self::I32;
    /// Rounds to IEEE half precision, ties to even.
    fn narrow_f16(self, x: Self::F32) -> [i16; MAX_LANES];
    /// Narrows lanes that lie in the range of `i16`.
    fn narrow_i16(self, x: Self::I32) -> [i16; MAX_LANES];
    /// Narrows lanes that lie in the range of `i8`.
    fn narrow_i8(self, x: Self::I32) -> [i8; MAX_LANES];
    /// The first `LANES` values as a vector.
    fn vector(self, values: &[f32; MAX_LANES]) -> Self::F32;
    /// The lanes, followed by unspecified values.
    fn lanes(self, x: Self::F32) -> [f32; MAX_LANES];

    /// One of the first four lanes.
    #[inline(always)]
    fn lane(self, x: Self::F32, index: usize) -> f32 {
        self.lanes(x)[index]
    }

    /// Lane `i` takes the value of lane `i ^ distance`. `distance` is a constant below `LANES`.
    #[inline(always)]
    fn swap_lanes(self, x: Self::F32, distance: usize) -> Self::F32 {
        let lanes = self.lanes(x);
        self.vector(&std::array::from_fn(|lane| lanes[lane ^ distance]))
    }

    /// Sign-extends to pairs of `i16`, with `low` in each lane's lower half.
    #[inline(always)]
    fn pair_i8(self, low: &[i8; MAX_LANES], high: &[i8; MAX_LANES]) -> Self::I32 {
        (self.widen_i8(low) & self.splat_int(0xFFFF)) | self.shl(self.widen_i8(high), 16)
    }

    /// An optimisation barrier: returns `x`, but makes the compiler compute it here. Left to reorder
    /// a long loop, the compiler loads far ahead and spills accumulators to make room.
    #[inline(always)]
    fn barrier(self, x: Self::F32) -> Self::F32 {
        x
    }

    /// Like [`barrier`](Self::barrier), for integers.
    #[inline(always)]
    fn barrier_int(self, x: Self::I32) -> Self::I32 {
        self.as_ints(self.barrier(self.as_floats(x)))
    }

    /// The first `LANES` values. Panics if there are fewer. Unlike [`load`](Self::load), it costs
    /// the compiler next to nothing, which counts in a large unrolled loop.
    #[inline(always)]
    fn load_whole(self, values: &[f32]) -> Self::F32 {
        assert!(values.len() >= size_of::<Self::F32>() / 4);
        // SAFETY: the assertion covers the bytes, and a vector accepts any bits.
        unsafe { values.as_ptr().cast::<Self::F32>().read_unaligned() }
    }

    /// Stores to the first `LANES` values. Panics if there are fewer.
    #[inline(always)]
    fn store_whole(self, out: &mut [f32], x: Self::F32) {
        assert!(out.len() >= size_of::<Self::F32>() / 4);
        // SAFETY: the assertion covers the bytes, and a vector has no padding.
        unsafe { out.as_mut_ptr().cast::<Self::F32>().write_unaligned(x) }
    }

    /// Widens `LANES` values at `start`. Like [`load_whole`](Self::load_whole), it compiles quickly.
    ///
    /// # Safety
    ///
    /// That many values can be read there.
    #[inline(always)]
    unsafe fn load_at<T: Lane>(self, start: *const T) -> Self::F32 {
        // SAFETY: the function's own condition.
        T::widen(self, &unsafe { self.read_lanes(start) })
    }

    /// The `LANES` values at `start`, followed by zeros.
    ///
    /// # Safety
    ///
    /// That many values can be read there.
    #[inline(always)]
    unsafe fn read_lanes<T: Lane>(self, start: *const T) -> [T; MAX_LANES] {
        // SAFETY: a `Lane` accepts any bits, `values` has room, and the caller checked `start`.
        unsafe {
            let mut values: [T; MAX_LANES] = std::mem::zeroed();
            start.copy_to_nonoverlapping(values.as_mut_ptr(), Self::LANES);
            values
        }
    }

    /// Like [`load_whole`](Self::load_whole), for integers.
    #[inline(always)]
    fn load_int(self, values: &[i32]) -> Self::I32 {
        assert!(values.len() >= size_of::<Self::I32>() / 4);
        // SAFETY: the assertion covers the bytes, and a vector accepts any bits.
        unsafe { values.as_ptr().cast::<Self::I32>().read_unaligned() }
    }

    /// Like [`store_whole`](Self::store_whole), for integers.
    #[inline(always)]
    fn store_int(self, out: &mut [i32], x: Self::I32) {
        assert!(out.len() >= size_of::<Self::I32>() / 4);
        // SAFETY: the assertion covers the bytes, and a vector has no padding.
        unsafe { out.as_mut_ptr().cast::<Self::I32>().write_unaligned(x) }
    }

    /// The vector of `row` that holds the element `index % N`. With no bounds check to optimise away,
    /// it compiles several times faster than a slice's in an unrolled kernel.
    #[inline(always)]
    fn load_from<const N: usize>(self, row: &[f32; N], index: usize) -> Self::F32 {
        const { assert!(N.is_power_of_two() && N >= MAX_LANES) };
        // SAFETY: the mask leaves at most `N - LANES`, and a vector accepts any bits.
        unsafe { row.as_ptr().add(index & (N - Self::LANES)).cast::<Self::F32>().read_unaligned() }
    }

    /// Like [`load_from`](Self::load_from), for integers.
    #[inline(always)]
    fn load_int_from<const N: usize>(self, row: &[i32; N], index: usize) -> Self::I32 {
        const { assert!(N.is_power_of_two() && N >= MAX_LANES) };
        // SAFETY: the mask leaves at most `N - LANES`, and a vector accepts any bits.
        unsafe { row.as_ptr().add(index & (N - Self::LANES)).cast::<Self::I32>().read_unaligned() }
    }

    /// Fewer than `LANES` values, followed by zeros.
    #[inline(always)]
    fn pad<T: Lane>(self, values: &[T]) -> [T; MAX_LANES] {
        let mut padded = [T::ZERO; MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        padded
    }

    /// Fills `out`, which is shorter than `LANES`, from the start of `values`.
    #[inline(always)]
    fn trim<T: Lane>(self, out: &mut [T], values: [T; MAX_LANES]) {
        out.copy_from_slice(&values[..out.len()]);
    }

    /// A mask of the first `count` lanes.
    #[inline(always)]
    fn first(self, count: usize) -> Self::Mask {
        self.bits_to_mask((1 << count.min(Self::LANES)) - 1)
    }

    /// Widens the first `LANES` values. Lanes past the end of a shorter slice are zero.
    #[inline(always)]
    fn load<T: Lane>(self, values: &[T]) -> Self::F32 {
        if values.len() < Self::LANES {
            return T::widen(self, &self.pad(values));
        }
        // SAFETY: a shorter slice has returned above.
        unsafe { self.load_at(values.as_ptr()) }
    }

    /// Narrows `x` into the start of `out`, as far as it fits.
    #[inline(always)]
    fn store<T: Lane>(self, out: &mut [T], x: Self::F32) {
        let values = T::narrow(self, x);
        if out.len() < Self::LANES {
            return self.trim(out, values);
        }
        // SAFETY: a shorter slice has returned above, and `LANES` is at most `MAX_LANES`.
        unsafe { out.as_mut_ptr().copy_from_nonoverlapping(values.as_ptr(), Self::LANES) }
    }
}

/// Runs `body` with `range` set to each vector's part of `0..len`.
///
/// The body is expanded once for whole vectors and once for the tail, so that the main loop has
/// no length checks. A closure would have to be forced inline at both places.
#[macro_export]
macro_rules! each_vector {
    ($S:ty, $len:expr, |$range:ident| $body:expr) => {{
        let len: usize = $len;
        let lanes: usize = <$S as $crate::Simd>::LANES;
        let mut start = 0;
        while len >= lanes && start <= len - lanes {
            let $range = || start..start + lanes;
            $body;
            start += lanes;
        }
        if start < len {
            let $range = || start..len;
            $body;
        }
    }};
}
