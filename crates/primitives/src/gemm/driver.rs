//! The loops round the register tile.
//!
//! Each element's sum is cut at fixed multiples of depth and added up in order, on every path, so
//! a row's bits do not depend on the other rows, on the threads, or on whether B is packed.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Block, BlockMut, STAGING, copy, panel_range, stage};
use tilewise_simd::Lookahead;
use tilewise_simd::tile::{COLUMN_GROUP, PANEL, TILE_ROWS, Tile, multiply, row_tiles};

use super::blocking::{Blocking, Task};
use super::epilogue::Epilogue;
use super::pairs;
use super::product::{Product, matrix, place};
use crate::work::{pieces, with_scratch};

pub(super) fn run(product: &Product<'_>, epilogue: &Epilogue<'_>) -> Result<()> {
    if product.c.layout().count() == 0 {
        return Ok(());
    }
    let blocking = Blocking::new(product);
    let (a_len, sums_len) =
        (blocking.depth_blocks * blocking.rows * PANEL, blocking.panels * blocking.rows * PANEL);
    with_scratch(
        blocking.workers,
        blocking.tasks,
        2 * STAGING + a_len + sums_len,
        &|scratch, index| {
            let (staging, scratch) = scratch.split_at_mut(2 * STAGING);
            let (a, sums) = scratch.split_at_mut(a_len);
            let integer = !product.a.format.is_float();
            let task = blocking.task(product, index);
            Worker {
                product,
                task,
                integer,
                depth: if integer { 2 * PANEL } else { PANEL },
                staging,
                a,
            }
            .run(blocking.depth_blocks, sums, epilogue);
        },
    )
}

struct Worker<'a> {
    product: &'a Product<'a>,
    task: Task,
    /// Integers are multiplied two at a time, so their blocks are twice as deep.
    integer: bool,
    depth: usize,
    staging: &'a mut [f32],
    /// `[block][row][64]`.
    a: &'a mut [f32],
}

impl<'a> Worker<'a> {
    fn run(&mut self, depth_blocks: usize, sums: &mut [f32], epilogue: &Epilogue<'_>) {
        let (&Product { k, n, .. }, Task { batch, rows, panels }) =
            (self.product, self.task.clone());
        let (height, stretch_len) = (rows.len(), depth_blocks * self.depth);
        let (tiles, a) = (height.div_ceil(TILE_ROWS), matrix(&self.product.a, batch));
        if k == 0 {
            sums.fill(0.0);
        }
        for start in (0..k.max(1)).step_by(stretch_len) {
            let (stretch, following) = (
                start..k.min(start + stretch_len),
                k.min(start + stretch_len)..k.min(start + 2 * stretch_len),
            );
            self.pack_a(a.part(rows.clone(), stretch.clone()));
            let blocks = stretch.len().div_ceil(self.depth);
            // While B streams in, so does the next stretch of A or, in the last one, C.
            let mut aside = if tiles > 1 {
                a.part(rows.clone(), following.clone()).lookahead(tiles * blocks * panels.len())
            } else {
                Lookahead::NONE
            };
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(height * PANEL)) {
                let columns = panel_range(panel, n);
                let (offset, _, strides) = place(self.product.c.layout(), batch);
                let offset = offset + rows.start * strides[0] + columns.start * strides[1];
                // SAFETY: tasks partition the rows and panels of each matrix, and C does not overlap itself.
                let c = unsafe { self.product.c.block(offset, [height, columns.len()], strides) };
                if following.is_empty() {
                    aside = c.as_block().lookahead(tiles * blocks);
                }
                for (block, depth) in pieces(stretch.clone(), self.depth).enumerate() {
                    let next = if depth.end < stretch.end {
                        Some((depth.end, panel))
                    } else if panel + 1 < panels.end {
                        Some((start, panel + 1))
                    } else {
                        (!following.is_empty()).then_some((following.start, panels.start))
                    };
                    let ahead = next.map_or(Lookahead::NONE, |(first, panel)| {
                        self.b(first..k.min(first + self.depth), panel).lookahead(tiles)
                    });
                    self.multiply(
                        block,
                        self.b(depth.clone(), panel),
                        depth.start > 0,
                        sums,
                        ahead,
                        &mut aside,
                    );
                }
                if following.is_empty() {
                    epilogue.finish(sums, c, batch, [rows.start, columns.start], self.staging);
                }
            }
        }
    }

    #[inline]
    fn b(&self, depth: Range<usize>, panel: usize) -> Block<'a> {
        self.product.b.block(self.task.batch, depth, panel)
    }

    fn pack_a(&mut self, a: Block<'_>) {
        let [height, len] = a.shape();
        for (depth, packed) in
            pieces(0..len, self.depth).zip(self.a.chunks_exact_mut(height * PANEL))
        {
            let block = a.part(0..height, depth);
            if self.integer {
                pairs::pack_a(block, packed);
            } else {
                copy(block, BlockMut::rows(packed, block.shape(), PANEL));
            }
        }
    }

    #[inline]
    fn multiply(
        &mut self,
        block: usize,
        b: Block<'_>,
        accumulate: bool,
        sums: &mut [f32],
        mut ahead: Lookahead,
        aside: &mut Lookahead,
    ) {
        let (height, [depth, width]) = (self.task.rows.len(), b.shape());
        let (depth, b) = if self.integer {
            (depth.div_ceil(2), pairs::stage_b(b, self.staging))
        } else {
            (depth, stage(b, height, self.staging))
        };
        for rows in row_tiles(height) {
            let tile = Tile {
                rows: rows.len(),
                depth,
                width: width.next_multiple_of(COLUMN_GROUP),
                accumulate,
            };
            aside.fetch();
            multiply(
                tile,
                &self.a[(block * height + rows.start) * PANEL..],
                b,
                &mut sums[rows.start * PANEL..],
                &mut ahead,
            );
        }
    }
}
