//! Spreading the prefetches for the next block evenly over the tiles of this one.

use std::marker::PhantomData;
use std::ops::Range;

use tilewise_simd::{Cpu, LINE, prefetch};

use super::{Policy, Region};
use crate::shape::{PANEL, TILE_ROWS, UNROLL};

/// Up to two regions to prefetch, and the rate at which the tiles of one block must prefetch to
/// cover them.
#[derive(Clone, Copy, Debug)]
pub struct Prefetch {
    regions: [Region; 2],
    bytes_per_tile: usize,
    interleaves: bool,
}

impl Prefetch {
    /// Nothing to prefetch.
    #[inline]
    pub const fn none() -> Self {
        Self { regions: [Region::EMPTY; 2], bytes_per_tile: 0, interleaves: false }
    }

    /// Prefetches `region`, spread over the given number of `tiles`.
    #[inline]
    pub fn new(region: Region, tiles: usize) -> Self {
        Self::of_both(region, Region::EMPTY, tiles)
    }

    /// Prefetches `first`, and then `second`.
    #[inline]
    pub fn of_both(first: Region, second: Region, tiles: usize) -> Self {
        // A tile prefetches from one region only, so the first region's last tile is partly idle.
        let tiles = tiles.saturating_sub(usize::from(second.bytes() > 0));
        let bytes_per_tile = quick_div_ceil(first.bytes() + second.bytes(), tiles);
        let interleaves = Cpu::current().core.interleaves_prefetches();
        Self { regions: [first, second], bytes_per_tile, interleaves }
    }

    /// Whether a policy that prefetches one line at a time is fast enough.
    #[inline]
    pub(crate) fn fits<P: Policy>(&self) -> bool {
        let lines = PANEL / UNROLL * P::PREFETCHING_ROWS;
        let loads_pairs = self.interleaves && !self.regions[0].has_gaps();
        self.bytes_per_tile <= lines * LINE * if loads_pairs { 2 } else { 1 }
    }

    /// The next `bytes` of a region without gaps, for a loop that prefetches as fast as it reads.
    #[inline(always)]
    #[cfg(feature = "attention")]
    pub(crate) fn take(&mut self, bytes: usize) -> *const u8 {
        let region = &mut self.regions[0];
        region.take_bytes(bytes.min(region.bytes()), 1, 1, false).start
    }

    /// Prefetches one of `shares` equal parts of what is left, for a kernel whose instructions take
    /// so long that a burst of prefetches hides behind them.
    #[inline(always)]
    pub(crate) fn issue_share(&mut self, shares: usize) {
        self.regions
            .iter_mut()
            .for_each(|region| region.prefetch_start(quick_div_ceil(region.bytes(), shares)));
    }

    /// The prefetches for one pass, which covers `columns` of a block of `[depth, width]` elements
    /// of type `B`. When both regions are done, the pass prefetches the tile's own rows of `c`,
    /// which it stores to at its end.
    #[inline(always)]
    pub(crate) fn for_pass<P: Policy, B>(
        &mut self,
        shape: [usize; 2],
        columns: usize,
        c: *const u8,
    ) -> NextBlock<P> {
        let streams = if P::KEEPS_PACE { (columns * size_of::<B>()).div_ceil(LINE) } else { 1 };
        NextBlock {
            pattern: self.pattern(shape, columns, streams, c),
            streams,
            policy: PhantomData,
        }
    }

    #[inline(always)]
    fn pattern(
        &mut self,
        [depth, width]: [usize; 2],
        columns: usize,
        streams: usize,
        c: *const u8,
    ) -> Pattern {
        let [region, following] = &mut self.regions;
        if region.bytes() == 0 {
            if following.bytes() == 0 {
                return Pattern::even(c, 0, TILE_ROWS * size_of::<f32>());
            }
            *region = std::mem::replace(following, Region::EMPTY);
        }
        // The pass gets `columns / width` of a tile's bytes. They are divided among its streams,
        // each of which advances once for each of the `depth` rows of B.
        let wanted = self.bytes_per_tile * (columns / streams);
        let rate = if depth * width == PANEL * PANEL {
            wanted.div_ceil(PANEL * PANEL)
        } else {
            quick_div_ceil(wanted, depth * width)
        };
        if region.has_gaps() {
            region.take_rows(rate, streams)
        } else {
            region.take_bytes(rate, depth, streams, self.interleaves)
        }
    }
}

/// A 32-bit division is three times as fast as a 64-bit one. Truncation is harmless, since the
/// result only sets a prefetch rate.
#[inline(always)]
fn quick_div_ceil(total: usize, parts: usize) -> usize {
    if parts <= 1 { total } else { (total as u32).div_ceil((parts as u32).max(1)) as usize }
}

/// The first address that a pass prefetches, and the bytes by which the address moves on.
pub(super) struct Pattern {
    pub(super) start: *const u8,
    pub(super) per_stream: usize,
    /// For each row of B within an iteration.
    pub(super) per_row: usize,
    pub(super) per_iteration: usize,
}

impl Pattern {
    /// A pattern with one constant stride, within iterations and between them.
    #[inline(always)]
    pub(super) fn even(start: *const u8, per_stream: usize, per_row: usize) -> Self {
        Self { start, per_stream, per_row, per_iteration: per_row.wrapping_mul(UNROLL) }
    }
}

/// The part of the next block of B that one pass prefetches.
pub(crate) struct NextBlock<P> {
    pattern: Pattern,
    streams: usize,
    policy: PhantomData<P>,
}

impl<P: Policy> NextBlock<P> {
    /// The prefetches that go with an iteration's `row`th row of B.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: usize) {
        if const { P::PREFETCHING_ROWS > 0 }
            && row * P::PREFETCHING_ROWS % UNROLL < P::PREFETCHING_ROWS
        {
            let first = self.pattern.start.wrapping_add(row.wrapping_mul(self.pattern.per_row));
            for stream in 0..self.streams {
                prefetch(first.wrapping_add(stream * self.pattern.per_stream));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.pattern.start = self.pattern.start.wrapping_add(self.pattern.per_iteration);
    }
}

/// The part of the next tile's rows of A and C that one pass prefetches. The rows are [`PANEL`]
/// words apart.
pub(crate) struct NextTile<P> {
    starts: [*const u32; 2],
    /// In words.
    offset: usize,
    per_iteration: usize,
    policy: PhantomData<P>,
}

impl<P: Policy> NextTile<P> {
    #[inline(always)]
    pub(crate) fn new(starts: [*const u32; 2], rows: usize, columns: Range<usize>) -> Self {
        let per_iteration = rows * (columns.end - columns.start) * UNROLL / PANEL;
        Self { starts, offset: rows * (PANEL + columns.start), per_iteration, policy: PhantomData }
    }

    /// Even rows of B prefetch A, and odd ones C. If an iteration's share is within one cache line,
    /// the first two rows are enough.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: usize) {
        if const { P::PREFETCHES_NEXT_TILE }
            && (row < 2 || self.per_iteration * size_of::<u32>() > LINE)
        {
            prefetch(
                self.starts[row % 2].wrapping_add(self.offset + row / 2 * self.per_iteration / 2),
            );
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.offset += self.per_iteration;
    }
}
