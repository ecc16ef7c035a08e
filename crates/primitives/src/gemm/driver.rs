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
use tilewise_dtypes::internal::{Block, BlockMut, STAGING, panel_range, stage};
use tilewise_simd::tile::{Extent, Lookahead, PANEL, Region, TILE_ROWS, multiply};

use super::blocking::{Blocking, Task};
use super::epilogue::Epilogue;
use super::product::{Form, Product, matrix, place};
use super::stretches::Stretches;
use super::{pairs, small};
use crate::work::{pieces, with_workers};

/// Up to this many rows are bound by reading B, and have no turn to spare for fetching more.
pub(super) const STREAMING_ROWS: usize = 4 * TILE_ROWS;

pub(super) fn run(product: &Product<'_>, epilogue: &Epilogue<'_>) -> Result<()> {
    if product.c.layout().count() == 0 {
        return Ok(());
    }
    if epilogue.is_a_copy() && small::suits(product) {
        return small::run(product);
    }
    let blocking @ Blocking { workers, tasks, rows, panels, .. } = Blocking::new(product);
    let a_len = Stretches::len(&blocking);
    let scratch_len = 2 * STAGING + a_len + panels * rows * PANEL;
    with_workers(workers, tasks, scratch_len, &|scratch, indices| {
        let (staging, scratch) = scratch.split_at_mut(2 * STAGING);
        let (a, sums) = scratch.split_at_mut(a_len);
        let a = Stretches::new(product, &blocking, a);
        let mut worker = Worker { product, epilogue, task: Task::default(), staging, a };
        for index in indices {
            worker.task = blocking.task(product, index);
            worker.run(sums);
        }
    })
}

struct Worker<'a> {
    product: &'a Product<'a>,
    epilogue: &'a Epilogue<'a>,
    task: Task,
    staging: &'a mut [f32],
    a: Stretches<'a>,
}

struct Stretch {
    index: usize,
    depth: Range<usize>,
}

/// What is fetched a few rows at a time, beside the blocks of B.
#[derive(Clone, Copy)]
enum Aside<'a> {
    /// The next stretch, which is then packed.
    A(Block<'a>),
    /// The panel that is about to be written.
    C(Block<'a>),
    Nothing,
}

impl<'a> Worker<'a> {
    fn run(&mut self, sums: &mut [f32]) {
        let (k, Task { batch, rows, panels }) = (self.product.k, self.task.clone());
        let (height, stretch_len) = (rows.len(), self.a.depth());
        let unpacked = self.a.turn_to(&self.task).then(|| matrix(&self.product.a, batch));
        let stretch_of =
            |a: Block<'a>, start: usize| a.part(rows.clone(), start..k.min(start + stretch_len));
        if let Some(a) = unpacked {
            self.a.pack(0, stretch_of(a, 0), 0);
        }
        if k == 0 {
            sums.fill(0.0);
        }
        for (index, start) in (0..k.max(1)).step_by(stretch_len).enumerate() {
            let end = k.min(start + stretch_len);
            let stretch = &Stretch { index, depth: start..end };
            let turns = pieces(start..end, self.run_len()).len();
            let each_panel = panels.clone().zip(sums.chunks_exact_mut(height * PANEL));
            if end < k {
                let aside = unpacked.map_or(Aside::Nothing, |a| Aside::A(stretch_of(a, end)));
                let shares = &mut Shares::new(height, turns * panels.len());
                for (panel, sums) in each_panel {
                    self.add_stretch(stretch, panel, sums, aside, shares);
                }
                continue;
            }
            for (panel, sums) in each_panel {
                // SAFETY: tasks partition the rows and panels of each matrix, and this is the only live block.
                let c = unsafe { self.c(panel) };
                self.epilogue.prefetch(panel * PANEL);
                let shares = &mut Shares::new(height, turns);
                self.add_stretch(stretch, panel, sums, Aside::C(c.as_block()), shares);
                self.epilogue.finish(sums, c, batch, [rows.start, panel * PANEL], self.staging);
            }
        }
    }

    /// Adds one stretch's products to the sums of one panel.
    #[inline(always)]
    fn add_stretch(
        &mut self,
        stretch: &Stretch,
        panel: usize,
        sums: &mut [f32],
        aside: Aside<'_>,
        shares: &mut Shares,
    ) {
        for depth in pieces(stretch.depth.clone(), self.run_len()) {
            let share = shares.next();
            let fetched = match aside {
                Aside::A(all) | Aside::C(all) if !share.is_empty() => {
                    Some(all.part(share.clone(), 0..all.shape()[1]))
                }
                _ => None,
            };
            let b = self.product.b.block(self.task.batch, depth.clone(), panel);
            let ahead = (!self.is_streaming())
                .then(|| self.lookahead(&stretch.depth, depth.end, panel, fetched));
            self.multiply(stretch, depth.start, b, sums, ahead);
            if let (Aside::A(_), Some(rows)) = (aside, fetched) {
                self.a.pack(stretch.index + 1, rows, share.start);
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
        if self.is_streaming() { self.a.depth() } else { self.product.block_depth() }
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

    /// Fetches what comes after the block of B that ends at `done` in `panel`, and then `aside`.
    #[inline]
    fn lookahead(
        &self,
        stretch: &Range<usize>,
        done: usize,
        panel: usize,
        aside: Option<Block<'_>>,
    ) -> Lookahead {
        let (&Product { n, k, .. }, Task { batch, rows, panels }) = (self.product, &self.task);
        let (tiles, block_depth) = (rows.len().div_ceil(TILE_ROWS), self.product.block_depth());

        let (first, panel) = match panel + 1 {
            _ if done < stretch.end => (done, panel),
            next if next < panels.end => (stretch.start, next),
            // The worker's next task is most likely the next panels.
            next if done == k && next * PANEL < n => (0, next),
            _ => (stretch.end, panels.start),
        };
        let next = self.product.b.block(*batch, first..k.min(first + block_depth), panel);
        let aside = aside.filter(|_| rows.len() > STREAMING_ROWS);
        Lookahead::of_both(next.region(), aside.map_or(Region::EMPTY, |rows| rows.region()), tiles)
    }

    /// Multiplies A, from its column `first`, by `b`. With nothing `ahead`, it fetches what follows `b`.
    #[inline]
    fn multiply(
        &mut self,
        stretch: &Stretch,
        first: usize,
        b: Block<'_>,
        sums: &mut [f32],
        ahead: Option<Lookahead>,
    ) {
        let (height, [depth, width]) = (self.task.rows.len(), b.shape());
        let mut a = self.a.blocks(stretch.index, first - stretch.depth.start);
        for rows in pieces(0..depth, self.product.block_depth()) {
            let (accumulate, block) = (first + rows.start > 0, b.part(rows, 0..width));
            let panel = &mut if self.product.is_integer() {
                pairs::stage_b(block, height, self.staging)
            } else {
                stage(block, self.staging)
            };
            let [depth, width] = panel.shape();
            let extent = Extent { rows: 0..height, depth: 0..depth, columns: 0..width, accumulate };
            let ahead = &mut ahead
                .unwrap_or_else(|| Lookahead::beyond(block.region(), block.format(), height));
            multiply(&extent, a, panel, sums, ahead);
            a = &a[height * PANEL..];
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
