//! Both products of a step, trimmed to the keys that each tile sees.

use std::ops::Range;

use tilewise_dtypes::internal::{stage, stage_copy};
use tilewise_kv_pack::internal::Half;
use tilewise_simd::tile::{
    COLUMN_GROUP, Extent, Lookahead, PANEL, Region, TILE_ROWS, multiply, row_tiles,
};

use super::Step;
use crate::kernel::STEP_PAGES;
use crate::kernel::visible::extent;

/// Neighbouring tiles that take the same keys of a page, and so go to the kernel together.
#[derive(Clone, Default)]
pub(super) struct Band {
    rows: Range<usize>,
    keys: Range<usize>,
    /// Whether the rows see anything in the step's earlier pages.
    started: bool,
}

impl Step<'_> {
    /// The step's first page from `page` on that any row sees.
    #[inline]
    pub(super) fn seen_from(&self, page: usize) -> Option<usize> {
        (page..STEP_PAGES).find(|&page| self.seen[page] != 0)
    }

    /// Queries x keys into the scores, or weights x values into `out`, a block at a time. Each
    /// block fetches one that is to come, and the page to come after the last is `then`.
    #[inline(always)]
    pub(super) fn multiply_pages(
        &mut self,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [f32],
    ) {
        let (source, first_page, height) = (self.source, self.first_page, self.rows.len());
        let (panels, ragged) =
            (source.dim(half).div_ceil(PANEL), !source.dim(half).is_multiple_of(PANEL));
        let mut upcoming = None;
        for page in 0..STEP_PAGES {
            if self.seen[page] == 0 {
                continue;
            }
            let (bands, tiles) = self.find_bands(half, page);
            let next_page = self.seen_from(page + 1).map(|page| (half, page)).or(then);
            // A small last panel has no time to fetch a whole one, so each fetches its like in the next
            // page. Otherwise short strips fetch the very next block, and so find each block only once.
            let page_ahead = ragged || tiles > 2;
            for panel in 0..panels {
                let block =
                    upcoming.take().unwrap_or_else(|| source.block(half, first_page + page, panel));

                let (next, next_panel) = match panel + 1 {
                    _ if page_ahead => (next_page, panel),
                    following if following < panels => (Some((half, page)), following),
                    _ => (next_page, 0),
                };
                let mut region = Region::EMPTY;
                if let Some((half, page)) = next
                    && next_panel * PANEL < source.dim(half)
                {
                    let next = source.block(half, first_page + page, next_panel);
                    (region, upcoming) = (next.region(), (!page_ahead).then_some(next));
                }
                let ahead = &mut Lookahead::new(region, tiles);
                // Narrow bands would each widen the block again.
                let b = &mut if bands > 2 {
                    stage_copy(block, self.staging)
                } else {
                    stage(block, self.staging)
                };
                let [depth, width] = b.shape();
                let (scores, by_panel) =
                    (&mut self.scores[page * height * PANEL..], panel * height * PANEL);
                for Band { rows, keys, started } in self.bands[..bands].iter().cloned() {
                    if half == Half::Keys {
                        let extent =
                            Extent { rows, depth: 0..depth, columns: keys, accumulate: panel > 0 };
                        multiply(&extent, &self.queries[by_panel..], b, scores, ahead);
                    } else {
                        let extent =
                            Extent { rows, depth: keys, columns: 0..width, accumulate: started };
                        multiply(&extent, scores, b, &mut out[by_panel..], ahead);
                    }
                }
            }
        }
    }

    /// Fills in the bands of a page, and counts them and their tiles.
    #[inline(always)]
    fn find_bands(&mut self, half: Half, page: usize) -> (usize, usize) {
        if self.whole {
            self.bands[0] = Band { rows: 0..self.rows.len(), keys: 0..PANEL, started: page > 0 };
            return (1, self.rows.len().div_ceil(TILE_ROWS));
        }
        let (mut bands, mut tiles) = (0, 0);
        for (rows, seen) in row_tiles(self.rows.len()).zip(&self.tiles) {
            if seen[page] == 0 {
                continue;
            }
            tiles += 1;
            let (mut keys, mut started) = (extent(seen[page]), false);
            match half {
                Half::Keys => {
                    keys = keys.start - keys.start % COLUMN_GROUP
                        ..keys.end.next_multiple_of(COLUMN_GROUP)
                }
                Half::Values => started = seen[..page].iter().any(|&bits| bits != 0),
            }
            match self.bands[..bands].last_mut() {
                Some(last)
                    if last.rows.end == rows.start
                        && last.keys == keys
                        && last.started == started =>
                {
                    last.rows.end = rows.end;
                }
                _ => (self.bands[bands], bands) = (Band { rows, keys, started }, bands + 1),
            }
        }
        (bands, tiles)
    }
}
