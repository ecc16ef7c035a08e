//! The memory layout of one chunk of a packed panel.
//!
//! A chunk is a sequence of rows, each of which has one element for every column of the panel:
//!
//! ```text
//! factors       each block's scale (ggml's d), followed by its minimum (m or dmin) if it has one
//! multipliers   for blocks of 256: each sub-block's integer scale and minimum, as a bit stream
//! codes         the words of each group, as `coding.rs` draws them
//! ```

use super::formats::Scales;
use super::{BlockSpec, CHUNK, GROUP};

/// The layout of a chunk of some depth.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChunkLayout {
    pub(super) spec: &'static BlockSpec,
    pub(super) depth: usize,
}

impl ChunkLayout {
    /// The layout of the next chunk, when `depth` weights of each column are left.
    #[inline]
    pub(super) fn new(spec: &'static BlockSpec, depth: usize) -> Self {
        Self { spec, depth: depth.min(CHUNK) }
    }

    /// How many scales and minima one column has in its first `rows` rows.
    #[inline]
    pub(super) fn coefficients(&self, rows: usize) -> usize {
        let codes = &self.spec.codes;
        (if codes.sub_block == GROUP { rows / GROUP } else { rows / (GROUP / 2) })
            * codes.coefficient_count()
    }

    #[inline]
    pub(super) fn factors(&self) -> usize {
        if self.multiplier_bits() == 0 {
            self.coefficients(self.depth)
        } else {
            self.spec.codes.coefficient_count()
        }
    }

    #[inline]
    pub(super) fn factor_bytes(&self) -> usize {
        if matches!(self.spec.scales, Scales::Exponents) { 1 } else { 2 }
    }

    /// 0 if there are no multipliers.
    #[inline]
    pub(super) fn multiplier_bits(&self) -> usize {
        if let Scales::Multiples { bits, .. } = self.spec.scales { bits } else { 0 }
    }

    #[inline]
    pub(super) fn multiplier_words(&self) -> usize {
        self.coefficients(self.depth) * self.multiplier_bits() / 32
    }

    /// The words of one column.
    #[inline]
    pub(super) fn words(&self) -> usize {
        self.multiplier_words() + self.depth / GROUP * self.spec.codes.bits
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

impl BlockSpec {
    /// The packed bytes of one column of `depth` weights, which are whole blocks.
    pub fn column_bytes(&'static self, depth: usize) -> usize {
        let bytes =
            |depth| if depth == 0 { 0 } else { ChunkLayout::new(self, depth).column_bytes() };
        depth / CHUNK * bytes(CHUNK) + bytes(depth % CHUNK)
    }
}
