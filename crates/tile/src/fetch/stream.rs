//! Fetching memory that is read in order from end to end, as block weights are.
//!
//! The lines go to the second-level cache. On Zen 4, one row then reads at nine tenths of the
//! bandwidth. Asking for them in the first, or for every other one, gave two thirds.

use std::ops::Range;

use tilewise_simd::{LINE, prefetch_far};

/// The least distance by which fetching leads.
const LEAD: usize = 8 << 10;

/// The memory that is fetched next, and the pace at which it moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    next: *const u8,
    pace: usize,
}

impl Stream {
    /// Fetches `part` of the chunk that follows `chunk`, in the course of so many calls to `advance`.
    /// The first of several tiles needs a whole chunk, so the lead is at least that.
    #[inline]
    pub(crate) fn beyond(chunk: &[u8], part: &[u8], advances: usize) -> Self {
        let next = part.as_ptr().wrapping_add(LEAD.max(chunk.len()));
        Self { next, pace: (part.len() as u32).div_ceil(advances as u32) as usize }
    }

    /// Fetches some lines, counted from the next. Constants make each a single instruction.
    #[inline(always)]
    pub(crate) fn fetch(&self, lines: Range<usize>) {
        for line in lines {
            prefetch_far(self.next.wrapping_add(line * LINE));
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.pace);
    }
}
