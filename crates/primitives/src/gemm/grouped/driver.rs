//! The loops of a grouped product.
//!
//! A task is one strip of an expert's slots, times one panel. A worker gathers a strip's rows as it
//! packs them, and keeps them for the strip's other panels.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::element_count;
use tilewise_strided::{MatRef, Placement, Raw, RawMut};
use tilewise_tile::{PANEL, STAGING, blocks};

use crate::gemm::blocking::{GRAIN, work};
use crate::gemm::epilogue::{Epilogue, FloatEpilogue};
use crate::routing::Strip;
use crate::rows::read_row;
use crate::work::with_drawn;

/// Enough for any kind of weights.
const KERNEL_SCRATCH: usize = blocks::SCRATCH + STAGING;

/// The rows of A, by slot.
#[derive(Clone, Copy)]
pub(super) struct SlotRows<'a> {
    pub(super) view: Raw<'a>,
    /// The row in each slot, unless there is one for each.
    pub(super) sources: Option<&'a [usize]>,
}

impl<'a> SlotRows<'a> {
    #[inline]
    pub(super) fn source(&self, slot: usize) -> usize {
        self.sources.map_or(slot, |sources| sources[slot])
    }

    #[inline]
    pub(super) fn row(&self, slot: usize) -> MatRef<'a> {
        read_row(&self.view, self.source(slot))
    }
}

/// A strip, as [`Kind::pack`] left it.
pub(super) struct Packed<'a> {
    pub(super) slots: Range<usize>,
    pub(super) words: &'a [f32],
}

/// How one kind of weights is multiplied.
pub(super) trait Kind: Sync {
    /// The 32-bit words in a packed row.
    fn row_words(&self) -> usize;

    fn pack(&self, slots: Range<usize>, packed: &mut [f32]);

    /// Sets `sums`, which has a row of [`PANEL`] for each slot.
    fn multiply(&self, strip: Packed<'_>, panel: usize, sums: &mut [f32], scratch: &mut [f32]);
}

/// C, which is not empty, and the way to it.
pub(super) struct Output<'a> {
    pub(super) c: RawMut<'a>,
    pub(super) strips: &'a [Strip],
    pub(super) epilogue: FloatEpilogue<'a>,
    pub(super) k: usize,
}

impl Output<'_> {
    pub(super) fn fill(self, kind: &dyn Kind) -> Result<()> {
        let Self { strips, k, .. } = self;
        let n = self.c.shape()[1];
        let heights = strips.iter().map(|strip| strip.slots.len());
        let tallest = heights.clone().max().unwrap_or(0);
        let total = heights.map(|m| work(1, [m, n, k])).fold(0, usize::saturating_add);
        // An expert that starts within a panel may reach into one more.
        let panels = n.div_ceil(PANEL) + usize::from(!n.is_multiple_of(PANEL));
        let strip_words = element_count("scratch", &[tallest, PANEL + kind.row_words()])?;
        let workers = tilewise_tasks::workers(total, 2 * GRAIN);
        let tasks = strips.len() * panels;

        let columns_of = |task: usize| {
            let first = strips[task / panels].expert * n;
            let panel = first / PANEL + task % panels;
            first.max(panel * PANEL)..(first + n).min((panel + 1) * PANEL)
        };

        with_drawn(workers, tasks, KERNEL_SCRATCH + strip_words, &|scratch, drawn| {
            let columns = columns_of(drawn.index);
            if columns.is_empty() {
                return;
            }
            let Strip { expert, ref slots } = strips[drawn.index / panels];
            let (scratch, rest) = scratch.split_at_mut(KERNEL_SCRATCH);
            let (sums, packed) = rest.split_at_mut(tallest * PANEL);
            let packed = &mut packed[..slots.len() * kind.row_words()];
            let has_packed =
                |task: usize| task / panels == drawn.index / panels && !columns_of(task).is_empty();
            if !drawn.previous.is_some_and(has_packed) {
                kind.pack(slots.clone(), packed);
            }
            let sums = &mut sums[..slots.len() * PANEL];
            let strip = Packed { slots: slots.clone(), words: packed };
            kind.multiply(strip, columns.start / PANEL, sums, scratch);
            if !columns.start.is_multiple_of(PANEL) {
                sums.copy_within(columns.start % PANEL.., 0);
            }

            let own = expert * n..(expert + 1) * n;
            let within = columns.start - own.start..columns.end - own.start;
            let corner = [slots.start, within.start];
            let placement = Placement::matrix_of(self.c.layout(), 0).part(slots.clone(), within);
            // SAFETY: this function owns C, tasks partition it, and it does not overlap itself.
            let c = unsafe { self.c.matrix(placement) };
            self.epilogue.of_columns(own).finish(sums, c, 0, corner, scratch);
        })
    }
}
