//! The loops round the register tile.
//!
//! Each element's sum is cut at fixed multiples of depth and added up in order, on every path, so
//! a row's bits do not depend on the other rows, on the threads, or on whether B is packed.
//!
//! A task takes its depth in stretches. While it multiplies one stretch of A by each block of B, it
//! fetches the next block and a few rows of the next stretch, and then packs those rows. Fetched
//! all at once, rows that are a power of two apart would evict each other.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Block, BlockMut, STAGING, copy, panel_range, stage};
use tilewise_simd::tile::{Extent, Lookahead, PANEL, Region, TILE_ROWS, multiply};

use super::blocking::{Blocking, Task};
use super::epilogue::Epilogue;
use super::product::{Form, Product, matrix, place};
use super::{pairs, small};
use crate::work::{pieces, with_scratch};

/// Up to this many rows are bound by reading B, and have no turn to spare for fetching more.
pub(super) const STREAMING_ROWS: usize = 4 * TILE_ROWS;

pub(super) fn run(product: &Product<'_>, epilogue: &Epilogue<'_>) -> Result<()> {
    if product.c.layout().count() == 0 {
        return Ok(());
    }
    if epilogue.is_a_copy() && small::suits(product) {
        return small::run(product);
    }
    let blocking @ Blocking { workers, tasks, rows, panels, depth_blocks, .. } =
        Blocking::new(product);
    let a_len = depth_blocks * rows * PANEL;
    let scratch_len = 2 * STAGING + 2 * a_len + panels * rows * PANEL;
    with_scratch(workers, tasks, scratch_len, &|scratch, index| {
        let (staging, scratch) = scratch.split_at_mut(2 * STAGING);
        let (a, scratch) = scratch.split_at_mut(a_len);
        let (next_a, sums) = scratch.split_at_mut(a_len);
        let integer = !product.a.format.is_float();
        let block_depth = if integer { 2 * PANEL } else { PANEL };
        let task = blocking.task(product, index);
        let stretch_len = depth_blocks * block_depth;
        Worker { product, epilogue, task, integer, block_depth, stretch_len, staging, a, next_a }
            .run(sums);
    })
}

struct Worker<'a> {
    product: &'a Product<'a>,
    epilogue: &'a Epilogue<'a>,
    task: Task,
    /// Integers are multiplied two at a time, so their blocks are twice as deep.
    integer: bool,
    block_depth: usize,
    stretch_len: usize,
    staging: &'a mut [f32],
    /// This stretch of A and the next, as `[block][row][64]`.
    a: &'a mut [f32],
    next_a: &'a mut [f32],
}

impl<'a> Worker<'a> {
    fn run(&mut self, sums: &mut [f32]) {
        let (k, Task { batch, rows, panels }) = (self.product.k, self.task.clone());
        let (height, a) = (rows.len(), matrix(&self.product.a, batch).part(rows, 0..k));
        if k == 0 {
            sums.fill(0.0);
        }
        self.pack_next_a(a.part(0..height, 0..k.min(self.stretch_len)), 0);
        for start in (0..k.max(1)).step_by(self.stretch_len) {
            std::mem::swap(&mut self.a, &mut self.next_a);
            let end = k.min(start + self.stretch_len);
            let blocks = pieces(start..end, self.run_len());
            let next_a = a.part(0..height, end..k.min(end + self.stretch_len));
            // The last stretch fetches C instead, again for each panel.
            let turns = blocks.len() * if end < k { panels.len() } else { 1 };
            let mut shares = Shares::new(height, turns);

            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(height * PANEL)) {
                // SAFETY: tasks partition the rows and panels of each matrix, and this is the only live block.
                let c = unsafe { self.c(panel) };
                self.epilogue.prefetch(panel * PANEL);
                for depth in blocks.clone() {
                    let share = shares.next();
                    let aside = if end < k { next_a } else { c.as_block() };
                    let aside = aside.part(share.clone(), 0..aside.shape()[1]);
                    let b = self.product.b.block(batch, depth.clone(), panel);
                    let ahead = &mut self.lookahead(b, start..end, depth.end, panel, aside);
                    self.multiply(depth.start - start, b, depth.start > 0, sums, ahead);
                    if end < k && !share.is_empty() {
                        self.pack_next_a(aside, share.start);
                    }
                }
                if end == k {
                    let corner = [self.task.rows.start, panel * PANEL];
                    self.epilogue.finish(sums, c, batch, corner, self.staging);
                    shares = Shares::new(height, turns);
                }
            }
        }
    }

    /// Whether packed weights go past so few rows that the time between blocks would show.
    #[inline]
    fn is_streaming(&self) -> bool {
        matches!(self.product.b, Form::Packed(_)) && self.task.rows.len() <= STREAMING_ROWS
    }

    /// The depth of B that is taken at once.
    #[inline]
    fn run_len(&self) -> usize {
        if self.is_streaming() { self.stretch_len } else { self.block_depth }
    }

    /// The task's rows of one panel of C.
    ///
    /// # Safety
    ///
    /// Nothing else may touch them while the block lives.
    #[inline]
    unsafe fn c(&self, panel: usize) -> BlockMut<'a> {
        let (rows, columns) = (&self.task.rows, panel_range(panel, self.product.n));
        let (offset, _, strides) = place(self.product.c.layout(), self.task.batch);
        let offset = offset + rows.start * strides[0] + columns.start * strides[1];
        // SAFETY: the caller vouches for exclusivity, and C does not overlap itself.
        unsafe { self.product.c.block(offset, [rows.len(), columns.len()], strides) }
    }

    /// Fetches what comes after `b`, which ends at `done` in `panel`, and then `aside`.
    #[inline]
    fn lookahead(
        &self,
        b: Block<'_>,
        stretch: Range<usize>,
        done: usize,
        panel: usize,
        aside: Block<'_>,
    ) -> Lookahead {
        let (k, Task { batch, rows, panels }) = (self.product.k, &self.task);
        let (tiles, [depth, width]) = (rows.len().div_ceil(TILE_ROWS), b.shape());
        if self.is_streaming() {
            let block_bytes = self.block_depth * width * b.format().size();
            return Lookahead::new(
                b.region().shifted(block_bytes),
                tiles * depth.div_ceil(self.block_depth),
            );
        }
        let (first, panel) = match panel + 1 {
            _ if done < stretch.end => (done, panel),
            next if next < panels.end => (stretch.start, next),
            _ => (stretch.end, panels.start),
        };
        let next =
            self.product.b.block(*batch, first..k.min(first + self.block_depth), panel).region();
        Lookahead::of_both(
            next,
            if rows.len() > STREAMING_ROWS { aside.region() } else { Region::EMPTY },
            tiles,
        )
    }

    /// Packs `rows`, of which the first is row `first` of the task.
    fn pack_next_a(&mut self, rows: Block<'_>, first: usize) {
        let [count, len] = rows.shape();
        // The blocks of a single row lie end to end.
        if self.task.rows.len() == 1 && !self.integer {
            return copy(rows, BlockMut::row(&mut self.next_a[..len]));
        }
        let blocks = self.next_a.chunks_exact_mut(self.task.rows.len() * PANEL);
        for (depth, packed) in pieces(0..len, self.block_depth).zip(blocks) {
            let (block, packed) =
                (rows.part(0..count, depth), &mut packed[first * PANEL..][..count * PANEL]);
            if self.integer {
                pairs::pack_a(block, packed);
            } else {
                copy(block, BlockMut::rows(packed, block.shape(), PANEL));
            }
        }
    }

    /// Multiplies the stretch of A, from its column `first`, by `b`.
    #[inline]
    fn multiply(
        &mut self,
        first: usize,
        b: Block<'_>,
        mut accumulate: bool,
        sums: &mut [f32],
        ahead: &mut Lookahead,
    ) {
        let (height, [depth, width]) = (self.task.rows.len(), b.shape());
        let mut a = &self.a[if self.integer { first / 2 } else { first } * height..];
        for rows in pieces(0..depth, self.block_depth) {
            let block = b.part(rows, 0..width);
            let panel = &mut if self.integer {
                pairs::stage_b(block, self.staging)
            } else {
                stage(block, self.staging)
            };
            let [depth, width] = panel.shape();
            let extent = Extent { rows: 0..height, depth: 0..depth, columns: 0..width, accumulate };
            multiply(&extent, a, panel, sums, ahead);
            (a, accumulate) = (&a[height * PANEL..], true);
        }
    }
}

/// Deals rows out over some turns. The last turns get them, so that they are fresh when needed.
struct Shares {
    rows: usize,
    per_turn: usize,
    turns_left: usize,
}

impl Shares {
    fn new(rows: usize, turns: usize) -> Self {
        Self {
            rows,
            per_turn: rows.div_ceil(turns.max(1)).next_multiple_of(Region::ROWS),
            turns_left: turns,
        }
    }

    #[inline]
    fn next(&mut self) -> Range<usize> {
        let before = |turns: usize| self.rows.saturating_sub(turns * self.per_turn);
        let share = before(self.turns_left)..before(self.turns_left - 1);
        self.turns_left -= 1;
        share
    }
}
