//! Reading blocks as ggml lays them out. Each reader's comment lists a block's bytes in order.

use super::GROUP;
use super::fields::Fields;

/// Blocks of 256 subtract their minimum. Flipping the sign of its factor makes that an addition.
pub(super) const NEGATED: u16 = 0x8000;

#[inline(always)]
fn f16_bits(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Scale 2, signed codes 32.
pub(super) fn q8_0(blocks: &[u8], fields: &mut Fields) {
    let groups = fields.codes.as_chunks_mut::<GROUP>().0;
    for (index, (block, codes)) in blocks.as_chunks::<34>().0.iter().zip(groups).enumerate() {
        fields.factors[index] = f16_bits(block, 0);
        *codes = std::array::from_fn(|i| block[2 + i] ^ 0x80);
    }
}

/// Scale 2, perhaps a minimum 2, perhaps the fifth bits 4, nibbles 16.
pub(super) fn nibbles<const BYTES: usize, const FACTORS: usize>(
    blocks: &[u8],
    fields: &mut Fields,
) {
    let groups = fields.codes.as_chunks_mut::<GROUP>().0;
    for (index, (block, codes)) in blocks.as_chunks::<BYTES>().0.iter().zip(groups).enumerate() {
        for side in 0..FACTORS {
            fields.factors[index * FACTORS + side] = f16_bits(block, 2 * side);
        }
        let fifth_bits = &block[2 * FACTORS..BYTES - 16];
        for (&bits, eight) in fifth_bits.iter().zip(codes.as_chunks_mut::<8>().0) {
            // Spreads eight bits over eight bytes. The multiplication copies them to every byte,
            // the mask keeps bit `i` in byte `i`, and the addition carries that bit to the top of
            // its byte.
            let own = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
            *eight = ((own + 0x7F7F_7F7F_7F7F_7F7F) >> 3 & 0x1010_1010_1010_1010).to_le_bytes();
        }
        spread(&block[BYTES - 16..], 4, 0, codes);
    }
}

/// Exponent 1, nibbles 16.
pub(super) fn mxfp4(blocks: &[u8], fields: &mut Fields) {
    let groups = fields.codes.as_chunks_mut::<GROUP>().0;
    for (index, (block, codes)) in blocks.as_chunks::<17>().0.iter().zip(groups).enumerate() {
        fields.factors[index] = block[0].into();
        spread(&block[1..], 4, 0, codes);
    }
}

/// Calls [`spread`] on each run of `LEN` bytes, and the codes that belong to it.
#[inline(always)]
fn spread_each<const LEN: usize>(bytes: &[u8], width: usize, to: usize, codes: &mut [u8]) {
    for (bytes, codes) in bytes.as_chunks::<LEN>().0.iter().zip(codes.chunks_mut(LEN * 8 / width)) {
        spread(bytes, width, to, codes);
    }
}

/// Multipliers 16, codes 64, scale 2, minimum 2.
pub(super) fn q2_k(block: &[u8], fields: &mut Fields) {
    spread_each::<1>(&block[..16], 4, 0, &mut fields.multipliers);
    spread_each::<32>(&block[16..80], 2, 0, &mut fields.codes);
    fields.factors[0] = f16_bits(block, 80);
    fields.factors[1] = f16_bits(block, 82) ^ NEGATED;
}

/// Third bits 32, low bits 64, multipliers' low bits 8 and high bits 4, scale 2.
pub(super) fn q3_k(block: &[u8], fields: &mut Fields) {
    spread(&block[..32], 1, 2, &mut fields.codes);
    spread_each::<32>(&block[32..96], 2, 0, &mut fields.codes);
    spread(&block[96..104], 4, 0, &mut fields.multipliers);
    spread(&block[104..108], 2, 4, &mut fields.multipliers);
    fields.factors[0] = f16_bits(block, 108);
}

/// Scale 2, minimum 2, multipliers 12, for Q5_K the fifth bits 32, nibbles 128.
pub(super) fn q4_k_or_q5_k<const BYTES: usize>(block: &[u8], fields: &mut Fields) {
    let block = &block[..BYTES];
    fields.factors[0] = f16_bits(block, 0);
    fields.factors[1] = f16_bits(block, 2) ^ NEGATED;
    // The first four scales, and the first four minima, are the low six bits of a byte each. Each
    // of the last four has a nibble, and the top two bits of one of those bytes.
    for sub_block in 0..4 {
        for side in 0..2 {
            let byte = block[4 + 4 * side + sub_block];
            let nibble = block[12 + sub_block] >> (4 * side) & 15;
            fields.multipliers[2 * sub_block + side] = byte & 63;
            fields.multipliers[2 * (sub_block + 4) + side] = nibble | byte >> 6 << 4;
        }
    }
    spread(&block[16..BYTES - 128], 1, 4, &mut fields.codes);
    spread_each::<32>(&block[BYTES - 128..], 4, 0, &mut fields.codes);
}

/// Nibbles 128, high bits 64, signed multipliers 16, scale 2.
pub(super) fn q6_k(block: &[u8], fields: &mut Fields) {
    spread_each::<64>(&block[..128], 4, 0, &mut fields.codes);
    spread_each::<32>(&block[128..192], 2, 4, &mut fields.codes);
    for (multiplier, signed) in fields.multipliers.iter_mut().zip(&block[192..208]) {
        *multiplier = signed ^ 0x80;
    }
    fields.factors[0] = f16_bits(block, 208);
}

/// Scale 2, multipliers' high bits 2 and low bits 4, nibbles 128.
pub(super) fn iq4_xs(block: &[u8], fields: &mut Fields) {
    fields.factors[0] = f16_bits(block, 0);
    spread_each::<1>(&block[2..4], 2, 4, &mut fields.multipliers);
    spread_each::<1>(&block[4..8], 4, 0, &mut fields.multipliers);
    spread_each::<16>(&block[8..136], 4, 0, &mut fields.codes);
}

/// Sets `width` bits of each code, from its bit `to`. The lowest field of every byte comes first,
/// then the next field of every byte, and so on.
#[inline(always)]
fn spread(bytes: &[u8], width: usize, to: usize, codes: &mut [u8]) {
    let mask = u8::MAX >> (8 - width);
    for field in 0..8 / width {
        let codes = &mut codes[field * bytes.len()..][..bytes.len()];
        for i in 0..bytes.len() {
            codes[i] |= (bytes[i] >> (field * width) & mask) << to;
        }
    }
}
