//! XXH64, by Yann Collet's specification. It runs at the speed of memory, with no table.

const PRIMES: [u64; 5] = [
    0x9E37_79B1_85EB_CA87,
    0xC2B2_AE3D_27D4_EB4F,
    0x1656_67B1_9E37_79F9,
    0x85EB_CA77_C2B2_AE63,
    0x27D4_EB2F_1656_67C5,
];

/// The hash of `bytes`, whose length is a multiple of four.
pub fn xxh64(bytes: &[u8], seed: u64) -> u64 {
    let [p1, p2, p3, p4, p5] = PRIMES;
    let absorb = |lane: u64, word: u64| {
        lane.wrapping_add(word.wrapping_mul(p2)).rotate_left(31).wrapping_mul(p1)
    };
    let (words, half_word) = bytes.as_chunks::<8>();
    let (stripes, words) = words.as_chunks::<4>();

    let mut hash = seed.wrapping_add(p5);
    if !stripes.is_empty() {
        let mut lanes =
            [p1.wrapping_add(p2), p2, 0, p1.wrapping_neg()].map(|p| seed.wrapping_add(p));
        for stripe in stripes {
            lanes = std::array::from_fn(|i| absorb(lanes[i], u64::from_le_bytes(stripe[i])));
        }
        let rotated = lanes.iter().zip([1, 7, 12, 18]).map(|(lane, bits)| lane.rotate_left(bits));
        hash = rotated.fold(0, u64::wrapping_add);
        for lane in lanes {
            hash = (hash ^ absorb(0, lane)).wrapping_mul(p1).wrapping_add(p4);
        }
    }
    hash = hash.wrapping_add(bytes.len() as u64);
    for &word in words {
        hash ^= absorb(0, u64::from_le_bytes(word));
        hash = hash.rotate_left(27).wrapping_mul(p1).wrapping_add(p4);
    }
    if let Ok(half_word) = half_word.try_into() {
        hash ^= u64::from(u32::from_le_bytes(half_word)).wrapping_mul(p1);
        hash = hash.rotate_left(23).wrapping_mul(p2).wrapping_add(p3);
    }
    hash = (hash ^ hash >> 33).wrapping_mul(p2);
    hash = (hash ^ hash >> 29).wrapping_mul(p3);
    hash ^ hash >> 32
}

#[cfg(test)]
mod tests {
    /// The figures are those of the xxHash library.
    #[test]
    fn the_hash_is_xxh64() {
        let bytes: Vec<u8> = (0..200_u32).map(|i| (i * 7) as u8).collect();
        for (len, want) in [
            (0, 0xef46_db37_51d8_e999),
            (4, 0x8993_8d5d_1c06_716c),
            (8, 0xce26_a759_7a1e_a03f),
            (32, 0xc85d_335a_ce50_bdf8),
            (200, 0x706f_1b17_f084_985b),
        ] {
            assert_eq!(super::xxh64(&bytes[..len], len as u64), want, "{len} bytes");
        }
    }
}
