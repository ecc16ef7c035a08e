//! Spreading the fetches for the next block evenly over the tiles of this one.

use tilewise_dtypes::internal::Format;
use tilewise_simd::LINE;
use tilewise_strided::MatRef;

use super::cursors::{NextBlock, Route};
use super::{Fetching, Policy, Region};
use crate::shape::{PANEL, TILE_ROWS, UNROLL};

/// Up to two regions, and the pace that covers them.
#[derive(Clone, Copy, Debug)]
pub struct Lookahead {
    regions: [Region; 2],
    tile_bytes: usize,
    fetching: Fetching,
}

impl Lookahead {
    /// Nothing to fetch.
    #[inline]
    pub const fn none() -> Self {
        Self { regions: [Region::EMPTY; 2], tile_bytes: 0, fetching: Fetching::Near }
    }

    /// Fetches `region` in the course of so many `tiles`.
    #[inline]
    pub fn new(region: Region, tiles: usize) -> Self {
        Self::of_both(region, Region::EMPTY, tiles)
    }

    /// Fetches `first`, and then `second`.
    #[inline]
    pub fn of_both(first: Region, second: Region, tiles: usize) -> Self {
        // A tile fetches from one region, so the first one's last tile is partly idle.
        let tiles = tiles.saturating_sub(usize::from(second.bytes() > 0));
        let tile_bytes = quick_div_ceil(first.bytes() + second.bytes(), tiles);
        Self { regions: [first, second], tile_bytes, fetching: Fetching::best() }
    }

    /// Fetches what follows a contiguous `block`, while so many `rows` are multiplied by it.
    #[inline]
    pub fn beyond(block: MatRef<'_>, rows: usize) -> Self {
        let region = Region::of(block);
        let lead = match (Fetching::best(), rows, block.format()) {
            // The hardware does better alone.
            (Fetching::Near, 1, Format::F32) => return Self::none(),
            (Fetching::Near, 1, Format::F16 | Format::Bf16) => Fetching::Near.lead(),
            // Several rows may take a block in passes, of which the first needs all of it.
            _ => region.bytes(),
        };
        Self::new(region.shifted(lead), rows.div_ceil(TILE_ROWS))
    }

    /// Whether a policy with one stream keeps the pace.
    #[inline]
    pub(crate) fn fits<P: Policy>(&self) -> bool {
        let fetches = PANEL / UNROLL * P::FETCHING_ROWS;
        let pairs_lines = self.fetching == Fetching::Streams && !self.regions[0].has_gaps();
        self.tile_bytes <= fetches * LINE * if pairs_lines { 2 } else { 1 }
    }

    /// What one pass fetches, which covers `columns` of a block of `[depth, width]` elements `B`.
    /// With nothing left, it fetches the tile's own rows of `c`, which it needs at the end.
    #[inline(always)]
    pub(crate) fn for_pass<P: Policy, B>(
        &mut self,
        [depth, width]: [usize; 2],
        columns: usize,
        c: *const u8,
    ) -> NextBlock<P> {
        let streams = if P::KEEPS_PACE { (columns * size_of::<B>()).div_ceil(LINE) } else { 1 };
        let [region, following] = &mut self.regions;
        if region.bytes() == 0 {
            if following.bytes() == 0 {
                return NextBlock::new(Route::even(c, 0, TILE_ROWS * size_of::<f32>()), streams);
            }
            *region = std::mem::replace(following, Region::EMPTY);
        }
        // The pass is `columns / width` of a tile, and has `depth` rows of B in each stream.
        let wanted = self.tile_bytes * (columns / streams);
        let pace = if depth * width == PANEL * PANEL {
            wanted.div_ceil(PANEL * PANEL)
        } else {
            quick_div_ceil(wanted, depth * width)
        };
        let route = if region.has_gaps() {
            region.take_rows(pace, streams)
        } else {
            region.take_bytes(pace, depth, streams, self.fetching)
        };
        NextBlock::new(route, streams)
    }
}

/// A 32-bit division is three times as fast, and the figure is only a hint.
#[inline(always)]
fn quick_div_ceil(total: usize, parts: usize) -> usize {
    if parts <= 1 { total } else { (total as u32).div_ceil((parts as u32).max(1)) as usize }
}
