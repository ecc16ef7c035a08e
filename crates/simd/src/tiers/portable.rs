//! 128-bit vectors through `wide`: SSE2, NEON or wasm SIMD, as the build's target has them.

use wide::bytemuck::cast;
use wide::{f32x4, i8x16, i16x8, i32x4};

use crate::{Features, Lanewise, MAX_LANES, Simd, Token};

/// The tier that every CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

impl super::Sealed for Portable {}

impl Token for Portable {
    const FEATURES: Features = Features::Baseline;
}

/// Moves an exponent between the biases of f16 and f32.
const REBIAS: i32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if b < a { a } else { b }
}

#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn pairwise(a: f32x4, b: f32x4, pick: fn(f32, f32) -> f32) -> f32x4 {
    let (a, b) = (a.to_array(), b.to_array());
    f32x4::from_array([pick(a[0], b[0]), pick(a[1], b[1]), pick(a[2], b[2]), pick(a[3], b[3])])
}

impl Lanewise for Portable {
    const HAS_FMA: bool =
        cfg!(any(target_feature = "fma", all(target_arch = "aarch64", target_feature = "neon")));
    type F32 = f32x4;
    type I32 = i32x4;
    type Mask = f32x4;

    operations! {
        fn splat(self, value: f32) -> f32x4 { f32x4::splat(value) }
        fn mul_add(self, a: f32x4, b: f32x4, c: f32x4) -> f32x4 {
            if Self::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
        }
        // `wide` does not say what its own make of NaN. On x86 these compile to one instruction.
        fn max(self, a: f32x4, b: f32x4) -> f32x4 { pairwise(a, b, larger) }
        fn min(self, a: f32x4, b: f32x4) -> f32x4 { pairwise(a, b, smaller) }
        fn lt(self, a: f32x4, b: f32x4) -> f32x4 { a.simd_lt(b) }
        fn eq(self, a: f32x4, b: f32x4) -> f32x4 { a.simd_eq(b) }
        fn lt_int(self, a: i32x4, b: i32x4) -> f32x4 { cast(a.simd_lt(b)) }
        fn select(self, mask: f32x4, yes: f32x4, no: f32x4) -> f32x4 { mask.select(yes, no) }
        fn as_ints(self, x: f32x4) -> i32x4 { cast(x) }
        fn as_floats(self, x: i32x4) -> f32x4 { cast(x) }
        fn to_float(self, x: i32x4) -> f32x4 { x.round_float() }
        fn shl(self, x: i32x4, count: i32) -> i32x4 { x << count }
        fn shr(self, x: i32x4, count: i32) -> i32x4 { x >> count }
        fn all(self, mask: f32x4) -> bool { self.mask_to_bits(mask) == 0xF }
    }
}

impl Simd for Portable {
    const LANES: usize = 4;
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };

    operations! {
        fn sum_lanes(self, x: f32x4) -> f32 {
            let [a, b, c, d] = x.to_array();
            (a + c) + (b + d)
        }
        fn max_lanes(self, x: f32x4) -> f32 {
            let [a, b, c, d] = x.to_array();
            larger(larger(a, c), larger(b, d))
        }
        fn transpose(self, rows: &mut [f32x4; MAX_LANES]) {
            let columns = f32x4::transpose([rows[0], rows[1], rows[2], rows[3]]);
            rows[..4].copy_from_slice(&columns);
        }
        fn bits_to_mask(self, bits: u32) -> f32x4 {
            let own_bit = i32x4::from_array([1, 2, 4, 8]);
            cast((i32x4::splat(bits.cast_signed()) & own_bit).simd_eq(own_bit))
        }
        fn mask_to_bits(self, mask: f32x4) -> u32 { mask.to_bitmask() }
        fn mul_int(self, a: i32x4, b: i32x4) -> i32x4 { a * b }
        fn dot_pairs(self, a: i32x4, b: i32x4) -> i32x4 { cast::<_, i16x8>(a).dot(cast(b)) }
        fn look_up(self, table: &[u8; 16], indices: i32x4) -> i32x4 {
            cast(cast::<_, i8x16>(*table).shuffle(cast::<_, wide::u8x16>(indices)))
        }
        fn vector(self, v: &[f32; MAX_LANES]) -> f32x4 { f32x4::from_array([v[0], v[1], v[2], v[3]]) }
        fn lanes(self, x: f32x4) -> [f32; MAX_LANES] { self.pad(&x.to_array()) }
        fn widen_i16(self, v: &[i16; MAX_LANES]) -> i32x4 {
            i32x4::from_array([v[0].into(), v[1].into(), v[2].into(), v[3].into()])
        }
        fn widen_i8(self, v: &[i8; MAX_LANES]) -> i32x4 {
            i32x4::from_array([v[0].into(), v[1].into(), v[2].into(), v[3].into()])
        }
        fn narrow_i16(self, x: i32x4) -> [i16; MAX_LANES] {
            let [a, b, c, d] = x.to_array();
            self.pad(&[a as i16, b as i16, c as i16, d as i16])
        }
        fn narrow_i8(self, x: i32x4) -> [i8; MAX_LANES] {
            let [a, b, c, d] = x.to_array();
            self.pad(&[a as i8, b as i8, c as i8, d as i8])
        }

        fn widen_f16(self, bits: &[i16; MAX_LANES]) -> f32x4 {
            let bits = self.widen_i16(bits);
            let magnitude = bits & i32x4::splat(0x7FFF);
            let special = i32x4::splat(0x7BFF).simd_lt(magnitude) & i32x4::splat(REBIAS);
            let normal = (magnitude << 13) + i32x4::splat(REBIAS) + special;
            // Converting the integer avoids arithmetic on f32 subnormals, which is slow.
            let subnormal = magnitude.round_float() * f32x4::splat(F16_MIN_NORMAL / 1024.0);
            let is_subnormal = self.lt_int(magnitude, i32x4::splat(0x400));
            self.flip_sign(is_subnormal.select(subnormal, cast(normal)), bits)
        }

        fn narrow_f16(self, x: f32x4) -> [i16; MAX_LANES] {
            // Everything from 65536 up rounds to infinity, as 65536 does.
            let magnitude = self.min(f32x4::splat(65536.0), x.abs());
            let bits = self.as_ints(magnitude);
            let to_even = i32x4::splat(0xFFF) + ((bits >> 13) & i32x4::splat(1));
            let normal = (bits - i32x4::splat(REBIAS) + to_even) >> 13;
            // The spacing of floats at 0.5 is that of f16 subnormals, so the addition rounds.
            let half = f32x4::splat(0.5);
            let subnormal = self.as_ints(magnitude + half) - self.as_ints(half);
            let nan = ((bits >> 13) & i32x4::splat(0x3FF)) | i32x4::splat(0x7E00);
            let finite = magnitude.simd_lt(f32x4::splat(F16_MIN_NORMAL)).select(self.as_floats(subnormal), cast(normal));
            let unsigned = self.as_ints(x.is_nan().select(self.as_floats(nan), finite));
            self.narrow_i16(unsigned | ((self.as_ints(x) >> 31) << 15))
        }
    }
}
