//! Fetching what the next product reads, from the inner loop of this one.
//!
//! A core holds only about ten misses at once, so a burst of prefetches stalls it as loads do. The
//! loop has a fixed number of them in each step, and only their addresses set the pace: a line that
//! is asked for again costs next to nothing.

use std::ops::Range;

use super::kinds::Kind;
use super::{PANEL, TILE_ROWS, UNROLL};
use crate::{Fetching, Format, LINE, prefetch};

/// Rows of memory to fetch.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    start: *const u8,
    /// The bytes that are left. With gaps between rows, these count whole lines.
    bytes: usize,
    /// The bytes between rows, or 0 if there are no gaps.
    stride: usize,
    row_bytes: usize,
    /// The bytes that are done in each of the first rows.
    column: usize,
}

impl Region {
    /// Rows with gaps between them are fetched this many at a time.
    pub const ROWS: usize = PANEL / UNROLL;
    /// No memory.
    pub const EMPTY: Self =
        Self { start: std::ptr::null(), bytes: 0, stride: 0, row_bytes: 0, column: 0 };

    /// `rows` stretches of `row_bytes`, `stride` bytes apart.
    #[inline]
    pub fn new(start: *const u8, rows: usize, row_bytes: usize, stride: usize) -> Self {
        if stride <= row_bytes {
            return Self { start, bytes: rows * stride, ..Self::EMPTY };
        }
        let misaligned = start.addr() % LINE;
        let slack = if stride.is_multiple_of(LINE) { misaligned } else { LINE - 1 };
        let row_bytes = (slack + row_bytes).next_multiple_of(LINE);
        let bytes = rows.next_multiple_of(Self::ROWS) * row_bytes;
        Self { start: start.wrapping_sub(misaligned), bytes, stride, row_bytes, column: 0 }
    }
}

/// Up to two regions, and the pace that covers them.
#[derive(Clone, Copy, Debug)]
pub struct Lookahead {
    regions: [Region; 2],
    tile_bytes: usize,
    fetching: Fetching,
}

impl Lookahead {
    /// Nothing to fetch.
    pub const NONE: Self =
        Self { regions: [Region::EMPTY; 2], tile_bytes: 0, fetching: Fetching::Near };

    /// Fetches `region` in the course of so many `tiles`.
    #[inline]
    pub fn new(region: Region, tiles: usize) -> Self {
        Self::of_both(region, Region::EMPTY, tiles)
    }

    /// Fetches what follows a contiguous `block`, while so many `rows` are multiplied by it.
    #[inline]
    pub fn beyond(block: Region, format: Format, rows: usize) -> Self {
        // Several rows may take a block in passes, of which the first needs all of it.
        let lead = match (Fetching::best(), rows, format) {
            // The hardware does better alone.
            (Fetching::Near, 1, Format::F32) => return Self::NONE,
            (Fetching::Near, 1, Format::F16 | Format::Bf16) => Fetching::Near.lead(),
            _ => block.bytes,
        };
        Self::new(
            Region { start: block.start.wrapping_add(lead), ..block },
            rows.div_ceil(TILE_ROWS),
        )
    }

    /// Fetches `first`, and then `second`.
    #[inline]
    pub fn of_both(first: Region, second: Region, tiles: usize) -> Self {
        // A tile fetches from one region, so the first one's last tile is partly idle.
        let tiles = tiles.saturating_sub(usize::from(second.bytes > 0));
        let tile_bytes = share(first.bytes + second.bytes, tiles);
        Self { regions: [first, second], tile_bytes, fetching: Fetching::best() }
    }

    /// Whether one stream keeps the pace.
    #[inline]
    pub(super) fn fits<K: Kind>(&self) -> bool {
        let fetches = PANEL / UNROLL * K::FETCHING_STEPS;
        let pairs_lines = self.fetching == Fetching::Streams && self.regions[0].stride == 0;
        self.tile_bytes <= fetches * LINE * if pairs_lines { 2 } else { 1 }
    }

    /// The share of a pass over `columns` of a tile of `[depth, width]`, in so many `streams`.
    /// With nothing left to fetch, it fetches a tile from `c`, which is needed at the end.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        [depth, width]: [usize; 2],
        columns: usize,
        streams: usize,
        c: *const f32,
    ) -> Fetcher {
        let [region, following] = &mut self.regions;
        if region.bytes == 0 {
            if following.bytes == 0 {
                let step = TILE_ROWS * size_of::<f32>();
                return Fetcher { next: c.cast(), streams, gap: 0, step, turn: step * UNROLL };
            }
            (*region, following.bytes) = (*following, 0);
        }
        let wanted = self.tile_bytes * (columns / streams);
        let step = if depth * width == PANEL * PANEL {
            wanted.div_ceil(PANEL * PANEL)
        } else {
            share(wanted, depth * width)
        };
        if region.stride == 0 {
            let (next, share) = (region.start, step * depth);
            region.start = next.wrapping_add(share * streams);
            region.bytes = region.bytes.saturating_sub(share * streams);
            // The streams each run in a page of their own, or make up one.
            let (gap, step) = match self.fetching {
                Fetching::Streams => (share, step),
                Fetching::Far | Fetching::Near => (step, step * streams),
            };
            return Fetcher { next, streams, gap, step, turn: step * UNROLL };
        }

        // One stream takes a few lines of a row in each turn. Several take a row in each step.
        let (next, stride) = (region.start.wrapping_add(region.column), region.stride);
        let (rows, bytes, step, turn) = if streams == 1 {
            let bytes = (step * UNROLL).next_multiple_of(LINE).min(LINE * UNROLL);
            let bytes = bytes.min(region.row_bytes - region.column);
            (Region::ROWS, bytes, bytes / UNROLL, stride)
        } else {
            (PANEL, streams * LINE, stride, stride.wrapping_mul(UNROLL))
        };
        region.bytes = region.bytes.saturating_sub(rows * bytes);
        region.column += bytes;
        if region.column >= region.row_bytes {
            (region.start, region.column) =
                (region.start.wrapping_add(stride.wrapping_mul(rows)), 0);
        }
        Fetcher { next, streams, gap: LINE, step, turn }
    }
}

/// A 32-bit division is three times as fast, and the figure is only a hint.
#[inline(always)]
fn share(total: usize, parts: usize) -> usize {
    if parts <= 1 { total } else { (total as u32).div_ceil((parts as u32).max(1)) as usize }
}

/// One pass's share of a [`Lookahead`].
pub(super) struct Fetcher {
    next: *const u8,
    streams: usize,
    /// The bytes between streams, between steps, and between turns of the loop.
    gap: usize,
    step: usize,
    turn: usize,
}

impl Fetcher {
    /// Fetches for the `step`th step of this turn.
    #[inline(always)]
    pub(super) fn fetch(&self, step: usize) {
        let first = self.next.wrapping_add(step.wrapping_mul(self.step));
        for stream in 0..self.streams {
            prefetch(first.wrapping_add(stream * self.gap));
        }
    }

    #[inline(always)]
    pub(super) fn next_turn(&mut self) {
        self.next = self.next.wrapping_add(self.turn);
    }
}

/// One pass's share of the next tile's rows of A and C, which are [`PANEL`] apart.
pub(super) struct NextTile {
    starts: [*const f32; 2],
    /// The elements that are behind, and that each turn of the loop covers.
    done: usize,
    turn: usize,
}

impl NextTile {
    #[inline(always)]
    pub(super) fn new(starts: [*const f32; 2], rows: usize, columns: Range<usize>) -> Self {
        let turn = rows * (columns.end - columns.start) * UNROLL / PANEL;
        Self { starts, done: rows * (PANEL + columns.start), turn }
    }

    /// Steps alternate between A and C. The later two are idle if a turn is within a line.
    #[inline(always)]
    pub(super) fn fetch(&self, step: usize) {
        if step < 2 || self.turn * size_of::<f32>() > LINE {
            prefetch(self.starts[step % 2].wrapping_add(self.done + step / 2 * self.turn / 2));
        }
    }

    #[inline(always)]
    pub(super) fn next_turn(&mut self) {
        self.done += self.turn;
    }
}
