//! Both products of a step, trimmed to the keys that each tile sees.

use std::ops::Range;

use tilewise_dtypes::internal::Format;
use tilewise_kv_pack::internal::Half;
use tilewise_tile::floats::{Along, Stretches};
use tilewise_tile::{COLUMN_GROUP, Extent, PANEL, TILE_ROWS, panel_range, row_tiles};

use super::Step;
use super::feed::{Feed, InPlaceFeed, Turn};
use super::operand::Use;
use crate::kernel::source::{Cached, InPlace, Source};
use crate::kernel::visible::extent;
use crate::schedule::STEP_PAGES;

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

    /// Queries x keys into the scores, or weights x values into `out`. The page that is read after
    /// the last is `then`.
    #[inline(always)]
    pub(super) fn multiply_pages(
        &mut self,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [f32],
    ) {
        if self.whole
            && self.rows.len() <= TILE_ROWS
            && !self.rows.job.scoring.is_rounded
            && let Source::InPlace(InPlace::Cached(cached)) = self.source
            && let Some(format) = cached.pages.format_of_stretches()
        {
            return self.multiply_at_once(cached, format, half, then, out);
        }
        match self.source {
            Source::InPlace(source) => {
                self.multiply_fed(InPlaceFeed { source, upcoming: None }, half, then, out);
            }
            Source::Nibbles(cached) => self.multiply_apart(cached, half, then, out),
            Source::Scattered(scattered) => self.multiply_apart(scattered, half, then, out),
        }
    }

    /// The usual step of decoding: one tile sees every key, and they are in our cache.
    #[inline(always)]
    fn multiply_at_once(
        &mut self,
        cached: &Cached<'_>,
        format: Format,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [f32],
    ) {
        let each = &mut [&[][..]; STEP_PAGES];
        for (page, stretch) in each.iter_mut().enumerate() {
            *stretch = cached.record(self.first_page + page).stretch(half);
        }
        let then = then.map(|(half, page)| cached.record(self.first_page + page).stretch(half));
        let heads = self.rows.job.schedule.heads;
        let (along, len, a, c) = match half {
            Half::Keys => (Along::Depth, heads.dim, self.queries, &mut *self.scores),
            Half::Values => (Along::Width, heads.value_dim, &*self.scores, out),
        };
        Stretches { format, each, along, len, then }.multiply(self.rows.len(), a, c);
    }

    /// Keeps the rarer feeds out of the common one's code.
    #[inline(never)]
    fn multiply_apart(
        &mut self,
        feed: impl Feed,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [f32],
    ) {
        self.multiply_fed(feed, half, then, out);
    }

    #[inline(always)]
    fn multiply_fed(
        &mut self,
        mut feed: impl Feed,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [f32],
    ) {
        let height = self.rows.len();
        let is_rounded = self.rows.job.scoring.is_rounded;
        let heads = self.rows.job.schedule.heads;
        let dims = [heads.dim, heads.value_dim];
        for page in 0..STEP_PAGES {
            if self.seen[page] == 0 {
                continue;
            }
            let (bands, tiles) = self.find_bands(half, page);
            let how = Use { rows: height, bands, tiles, is_rounded };
            let next_page = self.seen_from(page + 1).map(|page| (half, page)).or(then);
            let next_page = next_page.map(|(half, page)| (half, self.first_page + page));
            for panel in 0..dims[half as usize].div_ceil(PANEL) {
                let turn = Turn { half, page: self.first_page + page, panel, next_page, dims };
                let (b, ahead) = &mut feed.operand(turn, how, self.staging);
                let depth = b.shape()[0];
                let width = panel_range(panel, dims[half as usize]).len();
                let scores = &mut self.scores[page * height * PANEL..];
                let panel_start = panel * height * PANEL;
                for Band { rows, keys, started } in self.bands[..bands].iter().cloned() {
                    if half == Half::Keys {
                        let extent =
                            Extent { rows, depth: 0..depth, columns: keys, accumulate: panel > 0 };
                        b.multiply(&extent, &self.queries[panel_start..], scores, ahead);
                    } else {
                        let extent =
                            Extent { rows, depth: keys, columns: 0..width, accumulate: started };
                        b.multiply(&extent, scores, &mut out[panel_start..], ahead);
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
        let mut bands = 0;
        let mut tiles = 0;
        for (rows, seen) in row_tiles(self.rows.len()).zip(&self.tiles) {
            if seen[page] == 0 {
                continue;
            }
            tiles += 1;
            let mut keys = extent(seen[page]);
            let mut started = false;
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
