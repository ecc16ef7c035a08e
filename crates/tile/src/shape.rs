//! The sizes of tiles, blocks and panels.

use std::ops::Range;

use tilewise_strided::Placement;

/// The columns of B and C in a panel, which is the unit in which B is packed: BLIS's NR. 64 columns
/// are four AVX-512 vectors. Narrower tiers cover a panel in several passes.
pub const PANEL: usize = 64;
/// Panels are padded to a multiple of this many columns, which is one vector of the widest tier.
pub const COLUMN_GROUP: usize = 16;
/// The most rows in a register tile. Six rows of four vectors take 24 of AVX-512's 32 registers,
/// and six rows of two take 12 of AVX2's 16.
pub(crate) const TILE_ROWS: usize = 6;
/// The rows of B in one iteration of the inner loop. Unrolling matters when another hardware thread
/// competes for the core's issue slots.
pub(crate) const UNROLL: usize = 4;

/// The block sizes of one [`Product`](crate::Product). Only `depth` affects the bits of a result.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    /// The rows of B in a block, which stays in L1 while the rows of A pass it.
    pub depth: usize,
    /// The most rows of C in a register tile: BLIS's MR.
    pub tile_rows: usize,
    /// The most rows of A in one task: BLIS's MC. It is whole tiles.
    pub strip_rows: usize,
    /// Rows times blocks in the slab of packed A that stays in L2: BLIS's MC x KC.
    pub slab_size: usize,
    /// Whether packing A is so slow that it should be done once for all workers, and not by each.
    pub packs_once: bool,
    /// Whether the kernel prefetches B by itself, and so needs no [`Prefetch`](crate::Prefetch).
    pub prefetches_b: bool,
    /// The multiply-adds that take about 10 µs, and so make another thread worth waking.
    pub grain: usize,
}

impl Blocking {
    /// The block sizes for the register tile in `loops`. A strip is 43 tiles, or 258 rows: the
    /// fewest whole tiles that cover a batch of 256. One packed row of a block is 256 bytes, so a
    /// slab of 4 x 258 rows is 258 KiB, or half of Zen 3's L2. The accumulators of four panels take
    /// the other half. At 50 multiply-adds a nanosecond, the grain is 10 µs.
    pub(crate) const fn of_register_tile(depth: usize) -> Self {
        let strip_rows = 43 * TILE_ROWS;
        let slab_size = 4 * strip_rows;
        Self {
            depth,
            tile_rows: TILE_ROWS,
            strip_rows,
            slab_size,
            packs_once: false,
            prefetches_b: false,
            grain: 500_000,
        }
    }

    /// Up to this many rows, a product is bound by reading B from memory, and not by arithmetic.
    #[inline]
    pub const fn streaming_rows(&self) -> usize {
        4 * self.tile_rows
    }

    /// How many tiles cover `rows`.
    #[inline]
    pub const fn tiles(&self, rows: usize) -> usize {
        rows.div_ceil(self.tile_rows)
    }

    /// Cuts `rows` into the fewest tiles, of nearly equal height, since a short tile runs below peak.
    #[inline]
    pub fn row_tiles(
        &self,
        rows: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<> {
        let [taller, shorter] = TileRun::covering(rows, self.tile_rows);
        let start = move |tile: usize| tile * shorter.height + tile.min(taller.tiles);
        (0..taller.tiles + shorter.tiles).map(move |tile| start(tile)..start(tile + 1))
    }
}

/// Consecutive register tiles of one height.
#[derive(Clone, Copy)]
pub(crate) struct TileRun {
    pub(crate) height: usize,
    pub(crate) tiles: usize,
}

impl TileRun {
    /// The tiles of [`Blocking::row_tiles`]: the taller ones, and then those that are one row
    /// shorter. Either run may be empty.
    #[inline]
    pub(crate) fn covering(rows: usize, tile_rows: usize) -> [Self; 2] {
        let tiles = rows.div_ceil(tile_rows);
        let height = if tiles <= 1 { rows } else { (rows as u32 / tiles as u32) as usize };
        let taller = rows - height * tiles;
        [Self { height: height + 1, tiles: taller }, Self { height, tiles: tiles - taller }]
    }
}

/// The part of a block's product to compute.
#[derive(Clone, Debug, Default)]
pub struct Extent {
    /// Rows of A and C.
    pub rows: Range<usize>,
    /// Columns of A and rows of B.
    pub depth: Range<usize>,
    /// Columns of B and C, from a multiple of [`COLUMN_GROUP`]. Others may be computed too.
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

    /// Whether `next` is the same work on the rows that follow.
    #[inline]
    pub fn is_continued_by(&self, next: &Self) -> bool {
        (self.rows.end, &self.depth, &self.columns, self.accumulate)
            == (next.rows.start, &next.depth, &next.columns, next.accumulate)
    }
}

/// The columns of the `index`th panel, of `len` in all.
#[inline]
pub fn panel_range(index: usize, len: usize) -> Range<usize> {
    index * PANEL..len.min((index + 1) * PANEL)
}

/// Where a panel lies in a packed `[k, n]` matrix of floats or integers. Panels lie end to end, each
/// in row-major order, and the last is padded with zeros to whole column groups.
#[inline]
pub fn packed_panel([k, n]: [usize; 2], index: usize) -> Placement {
    let width = panel_range(index, n).len().next_multiple_of(COLUMN_GROUP);
    Placement { offset: index * PANEL * k, shape: [k, width], strides: [width, 1] }
}
