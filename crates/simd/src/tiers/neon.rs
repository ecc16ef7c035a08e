//! Arm's 128-bit vectors, and the products of bytes that extend them.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::tokens::{I8mm, Neon, Sdot, resize};
use crate::{Dots, Lanewise, MAX_LANES, Simd};

barrier!(float32x4_t: vreg, "neon", "/* {:v} */");
vector!(F(float32x4_t): Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
vector!(I(int32x4_t): Add add vaddq_s32, Sub sub vsubq_s32,
    BitAnd bitand vandq_s32, BitOr bitor vorrq_s32, BitXor bitxor veorq_s32);

const LANE_BITS: [u32; 4] = [1, 2, 4, 8];

impl Lanewise for Neon {
    const HAS_FMA: bool = true;
    type F32 = F;
    type I32 = I;
    type Mask = uint32x4_t;

    intrinsics! {
        fn splat(self, value: f32) -> F { F(vdupq_n_f32(value)) }
        fn mul_add(self, a: F, b: F, c: F) -> F { F(vfmaq_f32(c.0, a.0, b.0)) }
        fn max(self, a: F, b: F) -> F { F(vmaxq_f32(a.0, b.0)) }
        fn min(self, a: F, b: F) -> F { F(vminq_f32(a.0, b.0)) }
        fn lt(self, a: F, b: F) -> uint32x4_t { vcltq_f32(a.0, b.0) }
        fn eq(self, a: F, b: F) -> uint32x4_t { vceqq_f32(a.0, b.0) }
        fn lt_int(self, a: I, b: I) -> uint32x4_t { vcltq_s32(a.0, b.0) }
        fn select(self, mask: uint32x4_t, yes: F, no: F) -> F { F(vbslq_f32(mask, yes.0, no.0)) }
        fn as_ints(self, x: F) -> I { I(vreinterpretq_s32_f32(x.0)) }
        fn as_floats(self, x: I) -> F { F(vreinterpretq_f32_s32(x.0)) }
        fn to_float(self, x: I) -> F { F(vcvtq_f32_s32(x.0)) }
        fn shl(self, x: I, count: i32) -> I { I(vshlq_s32(x.0, vdupq_n_s32(count))) }
        fn shr(self, x: I, count: i32) -> I { I(vshlq_s32(x.0, vdupq_n_s32(-count))) }
        fn all(self, mask: uint32x4_t) -> bool { vminvq_u32(mask) != 0 }
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const MULTIPLIES_BY_LANE: bool = true;

    operations! {
        fn vector(self, values: &[f32; MAX_LANES]) -> F { F(resize(*values)) }
        fn lanes(self, x: F) -> [f32; MAX_LANES] { resize(x.0) }
        fn widen_f16(self, bits: &[i16; MAX_LANES]) -> F { F(from_halves(resize(*bits))) }
        fn narrow_f16(self, x: F) -> [i16; MAX_LANES] { resize(to_halves(x.0)) }
    }

    intrinsics! {
        fn sum_lanes(self, x: F) -> f32 { vaddv_f32(vadd_f32(vget_low_f32(x.0), vget_high_f32(x.0))) }
        fn max_lanes(self, x: F) -> f32 { vmaxvq_f32(x.0) }
        fn bits_to_mask(self, bits: u32) -> uint32x4_t { vtstq_u32(vdupq_n_u32(bits), resize(LANE_BITS)) }
        fn mask_to_bits(self, mask: uint32x4_t) -> u32 { vaddvq_u32(vandq_u32(mask, resize(LANE_BITS))) }
        fn lane(self, x: F, index: usize) -> f32 {
            [vgetq_lane_f32::<0>(x.0), vgetq_lane_f32::<1>(x.0), vgetq_lane_f32::<2>(x.0), vgetq_lane_f32::<3>(x.0)][index]
        }
        fn barrier(self, x: F) -> F { F(barrier(x.0)) }
        fn mul_int(self, a: I, b: I) -> I { I(vmulq_s32(a.0, b.0)) }
        fn interleave_bytes(self, rows: [I; 4]) -> [I; 4] {
            let [ab_low, ab_high]: [int16x8_t; 2] = transmute::<int8x16x2_t, _>(vzipq_s8(resize(rows[0].0), resize(rows[1].0)));
            let [cd_low, cd_high]: [int16x8_t; 2] = transmute::<int8x16x2_t, _>(vzipq_s8(resize(rows[2].0), resize(rows[3].0)));
            transmute::<[int16x8x2_t; 2], [I; 4]>([vzipq_s16(ab_low, cd_low), vzipq_s16(ab_high, cd_high)])
        }
        fn dot_pairs(self, a: I, b: I) -> I {
            let a = vreinterpretq_s16_s32(a.0);
            let b = vreinterpretq_s16_s32(b.0);
            I(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        }
        fn look_up(self, table: &[u8; 16], indices: I) -> I { I(vreinterpretq_s32_u8(vqtbl1q_u8(resize(*table), vreinterpretq_u8_s32(indices.0)))) }
        fn widen_i16(self, values: &[i16; MAX_LANES]) -> I { I(vmovl_s16(resize(*values))) }
        fn widen_i8(self, values: &[i8; MAX_LANES]) -> I { I(vmovl_s16(vget_low_s16(vmovl_s8(resize(*values))))) }
        fn pair_i8(self, low: &[i8; MAX_LANES], high: &[i8; MAX_LANES]) -> I {
            I(vreinterpretq_s32_s16(vmovl_s8(vzip1_s8(resize(*low), resize(*high)))))
        }
        fn narrow_i16(self, x: I) -> [i16; MAX_LANES] { resize(vmovn_s32(x.0)) }
        fn narrow_i8(self, x: I) -> [i8; MAX_LANES] {
            let halves = vmovn_s32(x.0);
            resize(vmovn_s16(vcombine_s16(halves, halves)))
        }

        fn transpose(self, rows: &mut [F; MAX_LANES]) {
            let float32x4x2_t(ac_low, ac_high) = vzipq_f32(rows[0].0, rows[2].0);
            let float32x4x2_t(bd_low, bd_high) = vzipq_f32(rows[1].0, rows[3].0);
            rows[0] = F(vzip1q_f32(ac_low, bd_low));
            rows[1] = F(vzip2q_f32(ac_low, bd_low));
            rows[2] = F(vzip1q_f32(ac_high, bd_high));
            rows[3] = F(vzip2q_f32(ac_high, bd_high));
        }
    }
}

impl Dots for Sdot {
    extends!(Neon);
    const NARROW: bool = false;
    const BIAS: i32 = 128;

    intrinsics! {
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I { I(sdot(sums.0, veorq_s32(unsigned.0, vdupq_n_s32(!0x7F7F_7F7F)), signed.0)) }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I { I(sdot(partial.0, small.0, signed.0)) }
    }
}

impl Dots for I8mm {
    extends!(Neon);
    const NARROW: bool = false;
    const BIAS: i32 = 0;
    const HAS_OCTETS: bool = true;

    intrinsics! {
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I { I(usdot(sums.0, unsigned.0, signed.0)) }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I { I(sdot(partial.0, small.0, signed.0)) }
        fn add_octets(self, sums: I, unsigned: I, signed: I) -> I { I(usmmla(sums.0, unsigned.0, signed.0)) }
        fn splat_octets(self, octets: [[i32; 2]; 2]) -> I { I(vcombine_s32(resize(octets[0]), resize(octets[1]))) }
        fn zip(self, x: [I; 2]) -> [I; 2] { [I(vzip1q_s32(x[0].0, x[1].0)), I(vzip2q_s32(x[0].0, x[1].0))] }
        fn unzip(self, x: [I; 2]) -> [I; 2] { [I(vuzp1q_s32(x[0].0, x[1].0)), I(vuzp2q_s32(x[0].0, x[1].0))] }
    }
}

// The intrinsics for the following instructions are not stable.

#[inline(always)]
fn from_halves(halves: int16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction is in every 64-bit Arm CPU, and touches only its registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    }
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> int16x4_t {
    let halves;
    // SAFETY: the instruction is in every 64-bit Arm CPU, and touches only its registers.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack));
    }
    halves
}

/// Declares an instruction that adds products of bytes to `sums`.
macro_rules! byte_product {
    ($name:ident, $feature:tt) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: this function has the feature, and the instruction touches only its registers.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                    inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
byte_product!(sdot, "dotprod");
byte_product!(usdot, "i8mm");
byte_product!(usmmla, "i8mm");
