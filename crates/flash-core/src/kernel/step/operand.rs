//! A block of keys or of values, in the arithmetic that the call asks for.

use tilewise_strided::MatRef;
use tilewise_tile::{Extent, Lookahead, bf16, floats, nibbles};

/// With the tag in a spare byte of a block, moving one stalls on loads that straddle its stores.
#[repr(usize)]
pub(super) enum Operand<'a> {
    Exact(floats::Block<'a>),
    Rounded(bf16::Block<'a>),
    /// With what is still to be fetched.
    Nibbles(nibbles::Block<'a>, &'a [u8]),
}

/// What a block is multiplied by: so many rows, in so many bands and tiles.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) rows: usize,
    pub(super) bands: usize,
    pub(super) tiles: usize,
    pub(super) is_rounded: bool,
}

impl<'a> Operand<'a> {
    #[inline(always)]
    pub(super) fn new(block: MatRef<'a>, how: Use, staging: &'a mut [f32]) -> Self {
        let Use { rows, bands, is_rounded, .. } = how;
        if is_rounded {
            Self::Rounded(bf16::Block::new(block, rows, staging))
        } else if bands > 2 {
            // Narrow bands would each widen the block again.
            Self::Exact(floats::Block::copied(block, staging))
        } else {
            Self::Exact(floats::Block::new(block, staging))
        }
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Exact(block) => block.shape(),
            Self::Rounded(block) => block.shape(),
            Self::Nibbles(block, _) => block.shape(),
        }
    }

    #[inline(always)]
    pub(super) fn multiply(
        &mut self,
        extent: &Extent,
        a: &[f32],
        c: &mut [f32],
        ahead: &mut Lookahead,
    ) {
        match self {
            Self::Exact(block) => floats::multiply(extent, a, block, c, ahead),
            Self::Rounded(block) => block.multiply(extent, a, c, ahead),
            Self::Nibbles(block, ahead) => block.multiply(extent, a, c, ahead),
        }
    }
}
