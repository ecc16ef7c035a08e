//! The kinds of codes, and how a kernel gets a quad of them from their words.
//!
//! One column's group of 32 codes of `n` bits takes `n` words. If `n` is not a power of two, each
//! code is split into a low and a high bit field. Within a word, byte `i` holds bits of the `i`th
//! code of several quads, from its lowest bit up. The words are stored in the order in which the
//! kernel first needs them. For example, six-bit codes are:
//!
//! ```text
//! word 0     word 1     word 2     word 3     word 4     word 5
//! 3322 1100  1111 0000  3333 2222  7766 5544  5555 4444  7777 6666     each byte, by quad
//! high       low        low        high       low        low
//! ```
//!
//! The order matters: in any other, Zen 4 reads the weights for a single row at half the speed.

use std::marker::PhantomData;

use tilewise_simd::Simd;

use super::{QUADS, WordRow};

#[derive(Clone, Copy, Debug)]
pub(super) struct Codes {
    pub(super) bits: usize,
    /// The weights that share a scale.
    pub(super) sub_block: usize,
    /// What is taken off each code, after the table.
    pub(super) offset: i32,
    pub(super) has_minimum: bool,
    /// The largest code, after the table.
    pub(super) largest: i32,
    pub(super) table: Option<&'static [u8; 16]>,
}

impl Codes {
    const fn centred(bits: usize, sub_block: usize) -> Self {
        let largest = (1 << bits) - 1;
        Self { bits, sub_block, offset: 1 << (bits - 1), has_minimum: false, largest, table: None }
    }

    const fn from_minimum(bits: usize, sub_block: usize) -> Self {
        Self { offset: 0, has_minimum: true, ..Self::centred(bits, sub_block) }
    }

    /// 2 if each scale comes with a minimum, else 1.
    #[inline(always)]
    pub(super) const fn coefficient_count(&self) -> usize {
        1 + self.has_minimum as usize
    }

    /// Whether a code can be 128 or more. Then `vpmaddubsw` could saturate, and `sdot` would take
    /// it as negative.
    pub(super) const fn is_wide(&self) -> bool {
        self.largest >= 128
    }

    /// Where the high and the low bits of a quad lie. The high ones may have no width.
    #[inline(always)]
    pub(super) const fn parts(&self, quad: usize) -> [BitField; 2] {
        let low = 1 << self.bits.ilog2();
        let high = self.bits - low;
        let high_word = quad * high / 8;
        let highs_so_far = if high == 0 { 0 } else { high_word + 1 };
        // Only six bits have a second high word, which follows half of the low ones.
        let lows_before_high = high_word * low / 2;
        [
            BitField {
                word: high_word + lows_before_high,
                stored_at: quad * high % 8,
                width: high,
                at: low,
            },
            BitField {
                word: quad * low / 8 + highs_so_far,
                stored_at: quad * low % 8,
                width: low,
                at: 0,
            },
        ]
    }
}

/// Some bits of a quad's codes.
#[derive(Clone, Copy)]
pub(super) struct BitField {
    pub(super) word: usize,
    /// The position of the field's lowest bit in each byte of the word (`stored_at`), and in the
    /// code (`at`).
    pub(super) stored_at: usize,
    pub(super) at: usize,
    pub(super) width: usize,
}

impl BitField {
    /// The part's bits in four codes.
    #[inline(always)]
    pub(super) const fn mask(&self) -> u32 {
        (((1 << self.width) - 1) << self.at) * 0x0101_0101
    }
}

/// Expands `body` for each index below eight. The compiler would leave this loop rolled.
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        eight_times!([0, 1, 2, 3, 4, 5, 6, 7], |$index| $body)
    };
    ([$($value:literal),+], |$index:ident| $body:block) => {
        $({
            const $index: usize = $value;
            $body
        })+
    };
}
pub(super) use eight_times;

/// [`Codes`] as a type, so that a kernel is compiled for them.
pub(super) trait Coding {
    const CODES: Codes;
    /// The cache lines to prefetch for each group of a panel. Its codes take four for each bit. Its
    /// share of the scales is about three more: 2 in Q4_0 and Q4_K, and 2.25 in Q6_K.
    const LINES_PER_GROUP: usize = 4 * Self::CODES.bits + 3;
    const IS_STAGED: bool = false;
    /// The [parts](Codes::parts) of every quad.
    const PARTS: [[BitField; 2]; QUADS] = {
        let mut parts = [Self::CODES.parts(0); QUADS];
        eight_times!(|QUAD| { parts[QUAD] = Self::CODES.parts(QUAD) });
        parts
    };
}

macro_rules! codings {
    ($($name:ident = $codes:expr;)*) => {$(
        pub(super) enum $name {}

        impl Coding for $name {
            const CODES: Codes = $codes;
        }
    )*};
}

codings! {
    TwoFromMinimum = Codes::from_minimum(2, 16);
    Three = Codes::centred(3, 16);
    Four = Codes::centred(4, 32);
    FourFromMinimum = Codes::from_minimum(4, 32);
    Five = Codes::centred(5, 32);
    FiveFromMinimum = Codes::from_minimum(5, 32);
    Six = Codes::centred(6, 16);
    Eight = Codes::centred(8, 32);
    NonLinear = Codes { offset: 128, largest: 241, table: Some(&NON_LINEAR), ..Four::CODES };
    Fp4 = Codes { offset: 12, largest: 24, table: Some(&FP4), ..Four::CODES };
}

/// The values of IQ4_NL and IQ4_XS, plus 128.
const NON_LINEAR: [u8; 16] =
    [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of a sign, two bits of exponent and one of fraction, plus 12.
const FP4: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// The same codes, after they have been unpacked to one byte each.
pub(super) struct Staged<C>(PhantomData<C>);

impl<C: Coding> Coding for Staged<C> {
    const CODES: Codes = Codes { bits: 8, table: None, ..C::CODES };
    const LINES_PER_GROUP: usize = C::LINES_PER_GROUP;
    const IS_STAGED: bool = true;
}

/// One quad of a `group`, as unsigned bytes, for a vector of columns.
#[inline(always)]
pub(super) fn quad<S: Simd, C: Coding>(
    s: S,
    group: &[WordRow],
    index: usize,
    column: usize,
) -> S::I32 {
    let [high, low] = &(const { &C::PARTS })[index % QUADS];
    if const { C::CODES.bits == 8 } {
        return s.load_int_from(&group[low.word], column);
    }
    let codes = if const { C::CODES.bits.is_power_of_two() } {
        bits(s, group, low, column)
    } else {
        bits(s, group, high, column) | bits(s, group, low, column)
    };
    match const { C::CODES.table } {
        Some(table) => s.look_up(table, codes),
        None => codes,
    }
}

#[inline(always)]
fn bits<S: Simd>(s: S, group: &[WordRow], part: &BitField, column: usize) -> S::I32 {
    let word = s.load_int_from(&group[part.word], column);
    let down = part.stored_at as i32 - part.at as i32;
    let moved = if down >= 0 { s.shr(word, down) } else { s.shl(word, -down) };
    moved & s.splat_int(part.mask().cast_signed())
}
