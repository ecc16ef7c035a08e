//! The sizes of tiles, blocks and panels.

use std::ops::Range;

/// The columns in a panel, and so in a block.
pub const PANEL: usize = 64;
/// The most rows in one tile.
pub const TILE_ROWS: usize = 6;
/// Widths are multiples of this on every tier.
pub const COLUMN_GROUP: usize = 16;
/// The 32-bit elements in a staged block.
pub const STAGING: usize = PANEL * PANEL;

/// The rows of B in one iteration of the inner loop. Unrolling matters when another hardware thread
/// competes for the core's issue slots.
pub(crate) const UNROLL: usize = 4;

/// The part of a block's product to compute.
#[derive(Clone, Debug)]
pub struct Extent {
    /// Rows of A and C.
    pub rows: Range<usize>,
    /// Columns of A and rows of B.
    pub depth: Range<usize>,
    /// Columns of B and C, from a multiple of [`COLUMN_GROUP`]. The rest of the last group must
    /// exist, and may or may not be computed.
    pub columns: Range<usize>,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
}

impl Extent {
    /// All of a block of `[depth, width]`, for the first `rows` rows.
    #[inline]
    pub fn whole(rows: usize, [depth, width]: [usize; 2], accumulate: bool) -> Self {
        Self { rows: 0..rows, depth: 0..depth, columns: 0..width, accumulate }
    }
}

/// The columns of the `index`th panel, of `len` in all.
#[inline]
pub fn panel_range(index: usize, len: usize) -> Range<usize> {
    index * PANEL..len.min((index + 1) * PANEL)
}

/// Cuts `rows` into the fewest tiles, of nearly equal height: a short tile runs below peak.
#[inline]
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let [taller, shorter] = Stack::covering(rows);
    let start = move |tile: usize| tile * shorter.height + tile.min(taller.tiles);
    (0..taller.tiles + shorter.tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// Tiles of one height, one below another.
#[derive(Clone, Copy)]
pub(crate) struct Stack {
    pub(crate) height: usize,
    pub(crate) tiles: usize,
}

impl Stack {
    /// The tiles of [`row_tiles`]. Either stack may have none.
    #[inline]
    pub(crate) fn covering(rows: usize) -> [Self; 2] {
        let tiles = rows.div_ceil(TILE_ROWS);
        let height = if tiles <= 1 { rows } else { (rows as u32 / tiles as u32) as usize };
        let taller = rows - height * tiles;
        [Self { height: height + 1, tiles: taller }, Self { height, tiles: tiles - taller }]
    }
}
