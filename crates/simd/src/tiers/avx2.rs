//! 256-bit vectors. Tails go through the stack: masked loads may fault on some CPUs and emulators.

use std::arch::x86_64::*;

use super::tokens::{Avx2, AvxVnni, resize};
use crate::{Dots, Lanewise, MAX_LANES, Simd};

barrier!(__m256: ymm_reg, "avx", "/* {} */");
vector!(F(__m256): Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
vector!(I(__m256i): Add add _mm256_add_epi32, Sub sub _mm256_sub_epi32,
    BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256, BitXor bitxor _mm256_xor_si256);

impl Lanewise for Avx2 {
    const HAS_FMA: bool = true;
    type F32 = F;
    type I32 = I;
    type Mask = F;

    operations! {
        fn all(self, mask: F) -> bool { self.mask_to_bits(mask) == 0xFF }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F { F(_mm256_set1_ps(value)) }
        fn mul_add(self, a: F, b: F, c: F) -> F { F(_mm256_fmadd_ps(a.0, b.0, c.0)) }
        fn max(self, a: F, b: F) -> F { F(_mm256_max_ps(a.0, b.0)) }
        fn min(self, a: F, b: F) -> F { F(_mm256_min_ps(a.0, b.0)) }
        fn lt(self, a: F, b: F) -> F { F(_mm256_cmp_ps::<_CMP_LT_OQ>(a.0, b.0)) }
        fn eq(self, a: F, b: F) -> F { F(_mm256_cmp_ps::<_CMP_EQ_OQ>(a.0, b.0)) }
        fn lt_int(self, a: I, b: I) -> F { self.as_floats(I(_mm256_cmpgt_epi32(b.0, a.0))) }
        fn select(self, mask: F, yes: F, no: F) -> F { F(_mm256_blendv_ps(no.0, yes.0, mask.0)) }
        fn as_ints(self, x: F) -> I { I(_mm256_castps_si256(x.0)) }
        fn as_floats(self, x: I) -> F { F(_mm256_castsi256_ps(x.0)) }
        fn to_float(self, x: I) -> F { F(_mm256_cvtepi32_ps(x.0)) }
        fn shl(self, x: I, count: i32) -> I { I(_mm256_sllv_epi32(x.0, _mm256_set1_epi32(count))) }
        fn shr(self, x: I, count: i32) -> I { I(_mm256_srav_epi32(x.0, _mm256_set1_epi32(count))) }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    operations! {
        fn vector(self, values: &[f32; MAX_LANES]) -> F { F(resize(*values)) }
        fn lanes(self, x: F) -> [f32; MAX_LANES] { resize(x.0) }
    }

    intrinsics! {
        fn sum_lanes(self, x: F) -> f32 {
            let x = _mm_add_ps(_mm256_castps256_ps128(x.0), _mm256_extractf128_ps::<1>(x.0));
            let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
        }
        fn max_lanes(self, x: F) -> f32 {
            let x = _mm_max_ps(_mm256_castps256_ps128(x.0), _mm256_extractf128_ps::<1>(x.0));
            let x = _mm_max_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)))
        }
        fn bits_to_mask(self, bits: u32) -> F {
            let own_bit = I(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128));
            self.as_floats(I(_mm256_cmpeq_epi32((self.splat_int(bits.cast_signed()) & own_bit).0, own_bit.0)))
        }
        fn mask_to_bits(self, mask: F) -> u32 { _mm256_movemask_ps(mask.0).cast_unsigned() }
        fn swap_lanes(self, x: F, distance: usize) -> F {
            let lanes = I(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            F(_mm256_permutevar8x32_ps(x.0, (lanes ^ self.splat_int(distance as i32)).0))
        }
        fn barrier(self, x: F) -> F { F(barrier(x.0)) }
        fn mul_int(self, a: I, b: I) -> I { I(_mm256_mullo_epi32(a.0, b.0)) }
        fn interleave_bytes(self, rows: [I; 4]) -> [I; 4] {
            // The unpacking instructions work within each 128 bits, so the lanes are first dealt out to those.
            let order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
            let [a, b] = [_mm256_permutevar8x32_epi32(rows[0].0, order), _mm256_permutevar8x32_epi32(rows[1].0, order)];
            let [c, d] = [_mm256_permutevar8x32_epi32(rows[2].0, order), _mm256_permutevar8x32_epi32(rows[3].0, order)];
            let [ab_low, ab_high] = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
            let [cd_low, cd_high] = [_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)];
            [
                I(_mm256_unpacklo_epi16(ab_low, cd_low)), I(_mm256_unpackhi_epi16(ab_low, cd_low)),
                I(_mm256_unpacklo_epi16(ab_high, cd_high)), I(_mm256_unpackhi_epi16(ab_high, cd_high)),
            ]
        }
        fn dot_pairs(self, a: I, b: I) -> I { I(_mm256_madd_epi16(a.0, b.0)) }
        fn look_up(self, table: &[u8; 16], indices: I) -> I { I(_mm256_shuffle_epi8(resize([*table; 2]), indices.0)) }
        fn widen_f16(self, bits: &[i16; MAX_LANES]) -> F { F(_mm256_cvtph_ps(resize(*bits))) }
        fn widen_i16(self, values: &[i16; MAX_LANES]) -> I { I(_mm256_cvtepi16_epi32(resize(*values))) }
        fn widen_i8(self, values: &[i8; MAX_LANES]) -> I { I(_mm256_cvtepi8_epi32(resize(*values))) }
        fn pair_i8(self, low: &[i8; MAX_LANES], high: &[i8; MAX_LANES]) -> I {
            I(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(resize(*low), resize(*high))))
        }
        fn narrow_f16(self, x: F) -> [i16; MAX_LANES] { resize(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0)) }
        fn narrow_i16(self, x: I) -> [i16; MAX_LANES] {
            resize(_mm_packs_epi32(_mm256_castsi256_si128(x.0), _mm256_extracti128_si256::<1>(x.0)))
        }
        fn narrow_i8(self, x: I) -> [i8; MAX_LANES] {
            let halves = resize(self.narrow_i16(x));
            resize(_mm_packs_epi16(halves, halves))
        }

        fn transpose(self, rows: &mut [F; MAX_LANES]) {
            // Four-by-four within each 128-bit half, then two-by-two of the halves.
            let mut halves = *rows;
            for group in [0, 4] {
                let a = rows[group].0;
                let b = rows[group + 1].0;
                let c = rows[group + 2].0;
                let d = rows[group + 3].0;
                let ab_low = _mm256_unpacklo_ps(a, b);
                let ab_high = _mm256_unpackhi_ps(a, b);
                let cd_low = _mm256_unpacklo_ps(c, d);
                let cd_high = _mm256_unpackhi_ps(c, d);
                halves[group] = F(_mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                halves[group + 1] = F(_mm256_shuffle_ps::<0xEE>(ab_low, cd_low));
                halves[group + 2] = F(_mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                halves[group + 3] = F(_mm256_shuffle_ps::<0xEE>(ab_high, cd_high));
            }
            for row in 0..4 {
                rows[row] = F(_mm256_permute2f128_ps::<0x20>(halves[row].0, halves[row + 4].0));
                rows[row + 4] = F(_mm256_permute2f128_ps::<0x31>(halves[row].0, halves[row + 4].0));
            }
        }
    }
}

impl Dots for Avx2 {
    extends!(Avx2);
    const NARROW: bool = true;
    const BIAS: i32 = 128;

    intrinsics! {
        // Two products of 255 would saturate, so each byte is centred and hands over its sign.
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I {
            let centred = _mm256_xor_si256(unsigned.0, _mm256_set1_epi8(i8::MIN));
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(signed.0, centred));
            sums + self.widen(I(pairs))
        }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I {
            I(_mm256_add_epi16(partial.0, _mm256_maddubs_epi16(small.0, signed.0)))
        }
    }
}

impl Dots for AvxVnni {
    extends!(Avx2);
    const NARROW: bool = false;
    const BIAS: i32 = 0;

    intrinsics! {
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I { I(_mm256_dpbusd_avx_epi32(sums.0, unsigned.0, signed.0)) }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I { I(_mm256_dpbusd_avx_epi32(partial.0, small.0, signed.0)) }
        fn add_pairs(self, sums: I, a: I, b: I) -> I { I(_mm256_dpwssd_avx_epi32(sums.0, a.0, b.0)) }
    }
}
