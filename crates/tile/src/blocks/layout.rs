//! Where a chunk's numbers lie.
//!
//! A chunk is a stack of planes, each with one element for every column of the panel:
//!
//! ```text
//! factors       a scale for each block, each followed by its minimum if the codes have one
//! multipliers   for blocks of 256: the small integers that give each span its own, as a bit stream
//! codes         the words of each group, as `coding.rs` draws them
//! ```

use tilewise_dtypes::BlockFormat;

use super::coding::{Codes, Coding, with_coding};
use super::{CHUNK, GROUP};

/// The layout of a chunk of some depth.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) format: BlockFormat,
    pub(super) codes: Codes,
    pub(super) depth: usize,
    /// The width of a multiplier, or 0 if there are none, and what is taken off it.
    pub(super) multiplier_bits: usize,
    pub(super) multiplier_offset: i32,
}

impl Layout {
    /// The next chunk, when `depth` is left.
    #[inline]
    pub(super) fn new(format: BlockFormat, depth: usize) -> Self {
        let (multiplier_bits, multiplier_offset) = match format {
            BlockFormat::Q2_K => (4, 0),
            BlockFormat::Q3_K => (6, 32),
            BlockFormat::Q4_K | BlockFormat::Q5_K => (6, 0),
            BlockFormat::Q6_K => (8, 128),
            BlockFormat::IQ4_XS => (8, 32),
            _ => (0, 0),
        };
        let codes = with_coding!(format, |C| C::CODES);
        Self { format, codes, depth: depth.min(CHUNK), multiplier_bits, multiplier_offset }
    }

    #[inline]
    pub(super) fn groups(&self) -> usize {
        self.depth / GROUP
    }

    #[inline]
    pub(super) fn factors(&self) -> usize {
        self.codes.sides() * if self.multiplier_bits == 0 { self.groups() } else { 1 }
    }

    /// A factor is an `f16`, or the exponent of a power of two.
    #[inline]
    pub(super) fn factor_bytes(&self) -> usize {
        if self.format == BlockFormat::MXFP4 { 1 } else { 2 }
    }

    #[inline]
    pub(super) fn multipliers(&self) -> usize {
        let spans = if self.codes.span == GROUP { self.groups() } else { 2 * self.groups() };
        if self.multiplier_bits == 0 { 0 } else { spans * self.codes.sides() }
    }

    #[inline]
    pub(super) fn multiplier_words(&self) -> usize {
        self.multipliers() * self.multiplier_bits / 32
    }

    /// The words of one column.
    #[inline]
    pub(super) fn words(&self) -> usize {
        self.multiplier_words() + self.groups() * self.codes.bits
    }

    #[inline]
    pub(super) fn column_bytes(&self) -> usize {
        self.factors() * self.factor_bytes() + 4 * self.words()
    }

    /// Copies the columns that two chunks of different widths have in common.
    pub(super) fn copy_columns(&self, mut from: &[u8], mut to: &mut [u8]) {
        let from_width = from.len() / self.column_bytes();
        let to_width = to.len() / self.column_bytes();
        let factors = std::iter::repeat_n(self.factor_bytes(), self.factors());
        for size in factors.chain(std::iter::repeat_n(4, self.words())) {
            let common = size * from_width.min(to_width);
            to[..common].copy_from_slice(&from[..common]);
            from = &from[size * from_width..];
            to = &mut to[size * to_width..];
        }
    }
}

/// The packed bytes of one column of `depth` weights, which are whole blocks.
pub fn column_bytes(format: BlockFormat, depth: usize) -> usize {
    let ragged = if depth.is_multiple_of(CHUNK) {
        0
    } else {
        Layout::new(format, depth % CHUNK).column_bytes()
    };
    depth / CHUNK * Layout::new(format, CHUNK).column_bytes() + ragged
}
