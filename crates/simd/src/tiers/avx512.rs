//! 512-bit vectors, with masked tails.

use std::arch::x86_64::*;
use std::mem::{transmute, transmute_copy};

use super::tokens::{Avx512, Avx512Bf16, Avx512Vnni, resize};
use crate::{Bf16Dots, Dots, Lane, Lanewise, MAX_LANES, Simd};

barrier!(__m512: zmm_reg, "avx512f", "/* {} */");
vector!(F(__m512): Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
vector!(I(__m512i): Add add _mm512_add_epi32, Sub sub _mm512_sub_epi32,
    BitAnd bitand _mm512_and_epi32, BitOr bitor _mm512_or_epi32, BitXor bitxor _mm512_xor_epi32);

impl Lanewise for Avx512 {
    const HAS_FMA: bool = true;
    const HAS_TABLES: bool = true;
    type F32 = F;
    type I32 = I;
    type Mask = __mmask16;

    operations! {
        fn scale_normal(self, x: F, n: F) -> F { self.scale(x, n) }
        fn all(self, mask: __mmask16) -> bool { self.mask_to_bits(mask) == 0xFFFF }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F { F(_mm512_set1_ps(value)) }
        fn mul_add(self, a: F, b: F, c: F) -> F { F(_mm512_fmadd_ps(a.0, b.0, c.0)) }
        fn max(self, a: F, b: F) -> F { F(_mm512_max_ps(a.0, b.0)) }
        fn min(self, a: F, b: F) -> F { F(_mm512_min_ps(a.0, b.0)) }
        fn lt(self, a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a.0, b.0) }
        fn eq(self, a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a.0, b.0) }
        fn lt_int(self, a: I, b: I) -> __mmask16 { _mm512_cmplt_epi32_mask(a.0, b.0) }
        fn select(self, mask: __mmask16, yes: F, no: F) -> F { F(_mm512_mask_blend_ps(mask, no.0, yes.0)) }
        fn as_ints(self, x: F) -> I { I(_mm512_castps_si512(x.0)) }
        fn as_floats(self, x: I) -> F { F(_mm512_castsi512_ps(x.0)) }
        fn to_float(self, x: I) -> F { F(_mm512_cvtepi32_ps(x.0)) }
        fn shl(self, x: I, count: i32) -> I { I(_mm512_sllv_epi32(x.0, _mm512_set1_epi32(count))) }
        fn shr(self, x: I, count: i32) -> I { I(_mm512_srav_epi32(x.0, _mm512_set1_epi32(count))) }
        fn scale(self, x: F, n: F) -> F { F(_mm512_scalef_ps(x.0, n.0)) }
        fn entries(self, table: &[f32; 32], indices: I) -> F {
            let [low, high] = transmute::<[f32; 32], [__m512; 2]>(*table);
            F(_mm512_permutex2var_ps(low, indices.0, high))
        }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    operations! {
        fn bits_to_mask(self, bits: u32) -> __mmask16 { bits as u16 }
        fn mask_to_bits(self, mask: __mmask16) -> u32 { mask.into() }
        fn vector(self, values: &[f32; MAX_LANES]) -> F { F(resize(*values)) }
        fn lanes(self, x: F) -> [f32; MAX_LANES] { resize(x.0) }
    }

    intrinsics! {
        fn sum_lanes(self, x: F) -> f32 {
            let x = _mm256_add_ps(_mm512_castps512_ps256(x.0), _mm512_extractf32x8_ps::<1>(x.0));
            let x = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
        }
        fn max_lanes(self, x: F) -> f32 {
            let x = _mm512_max_ps(x.0, _mm512_shuffle_f32x4::<0x4E>(x.0, x.0));
            let x = _mm512_max_ps(x, _mm512_shuffle_f32x4::<0xB1>(x, x));
            let x = _mm512_max_ps(x, _mm512_permute_ps::<0x4E>(x));
            _mm512_cvtss_f32(_mm512_max_ps(x, _mm512_permute_ps::<0xB1>(x)))
        }
        fn swap_lanes(self, x: F, distance: usize) -> F {
            let lanes = I(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
            F(_mm512_permutexvar_ps((lanes ^ self.splat_int(distance as i32)).0, x.0))
        }
        fn barrier(self, x: F) -> F { F(barrier(x.0)) }
        fn mul_int(self, a: I, b: I) -> I { I(_mm512_mullo_epi32(a.0, b.0)) }
        fn interleave_bytes(self, rows: [I; 4]) -> [I; 4] {
            // The unpacking instructions work within each 128 bits, so the lanes are first dealt out to those.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let [a, b] = [_mm512_permutexvar_epi32(order, rows[0].0), _mm512_permutexvar_epi32(order, rows[1].0)];
            let [c, d] = [_mm512_permutexvar_epi32(order, rows[2].0), _mm512_permutexvar_epi32(order, rows[3].0)];
            let [ab_low, ab_high] = [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)];
            let [cd_low, cd_high] = [_mm512_unpacklo_epi8(c, d), _mm512_unpackhi_epi8(c, d)];
            [
                I(_mm512_unpacklo_epi16(ab_low, cd_low)), I(_mm512_unpackhi_epi16(ab_low, cd_low)),
                I(_mm512_unpacklo_epi16(ab_high, cd_high)), I(_mm512_unpackhi_epi16(ab_high, cd_high)),
            ]
        }
        fn dot_pairs(self, a: I, b: I) -> I { I(_mm512_madd_epi16(a.0, b.0)) }
        fn look_up(self, table: &[u8; 16], indices: I) -> I { I(_mm512_shuffle_epi8(resize([*table; 4]), indices.0)) }
        // The plain intrinsic suppresses exceptions, and so cannot take its operand from memory.
        fn widen_f16(self, bits: &[i16; MAX_LANES]) -> F { F(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(resize(*bits))) }
        fn widen_i16(self, values: &[i16; MAX_LANES]) -> I { I(_mm512_cvtepi16_epi32(resize(*values))) }
        fn widen_i8(self, values: &[i8; MAX_LANES]) -> I { I(_mm512_cvtepi8_epi32(resize(*values))) }
        fn narrow_f16(self, x: F) -> [i16; MAX_LANES] { resize(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0)) }
        fn narrow_i16(self, x: I) -> [i16; MAX_LANES] { resize(_mm512_cvtepi32_epi16(x.0)) }
        fn narrow_i8(self, x: I) -> [i8; MAX_LANES] { resize(_mm512_cvtepi32_epi8(x.0)) }

        fn transpose(self, rows: &mut [F; MAX_LANES]) {
            // Four-by-four within each 128-bit quarter, then four-by-four of the quarters.
            let mut quarters = *rows;
            for group in [0, 4, 8, 12] {
                let a = rows[group].0;
                let b = rows[group + 1].0;
                let c = rows[group + 2].0;
                let d = rows[group + 3].0;
                let ab_low = _mm512_unpacklo_ps(a, b);
                let ab_high = _mm512_unpackhi_ps(a, b);
                let cd_low = _mm512_unpacklo_ps(c, d);
                let cd_high = _mm512_unpackhi_ps(c, d);
                quarters[group] = F(_mm512_shuffle_ps::<0x44>(ab_low, cd_low));
                quarters[group + 1] = F(_mm512_shuffle_ps::<0xEE>(ab_low, cd_low));
                quarters[group + 2] = F(_mm512_shuffle_ps::<0x44>(ab_high, cd_high));
                quarters[group + 3] = F(_mm512_shuffle_ps::<0xEE>(ab_high, cd_high));
            }
            for row in 0..4 {
                let a = quarters[row].0;
                let b = quarters[row + 4].0;
                let c = quarters[row + 8].0;
                let d = quarters[row + 12].0;
                let ab_even = _mm512_shuffle_f32x4::<0x88>(a, b);
                let ab_odd = _mm512_shuffle_f32x4::<0xDD>(a, b);
                let cd_even = _mm512_shuffle_f32x4::<0x88>(c, d);
                let cd_odd = _mm512_shuffle_f32x4::<0xDD>(c, d);
                rows[row] = F(_mm512_shuffle_f32x4::<0x88>(ab_even, cd_even));
                rows[row + 4] = F(_mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd));
                rows[row + 8] = F(_mm512_shuffle_f32x4::<0xDD>(ab_even, cd_even));
                rows[row + 12] = F(_mm512_shuffle_f32x4::<0xDD>(ab_odd, cd_odd));
            }
        }
    }

    #[inline(always)]
    fn pad<T: Lane>(self, values: &[T]) -> [T; MAX_LANES] {
        // SAFETY: the token proves the features, and the mask covers only bytes of `values`.
        // A `Lane` is at most four bytes and accepts any bits, so the vector covers the array.
        unsafe {
            transmute_copy(&_mm512_maskz_loadu_epi8(byte_mask(values), values.as_ptr().cast()))
        }
    }

    #[inline(always)]
    fn trim<T: Lane>(self, out: &mut [T], values: [T; MAX_LANES]) {
        let mut bytes = [0_u8; 64];
        // SAFETY: the token proves the features. A `Lane` is at most four bytes with no padding,
        // so `values` fits in `bytes`, and the mask covers only bytes of `out`.
        unsafe {
            bytes.as_mut_ptr().cast::<[T; MAX_LANES]>().write_unaligned(values);
            let vector = transmute::<[u8; 64], __m512i>(bytes);
            _mm512_mask_storeu_epi8(out.as_mut_ptr().cast(), byte_mask(out), vector);
        }
    }
}

impl Dots for Avx512 {
    extends!(Avx512);
    const NARROW: bool = true;
    const BIAS: i32 = 128;

    intrinsics! {
        // Two products of 255 would saturate, so each byte is centred and hands over its sign.
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I {
            let centred = _mm512_xor_si512(unsigned.0, _mm512_set1_epi8(i8::MIN));
            let flipped = _mm512_mask_sub_epi8(signed.0, _mm512_movepi8_mask(centred), _mm512_setzero_si512(), signed.0);
            sums + self.widen(I(_mm512_maddubs_epi16(_mm512_abs_epi8(centred), flipped)))
        }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I {
            I(_mm512_add_epi16(partial.0, _mm512_maddubs_epi16(small.0, signed.0)))
        }
    }
}

impl Dots for Avx512Vnni {
    extends!(Avx512);
    const NARROW: bool = false;
    const BIAS: i32 = 0;

    intrinsics! {
        fn add_quads(self, sums: I, unsigned: I, signed: I) -> I { I(_mm512_dpbusd_epi32(sums.0, unsigned.0, signed.0)) }
        fn add_small_quads(self, partial: I, small: I, signed: I) -> I { I(_mm512_dpbusd_epi32(partial.0, small.0, signed.0)) }
        fn add_pairs(self, sums: I, a: I, b: I) -> I { I(_mm512_dpwssd_epi32(sums.0, a.0, b.0)) }
    }
}

/// The place of each 16-bit element of two halves, when they alternate.
const ALTERNATING: [i16; 32] = {
    let mut places = [0; 32];
    let mut index = 0;
    while index < 32 {
        places[index] = (index / 2 + index % 2 * 16) as i16;
        index += 1;
    }
    places
};

impl Bf16Dots for Avx512Bf16 {
    extends!(Avx512);

    intrinsics! {
        fn add_products(self, sums: F, a: I, b: I) -> F {
            let [a, b] = transmute::<[__m512i; 2], [__m512bh; 2]>([a.0, b.0]);
            F(_mm512_dpbf16_ps(sums.0, a, b))
        }
        fn pair_across(self, first: F, second: F) -> I { I(_mm512_permutexvar_epi16(resize(ALTERNATING), self.pair_along(first, second).0)) }
        fn pair_along(self, first: F, second: F) -> I { I(transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second.0, first.0))) }
    }
}

/// One bit for each byte of `values`, up to 63 of them.
#[inline(always)]
fn byte_mask<T>(values: &[T]) -> __mmask64 {
    (1 << (size_of_val(values) % 64)) - 1
}
