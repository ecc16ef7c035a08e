//! A worker's packed copy of its rows of A.

use tilewise_dtypes::internal::{Block, BlockMut, copy};
use tilewise_simd::tile::PANEL;

use super::blocking::{Blocking, Task};
use super::pairs;
use super::product::Product;
use crate::work::pieces;

/// Stretches of depth, each as `[block][row][64]`. With room for them all, later tasks on the same
/// rows pack nothing. Otherwise two places take turns.
pub(super) struct Stretches<'a> {
    product: &'a Product<'a>,
    memory: &'a mut [f32],
    depth_blocks: usize,
    holds_all: bool,
    /// The batch and the first row.
    origin: Option<[usize; 2]>,
    height: usize,
}

impl<'a> Stretches<'a> {
    /// The elements of memory that they take.
    pub(super) fn len(blocking: &Blocking) -> usize {
        blocking.stretches * blocking.depth_blocks * blocking.rows * PANEL
    }

    pub(super) fn new(
        product: &'a Product<'a>,
        blocking: &Blocking,
        memory: &'a mut [f32],
    ) -> Self {
        let &Blocking { depth_blocks, stretches, .. } = blocking;
        let holds_all = stretches * depth_blocks * product.block_depth() >= product.k;
        Self { product, memory, depth_blocks, holds_all, origin: None, height: 0 }
    }

    /// The columns of A in one stretch.
    #[inline]
    pub(super) fn depth(&self) -> usize {
        self.depth_blocks * self.product.block_depth()
    }

    /// Turns to the rows of `task`, and says whether they have yet to be packed.
    #[inline]
    pub(super) fn turn_to(&mut self, task: &Task) -> bool {
        let origin = [task.batch, task.rows.start];
        self.height = task.rows.len();
        self.origin.replace(origin) != Some(origin) || !self.holds_all
    }

    /// The blocks of a stretch, from the one that starts at its column `first`.
    #[inline]
    pub(super) fn blocks(&self, stretch: usize, first: usize) -> &[f32] {
        let packed_columns = if self.product.is_integer() { first / 2 } else { first };
        &self.memory[self.start(stretch) + packed_columns * self.height..]
    }

    /// Packs a stretch of `rows`, of which the first is row `first` of the task.
    pub(super) fn pack(&mut self, stretch: usize, rows: Block<'_>, first: usize) {
        let ([count, len], start) = (rows.shape(), self.start(stretch));
        let (memory, integer) = (&mut self.memory[start..], self.product.is_integer());
        // The blocks of a single row lie end to end.
        if self.height == 1 && !integer {
            return copy(rows, BlockMut::row(&mut memory[..len]));
        }
        let blocks = memory.chunks_exact_mut(self.height * PANEL);
        for (depth, packed) in pieces(0..len, self.product.block_depth()).zip(blocks) {
            let (block, packed) =
                (rows.part(0..count, depth), &mut packed[first * PANEL..][..count * PANEL]);
            if integer {
                pairs::pack_a(block, packed);
            } else {
                copy(block, BlockMut::rows(packed, block.shape(), PANEL));
            }
        }
    }

    #[inline]
    fn start(&self, stretch: usize) -> usize {
        let place = if self.holds_all { stretch } else { stretch % 2 };
        place * self.depth_blocks * self.height * PANEL
    }
}
