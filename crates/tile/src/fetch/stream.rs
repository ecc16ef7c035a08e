//! Fetching memory that is read in order from end to end, as block weights are.
//!
//! The lines go to the second-level cache. On Zen 4, one row then reads at nine tenths of the
//! bandwidth. Asking for them in the first, or for every other one, gave two thirds. Intel's cores
//! read faster from several pages at once, so there the next few chunks are fetched side by side.

use std::ops::Range;

use tilewise_simd::{LINE, prefetch_far};

use super::Fetching;

/// The least distance by which fetching leads.
const LEAD: usize = 8 << 10;
/// The lines in a round of fetching: neighbours, or one from each of as many chunks.
const ROUND: usize = 4;

/// The memory that is fetched next, and the pace at which it moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    next: *const u8,
    /// The bytes between the lines of a round, and between rounds.
    across: usize,
    along: usize,
    pace: usize,
}

impl Stream {
    /// Fetches as much as `part` from the same part of the chunks that follow `chunk`, in the course
    /// of so many calls to `advance`.
    #[inline]
    pub(crate) fn beyond(chunk: &[u8], part: &[u8], advances: usize) -> Self {
        let pace = |bytes: usize| (bytes as u32).div_ceil(advances as u32) as usize;
        if Fetching::best() != Fetching::Streams {
            // The first of several tiles needs a whole chunk, so the lead is at least that.
            let next = part.as_ptr().wrapping_add(LEAD.max(chunk.len()));
            return Self { next, across: LINE, along: ROUND * LINE, pace: pace(part.len()) };
        }
        // Chunks lie end to end, so addresses number them. Each of four takes a quarter of the next four.
        let number = (chunk.as_ptr().addr() as u32 / chunk.len() as u32) as usize % ROUND;
        let quarter = part.len() / ROUND;
        let next = part.as_ptr().wrapping_add((ROUND - number) * chunk.len() + number * quarter);
        Self { next, across: chunk.len(), along: LINE, pace: pace(quarter) }
    }

    /// Fetches some lines, counted from the next.
    #[inline(always)]
    pub(crate) fn fetch(&self, lines: Range<usize>) {
        for line in lines {
            let round = self.next.wrapping_add(line / ROUND * self.along);
            prefetch_far(round.wrapping_add(line % ROUND * self.across));
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.pace);
    }
}
