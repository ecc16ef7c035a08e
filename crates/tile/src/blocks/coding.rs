//! The kinds of codes, and how a kernel gets a quad of them from their words.
//!
//! A group of `BITS`-bit codes takes `BITS` words a column. Widths that are no power of two are a
//! low part and a high part. A part of `w` bits is `w` words, and in each byte of word `j` lie the
//! codes of quads `j`, `j + w`, and so on, from the lowest bit up. So five bits are:
//!
//! ```text
//! word 0     word 1     word 2     word 3     word 4
//! 4444 0000  5555 1111  6666 2222  7777 3333  7654 3210     each byte, by quad
//! ```

use std::marker::PhantomData;

use tilewise_simd::Simd;

use super::Plane;

#[derive(Clone, Copy)]
pub(super) struct Codes {
    pub(super) bits: usize,
    /// The weights that share a scale.
    pub(super) span: usize,
    /// What is taken off each code, after the table.
    pub(super) offset: i32,
    pub(super) has_minimum: bool,
    /// The largest code, after the table.
    pub(super) largest: i32,
    pub(super) table: Option<&'static [u8; 16]>,
}

impl Codes {
    const fn centred(bits: usize, span: usize) -> Self {
        let largest = (1 << bits) - 1;
        Self { bits, span, offset: 1 << (bits - 1), has_minimum: false, largest, table: None }
    }

    const fn from_minimum(bits: usize, span: usize) -> Self {
        Self { offset: 0, has_minimum: true, ..Self::centred(bits, span) }
    }

    /// The bits of the low part, and of the high one.
    pub(super) const fn parts(&self) -> [usize; 2] {
        let low = 1 << self.bits.ilog2();
        [low, self.bits - low]
    }
}

/// [`Codes`] as a type, so that a kernel is compiled for them.
pub(super) trait Coding {
    const CODES: Codes;
    /// The bits that a code takes in memory, which set the pace of fetching.
    const STORED_BITS: usize = Self::CODES.bits;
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
    Uneven = Codes { offset: 128, largest: 241, table: Some(&UNEVEN), ..Four::CODES };
    TinyFloats = Codes { offset: 12, largest: 24, table: Some(&TINY_FLOATS), ..Four::CODES };
}

/// The values of IQ4_NL and IQ4_XS, plus 128.
const UNEVEN: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of a sign, two bits of exponent and one of fraction, plus 12.
const TINY_FLOATS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// The same codes, staged as a byte each.
pub(super) struct Staged<C>(PhantomData<C>);

impl<C: Coding> Coding for Staged<C> {
    const CODES: Codes = Codes { bits: 8, table: None, ..C::CODES };
    const STORED_BITS: usize = C::STORED_BITS;
}

/// Evaluates `body` with `C` naming the coding of a block format.
macro_rules! with_coding {
    ($format:expr, |$C:ident| $body:expr) => {
        with_coding!($format, |$C| $body, else unreachable!("an unknown format was refused"))
    };
    ($format:expr, |$C:ident| $body:expr, else $unknown:expr) => {
        with_coding!($format, $C, $body, $unknown;
            Q2_K => TwoFromMinimum, Q3_K => Three, Q4_0 => Four, Q4_1 Q4_K => FourFromMinimum,
            Q5_0 => Five, Q5_1 Q5_K => FiveFromMinimum, Q6_K => Six, Q8_0 => Eight,
            IQ4_NL IQ4_XS => Uneven, MXFP4 => TinyFloats)
    };
    ($format:expr, $C:ident, $body:expr, $unknown:expr; $($($variant:ident)+ => $coding:ident),*) => {
        match $format {
            $($(tilewise_dtypes::BlockFormat::$variant)|+ => {
                type $C = $crate::blocks::coding::$coding;
                $body
            })*
            _ => $unknown,
        }
    };
}
pub(super) use with_coding;

/// Whether there are kernels for a format. A later `tilewise-dtypes` may have more.
pub fn knows(format: tilewise_dtypes::BlockFormat) -> bool {
    with_coding!(format, |_C| true, else false)
}

/// Expands `body` for each index of a group's quads. The compiler would leave this loop rolled.
macro_rules! each_quad {
    (|$index:ident| $body:block) => {
        each_quad!([0, 1, 2, 3, 4, 5, 6, 7], |$index| $body)
    };
    ([$($value:literal),+], |$index:ident| $body:block) => {
        $({
            const $index: usize = $value;
            $body
        })+
    };
}
pub(super) use each_quad;

/// One quad of a `group`, as unsigned bytes, for a vector of columns.
#[inline(always)]
pub(super) fn quad<S: Simd, C: Coding>(
    s: S,
    group: &[Plane],
    quad: usize,
    column: usize,
) -> S::I32 {
    let [low, high] = const { C::CODES.parts() };
    if const { C::CODES.bits == 8 } {
        return s.load_int(&group[quad][column..]);
    }
    let mut codes = part(s, &group[..low], quad, column, 0);
    if const { C::CODES.parts()[1] > 0 } {
        codes = codes | part(s, &group[low..low + high], quad, column, low);
    }
    match const { C::CODES.table } {
        Some(table) => s.look_up(table, codes),
        None => codes,
    }
}

/// A quad's bits in one part, moved to the bit `to` of each byte.
#[inline(always)]
fn part<S: Simd>(s: S, words: &[Plane], quad: usize, column: usize, to: usize) -> S::I32 {
    let width = words.len();
    let word = s.load_int(&words[quad % width][column..]);
    let down = (quad / width * width) as i32 - to as i32;
    let moved = if down >= 0 { s.shr(word, down) } else { s.shl(word, -down) };
    moved & s.splat_int((((1 << width) - 1) << to) * 0x0101_0101)
}
