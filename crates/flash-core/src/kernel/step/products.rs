//! Both products of a step, trimmed to the keys that each tile sees.

use std::ops::Range;

use tilewise_dtypes::internal::Format;
use tilewise_kv_pack::internal::Half;
use tilewise_tile::floats::{Along, Floats, Stretches};
use tilewise_tile::{COLUMN_GROUP, Choice, Extent, PANEL, PacksInPlace, RowSlot, panel_range};

use super::feed::{BlockId, Feed, InPlaceFeed};
use super::{Buffers, Step};
use crate::kernel::source::{Cached, InPlace, Source};
use crate::kernel::visible::extent;
use crate::schedule::{BLOCKING, STEP_PAGES};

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
        out: &mut [[f32; PANEL]],
    ) {
        if self.whole
            && self.rows.len() <= BLOCKING.tile_rows
            && let Choice::Floats(Floats::EXACT) = self.rows.job.product
            && let Source::InPlace(InPlace::Cached(cached)) = self.source
            && let Some(format) = cached.pages.format_of_stretches()
        {
            return self.multiply_at_once(cached, format, half, then, out);
        }
        let in_place = |source| InPlaceFeed { source, upcoming: None };
        match (self.rows.job.product, self.source) {
            (Choice::Floats(p), Source::InPlace(source)) => {
                self.multiply_fed(p, in_place(source), half, then, out)
            }
            (Choice::Floats(p), Source::Scattered(source)) => {
                self.multiply_fed(p, source, half, then, out)
            }
            (Choice::Bf16Pairs(p), Source::InPlace(source)) => {
                self.multiply_fed(p, in_place(source), half, then, out)
            }
            (Choice::Bf16Pairs(p), Source::Scattered(source)) => {
                self.multiply_fed(p, source, half, then, out)
            }
            (Choice::Nibbles(p), Source::Nibbles(source)) => {
                self.multiply_fed(p, source, half, then, out)
            }
            (other, _) => unreachable!("{other:?} was not chosen for this source"),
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
        out: &mut [[f32; PANEL]],
    ) {
        let each = &mut [&[][..]; STEP_PAGES];
        for (page, stretch) in each.iter_mut().enumerate() {
            *stretch = cached.record(self.first_page + page).stretch(half);
        }
        let then = then.map(|(half, page)| cached.record(self.first_page + page).stretch(half));
        let heads = self.rows.job.schedule.heads;
        let [queries, scores] =
            [&mut *self.buffers.queries, self.buffers.scores].map(RowSlot::floats);
        let (along, len, a, c) = match half {
            Half::Keys => (Along::Depth, heads.dim, queries, scores),
            Half::Values => (Along::Width, heads.value_dim, scores, out),
        };
        Stretches { format, each, along, len, then }.multiply(
            self.rows.len(),
            a.as_flattened(),
            c.as_flattened_mut(),
        );
    }

    #[inline(never)]
    fn multiply_fed<P: PacksInPlace>(
        &mut self,
        product: P,
        mut feed: impl Feed<P>,
        half: Half,
        then: Option<(Half, usize)>,
        out: &mut [[f32; PANEL]],
    ) {
        let height = self.rows.len();
        let heads = self.rows.job.schedule.heads;
        let dims = [heads.dim, heads.value_dim];
        for page in 0..STEP_PAGES {
            if self.seen[page] == 0 {
                continue;
            }
            let (bands, tiles) = self.find_bands(half, page);
            let next_page = self.seen_from(page + 1).map(|page| (half, page)).or(then);
            let next_page = next_page.map(|(half, page)| (half, self.first_page + page));
            let Buffers { queries, scores, staging, gathered } = &mut self.buffers;
            let scores = &mut scores[page * height..][..height];
            for panel in 0..dims[half as usize].div_ceil(PANEL) {
                let id = BlockId { half, page: self.first_page + page, panel, next_page, dims };
                let (b, depth, mut prefetch) = feed.block(id, tiles, gathered);
                let width = panel_range(panel, dims[half as usize]).len();
                let parts =
                    self.bands[..bands].iter().cloned().map(|Band { rows, keys, started }| {
                        match half {
                            Half::Keys => Extent {
                                rows,
                                depth: 0..depth,
                                columns: keys,
                                accumulate: panel > 0,
                            },
                            Half::Values => {
                                Extent { rows, depth: keys, columns: 0..width, accumulate: started }
                            }
                        }
                    });
                let (a, c) = match half {
                    Half::Keys => (&queries[panel * height..], RowSlot::floats(scores)),
                    Half::Values => (&*scores, &mut out[panel * height..][..height]),
                };
                product.multiply(parts, RowSlot::packed::<P>(a), b, c, staging, &mut prefetch);
            }
        }
    }

    /// Fills in the bands of a page, and counts them and their tiles.
    #[inline(always)]
    fn find_bands(&mut self, half: Half, page: usize) -> (usize, usize) {
        if self.whole {
            self.bands[0] = Band { rows: 0..self.rows.len(), keys: 0..PANEL, started: page > 0 };
            return (1, BLOCKING.tiles(self.rows.len()));
        }
        let mut bands = 0;
        let mut tiles = 0;
        for (rows, seen) in BLOCKING.row_tiles(self.rows.len()).zip(&self.tiles) {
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
