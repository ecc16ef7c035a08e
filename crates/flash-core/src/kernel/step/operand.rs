//! A block of keys or of values, in the arithmetic that the call asks for.

use tilewise_strided::MatRef;
use tilewise_tile::{Extent, Lookahead, bf16, floats};

pub(super) enum Operand<'a> {
    Exact(floats::Block<'a>),
    Rounded(bf16::Block<'a>),
}

impl<'a> Operand<'a> {
    /// For so many `rows`, which are multiplied in so many `bands`.
    #[inline(always)]
    pub(super) fn new(
        block: MatRef<'a>,
        is_rounded: bool,
        [rows, bands]: [usize; 2],
        staging: &'a mut [f32],
    ) -> Self {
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
        }
    }
}
