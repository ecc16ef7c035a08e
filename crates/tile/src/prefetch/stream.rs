//! Prefetching at a fixed distance, in memory that is read in order, as block weights are.
//!
//! Every line is prefetched. On Zen 4, one row then reads at nine tenths of the bandwidth, whereas
//! prefetching only every other line gives two thirds. The addresses rise steadily, whatever the order
//! in which a kernel loads a chunk. Going over a chunk twice makes one row a third slower on Zen 3.

use std::ops::Range;

use tilewise_simd::{Cpu, LINE, prefetch, prefetch_l2};

/// The least prefetch distance. At 30 GB/s, 8 KiB is 270 ns: about twice the latency of memory.
const DISTANCE: usize = 8 << 10;

/// The memory that is prefetched next, and the rate at which it moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    next: *const u8,
    /// The bytes between the lines of a round, and between rounds.
    per_line: usize,
    per_round: usize,
    per_advance: usize,
    /// If set, the lines are consecutive.
    is_for_l1: bool,
}

impl Stream {
    /// The lines in a round of prefetches: four neighbours, or one from each of four chunks.
    pub(crate) const ROUND: usize = 4;

    /// A stream that prefetches one chunk's worth of the chunks after `chunk`, spread over
    /// `advances` calls to [`advance`](Self::advance).
    ///
    /// It takes scales and codes as they lie. Prefetching the scales apart, all at once, makes one
    /// row of Q6_K a seventh slower on Zen 5.
    #[inline]
    pub(crate) fn beyond(chunk: &[u8], advances: usize) -> Self {
        let share = |bytes: usize| (bytes as u32).div_ceil(advances as u32) as usize;
        let core = Cpu::current().core;
        if !core.interleaves_prefetches() && !core.prefers_several_streams() {
            // The first tile reads a whole chunk, so the prefetch distance must be at least one
            // chunk.
            let next = chunk.as_ptr().wrapping_add(DISTANCE.max(chunk.len()));
            return Self {
                next,
                per_line: LINE,
                per_round: Self::ROUND * LINE,
                per_advance: share(chunk.len()),
                is_for_l1: core.streams_into_l1(),
            };
        }
        // To keep four memory streams open, chunk i prefetches quarter i % 4 of each of the next four
        // chunks. Chunks lie end to end, so an address gives i.
        let number = (chunk.as_ptr().addr() as u32 / chunk.len() as u32) as usize % Self::ROUND;
        let quarter = chunk.len() / Self::ROUND;
        let next =
            chunk.as_ptr().wrapping_add((Self::ROUND - number) * chunk.len() + number * quarter);
        Self {
            next,
            per_line: chunk.len(),
            per_round: LINE,
            per_advance: share(quarter),
            is_for_l1: false,
        }
    }

    /// Prefetches some cache lines. Line 0 is at the current position.
    #[inline(always)]
    pub(crate) fn prefetch(&self, lines: Range<usize>) {
        if !self.is_for_l1 {
            return self.prefetch_l2(lines);
        }
        for line in lines {
            prefetch(self.next.wrapping_add(line * LINE));
        }
    }

    /// Like [`prefetch`](Self::prefetch), but into L2 on every core, and so with no branch.
    #[inline(always)]
    pub(crate) fn prefetch_l2(&self, lines: Range<usize>) {
        for line in lines {
            let round = self.next.wrapping_add(line / Self::ROUND * self.per_round);
            prefetch_l2(round.wrapping_add(line % Self::ROUND * self.per_line));
        }
    }

    /// Moves on by one of the equal `parts` of an advance.
    #[inline(always)]
    pub(crate) fn advance(&mut self, parts: usize) {
        self.next = self.next.wrapping_add(self.per_advance.div_ceil(parts));
    }
}
