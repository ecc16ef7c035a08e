//! What the driver fetches while it multiplies a block.
//!
//! | Rows of the task | First | Then |
//! |---|---|---|
//! | Few, on packed weights | The memory that follows the block | |
//! | Few, on a plain B | The next block | |
//! | More | The next block | A few rows of the [`Aside`] |
//!
//! A single row that [takes a whole panel](Arithmetic::multiply_row) does its own fetching.

use tilewise_strided::MatRef;
use tilewise_tile::{Arithmetic, Lookahead, PANEL, Region, TILE_ROWS};

use super::blocking::{STREAMING_ROWS, Task};
use super::matrix::Form;
use super::product::Product;
use super::slabs::Slab;

/// The fetches that go with `block`, which ends at the depth `done` in `panel`.
#[inline(always)]
pub(super) fn lookahead<T: Arithmetic>(
    product: &Product<'_>,
    task: &Task,
    slab: &Slab,
    [done, panel]: [usize; 2],
    block: MatRef<'_>,
    aside: Option<(usize, MatRef<'_>)>,
) -> Lookahead {
    let height = task.rows.len();
    if height <= STREAMING_ROWS && matches!(product.b, Form::Packed(_)) {
        return Lookahead::beyond(block, height);
    }
    let [first, panel] = match panel + 1 {
        _ if done < slab.depth.end => [done, panel],
        next if next < task.panels.end => [slab.depth.start, next],
        // The worker's next task is most likely the next panels.
        next if done == product.k && next * PANEL < product.n => [0, next],
        _ => [slab.depth.end, task.panels.start],
    };
    let b = product.b.panel(task.batch, panel);
    let next_block = b.part(first..product.k.min(first + T::DEPTH), 0..b.shape()[1]);
    let aside = aside.filter(|_| height > STREAMING_ROWS);
    let aside = aside.map_or(Region::EMPTY, |(_, rows)| Region::of(rows));
    Lookahead::of_both(Region::of(next_block), aside, height.div_ceil(TILE_ROWS))
}

/// A matrix that is fetched a few rows with each block: all at once, rows that are a power of two
/// apart would evict each other. The last blocks get them, so that they are fresh when needed.
pub(super) struct Aside<'a> {
    matrix: Option<MatRef<'a>>,
    rows_per_block: usize,
    blocks_left: usize,
}

impl<'a> Aside<'a> {
    #[inline]
    pub(super) fn new(matrix: Option<MatRef<'a>>, blocks: usize) -> Self {
        let rows = matrix.map_or(0, |matrix| matrix.shape()[0]);
        let rows_per_block = if rows <= Region::ROWS {
            Region::ROWS
        } else {
            rows.div_ceil(blocks.max(1)).next_multiple_of(Region::ROWS)
        };
        Self { matrix, rows_per_block, blocks_left: blocks }
    }

    /// The rows that go with the next block, if any do, and the index of the first.
    #[inline(always)]
    pub(super) fn next_rows(&mut self) -> Option<(usize, MatRef<'a>)> {
        self.blocks_left -= 1;
        let matrix = self.matrix.as_ref()?;
        let [rows, columns] = matrix.shape();
        let end = rows.saturating_sub(self.blocks_left * self.rows_per_block);
        let start = end.saturating_sub(self.rows_per_block);
        (end > 0).then(|| (start, matrix.part(start..end, 0..columns)))
    }
}
