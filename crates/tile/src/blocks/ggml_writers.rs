//! Writing blocks as ggml lays them out. Each function is the inverse of its namesake in `ggml.rs`,
//! and writes to bytes that are zero.

use super::GROUP;
use super::fields::Fields;
use super::ggml::NEGATED;

fn put_f16(bytes: &mut [u8], at: usize, bits: u16) {
    bytes[at..at + 2].copy_from_slice(&bits.to_le_bytes());
}

pub(super) fn q8_0(fields: &Fields, blocks: &mut [u8]) {
    let groups = blocks.chunks_exact_mut(34).zip(fields.codes.chunks(GROUP));
    for ((block, codes), &scale) in groups.zip(&fields.factors) {
        put_f16(block, 0, scale);
        block[2..].iter_mut().zip(codes).for_each(|(byte, code)| *byte = code ^ 0x80);
    }
}

pub(super) fn nibbles<const BYTES: usize, const FACTORS: usize>(
    fields: &Fields,
    blocks: &mut [u8],
) {
    let groups = blocks.chunks_exact_mut(BYTES).zip(fields.codes.chunks(GROUP));
    for ((block, codes), factors) in groups.zip(fields.factors.chunks(FACTORS)) {
        (0..FACTORS).for_each(|side| put_f16(block, 2 * side, factors[side]));
        gather_each(1, codes, [1, 4], &mut block[2 * FACTORS..BYTES - 16]);
        gather_each(16, codes, [4, 0], &mut block[BYTES - 16..]);
    }
}

pub(super) fn mxfp4(fields: &Fields, blocks: &mut [u8]) {
    let groups = blocks.chunks_exact_mut(17).zip(fields.codes.chunks(GROUP));
    for ((block, codes), &exponent) in groups.zip(&fields.factors) {
        block[0] = exponent as u8;
        gather_each(16, codes, [4, 0], &mut block[1..]);
    }
}

pub(super) fn q2_k(fields: &Fields, block: &mut [u8]) {
    gather_each(1, &fields.multipliers, [4, 0], &mut block[..16]);
    gather_each(32, &fields.codes, [2, 0], &mut block[16..80]);
    put_f16(block, 80, fields.factors[0]);
    put_f16(block, 82, fields.factors[1] ^ NEGATED);
}

pub(super) fn q3_k(fields: &Fields, block: &mut [u8]) {
    gather_each(32, &fields.codes, [1, 2], &mut block[..32]);
    gather_each(32, &fields.codes, [2, 0], &mut block[32..96]);
    gather_each(8, &fields.multipliers, [4, 0], &mut block[96..104]);
    gather_each(4, &fields.multipliers, [2, 4], &mut block[104..108]);
    put_f16(block, 108, fields.factors[0]);
}

pub(super) fn q4_k_or_q5_k<const BYTES: usize>(fields: &Fields, block: &mut [u8]) {
    put_f16(block, 0, fields.factors[0]);
    put_f16(block, 2, fields.factors[1] ^ NEGATED);
    for sub_block in 0..4 {
        for side in 0..2 {
            let [early, late] =
                [sub_block, sub_block + 4].map(|it| fields.multipliers[2 * it + side]);
            block[4 + 4 * side + sub_block] = early | late >> 4 << 6;
            block[12 + sub_block] |= (late & 15) << (4 * side);
        }
    }
    gather_each(32, &fields.codes, [1, 4], &mut block[16..BYTES - 128]);
    gather_each(32, &fields.codes, [4, 0], &mut block[BYTES - 128..]);
}

pub(super) fn q6_k(fields: &Fields, block: &mut [u8]) {
    gather_each(64, &fields.codes, [4, 0], &mut block[..128]);
    gather_each(32, &fields.codes, [2, 4], &mut block[128..192]);
    block[192..208].iter_mut().zip(fields.multipliers).for_each(|(byte, it)| *byte = it ^ 0x80);
    put_f16(block, 208, fields.factors[0]);
}

pub(super) fn iq4_xs(fields: &Fields, block: &mut [u8]) {
    put_f16(block, 0, fields.factors[0]);
    gather_each(1, &fields.multipliers, [2, 4], &mut block[2..4]);
    gather_each(1, &fields.multipliers, [4, 0], &mut block[4..8]);
    gather_each(16, &fields.codes, [4, 0], &mut block[8..136]);
}

/// Fills each run of `len` bytes with the bit field of `width` bits that starts at bit `from` of the
/// run's codes. The first `len` codes go to the lowest field of each byte, the next `len` above them, and so on.
#[inline(always)]
fn gather_each(len: usize, codes: &[u8], [width, from]: [usize; 2], bytes: &mut [u8]) {
    let mask = u8::MAX >> (8 - width);
    for (bytes, codes) in bytes.chunks_exact_mut(len).zip(codes.chunks(len * 8 / width)) {
        for (field, codes) in codes.chunks_exact(len).enumerate() {
            for (byte, code) in bytes.iter_mut().zip(codes) {
                *byte |= (code >> from & mask) << (field * width);
            }
        }
    }
}
