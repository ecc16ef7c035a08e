//! One softmax step of one strip: Q x K, the weights, and weights x V.

use std::ops::Range;

use tilewise_dtypes::internal::{bytes, panel_range, stage, stage_copy};
use tilewise_kv_pack::internal::Half;
use tilewise_simd::tile::{
    COLUMN_GROUP, Extent, Lookahead, PANEL, Panel, Region, TILE_ROWS, multiply, row_tiles,
};
use tilewise_simd::{LINE, dispatch, prefetch};

use super::softmax::{Scales, Softmax};
use super::visible::{self, Bits, extent};
use super::{Rows, STEP_PAGES, Source, State};
use crate::plan::{MAX_STRIP_ROWS, STEP_KEYS};

pub(super) struct Step<'a> {
    rows: &'a Rows<'a>,
    source: &'a Source<'a>,
    queries: &'a [f32],
    scores: &'a mut [f32],
    staging: &'a mut [f32],

    first_page: usize,
    /// What each row sees, what any row of each tile sees, and what any row at all sees.
    visible: &'a mut [Bits],
    tiles: [Bits; MAX_STRIP_ROWS / TILE_ROWS],
    seen: Bits,
    /// The bands of the page at hand.
    bands: [Band; MAX_STRIP_ROWS / TILE_ROWS],
}

/// Neighbouring tiles that take the same keys of a page, and so go to the kernel together.
#[derive(Clone, Default)]
struct Band {
    rows: Range<usize>,
    keys: Range<usize>,
    /// Whether the rows see anything in the step's earlier pages.
    started: bool,
}

impl<'a> Step<'a> {
    #[inline]
    pub(super) fn new(
        rows: &'a Rows<'a>,
        source: &'a Source<'a>,
        visible: &'a mut [Bits],
        [queries, scores, staging]: [&'a mut [f32]; 3],
    ) -> Self {
        Self {
            rows,
            source,
            queries,
            scores,
            staging,
            first_page: 0,
            visible,
            tiles: [[0; _]; _],
            seen: [0; _],
            bands: std::array::repeat(Band::default()),
        }
    }

    /// Moves to a step, and says whether any row sees any of its keys.
    pub(super) fn select(&mut self, step: usize) -> bool {
        self.first_page = step * STEP_PAGES;
        visible::find(self.rows, step * STEP_KEYS, self.visible);
        let tiles = row_tiles(self.rows.len());
        for (bits, rows) in self.tiles.iter_mut().zip(tiles.clone()) {
            *bits = union(&self.visible[rows]);
        }
        self.seen = union(&self.tiles[..tiles.len()]);
        self.seen != [0; _]
    }

    /// Fills `state` with the result over this step's keys alone. `more` says that the next step follows.
    pub(super) fn run(&mut self, state: &mut [f32], more: bool) {
        let (heads, mut state) = (self.rows.job.schedule.heads, State::new(state, self.rows.len()));
        let scales = self.scales();
        if heads.dim == 0 {
            self.scores.fill(0.0);
        }
        let first_seen = self.seen_from(0).map(|page| (Half::Values, page));
        self.multiply_pages(Half::Keys, first_seen, state.values);
        self.weigh(&mut state, scales);
        self.multiply_pages(Half::Values, more.then_some((Half::Keys, STEP_PAGES)), state.values);
        self.clear_blind_tiles(state.values);
        self.redo_rows_spoiled_by_hidden_values(state.values);
    }

    /// The scales of keys and of values for each page, on their way into the cache.
    fn scales(&self) -> [Scales<'a>; 2] {
        let mut all = [[None; STEP_PAGES]; 2];
        for page in (0..STEP_PAGES).filter(|&page| self.seen[page] != 0) {
            for (side, half) in [Half::Keys, Half::Values].into_iter().enumerate() {
                let Some(scales) = self.source.scales(half, self.first_page + page) else {
                    return all;
                };
                bytes(scales).chunks(LINE).for_each(|line| prefetch(line.as_ptr()));
                all[side][page] = Some(scales);
            }
        }
        all
    }

    /// The step's first page from `page` on that any row sees.
    #[inline]
    fn seen_from(&self, page: usize) -> Option<usize> {
        (page..STEP_PAGES).find(|&page| self.seen[page] != 0)
    }

    /// Queries x keys into the scores, or weights x values into `out`, a block at a time. Each
    /// block fetches one that is to come, and the page to come after the last is `then`.
    #[inline(always)]
    fn multiply_pages(&mut self, half: Half, then: Option<(Half, usize)>, out: &mut [f32]) {
        let (source, first_page, height) = (self.source, self.first_page, self.rows.len());
        let panels = source.panels(half);
        let mut upcoming = None;
        for page in 0..STEP_PAGES {
            if self.seen[page] == 0 {
                continue;
            }
            let (bands, tiles) = self.find_bands(half, page);
            let next_page = self.seen_from(page + 1).map(|page| (half, page)).or(then);
            for panel in 0..panels {
                let block =
                    upcoming.take().unwrap_or_else(|| source.block(half, first_page + page, panel));
                // A tall strip fetches a page ahead, so that a small last panel has little to fetch.
                let (next, next_panel) = match panel + 1 {
                    _ if tiles > 2 => (next_page, panel),
                    following if following < panels => (Some((half, page)), following),
                    _ => (next_page, 0),
                };
                let mut region = Region::EMPTY;
                if let Some((half, page)) = next
                    && next_panel < source.panels(half)
                {
                    let next = source.block(half, first_page + page, next_panel);
                    (region, upcoming) = (next.region(), (tiles <= 2).then_some(next));
                }
                let ahead = &mut Lookahead::new(region, tiles);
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

    fn weigh(&mut self, state: &mut State<'_>, [key_scales, value_scales]: [Scales<'_>; 2]) {
        let (rows, first_key) = (self.rows, self.first_page * PANEL);
        let bias_buffer = &mut self.staging.as_chunks_mut().0[0];
        let mut softmax = Softmax {
            rows,
            first_key,
            visible: self.visible,
            key_scales,
            value_scales,
            bias_buffer,
        };
        let scores = self.scores.as_chunks_mut().0;
        dispatch!(|s| {
            for (tile, seen) in row_tiles(rows.len()).zip(&self.tiles) {
                softmax.tile(s, tile, seen, scores, state);
            }
        });
    }

    fn clear_blind_tiles(&self, out: &mut [f32]) {
        let height = self.rows.len();
        for (rows, _) in row_tiles(height).zip(&self.tiles).filter(|(_, seen)| **seen == [0; _]) {
            for panel in out.chunks_exact_mut(height * PANEL) {
                panel[rows.start * PANEL..rows.end * PANEL].fill(0.0);
            }
        }
    }

    /// A hidden value that is NaN or infinite survives its zero weight. That is rare, so the tiles
    /// ignore it, and a row that came out non-finite is redone here, in the same order.
    fn redo_rows_spoiled_by_hidden_values(&mut self, out: &mut [f32]) {
        let (height, dim) = (self.rows.len(), self.rows.job.schedule.heads.value_dim);
        for (rows, seen) in row_tiles(height).zip(self.tiles) {
            let multiplied = seen.map(|bits| {
                if bits == 0 {
                    0
                } else {
                    (u64::MAX << bits.trailing_zeros()) & (u64::MAX >> bits.leading_zeros())
                }
            });
            if self.visible[rows.clone()].iter().all(|bits| *bits == multiplied) {
                continue;
            }
            for panel in 0..dim.div_ceil(PANEL) {
                let results =
                    &mut out[(panel * height + rows.start) * PANEL..][..rows.len() * PANEL];
                if all_finite(results) {
                    continue;
                }
                for (row, result) in rows.clone().zip(results.chunks_exact_mut(PANEL)) {
                    if !all_finite(&result[..panel_range(panel, dim).len()]) {
                        self.redo(row, panel, result);
                    }
                }
            }
        }
    }

    #[cold]
    fn redo(&mut self, row: usize, panel: usize, result: &mut [f32]) {
        result.fill(0.0);
        for (page, bits) in self.visible[row].into_iter().enumerate().filter(|&(_, bits)| bits != 0)
        {
            let block = self.source.block(Half::Values, self.first_page + page, panel);
            let width = stage_copy(block, self.staging).shape()[1];
            let weights = &mut self.scores[(page * self.rows.len() + row) * PANEL..][..PANEL];
            for key in (0..PANEL).filter(|key| bits >> key & 1 == 0) {
                weights[key] = 0.0;
                self.staging[key * PANEL..][..PANEL].fill(0.0);
            }
            let extent =
                Extent { rows: 0..1, depth: 0..PANEL, columns: 0..width, accumulate: true };
            let values = &mut Panel::of_floats(self.staging, [PANEL, width]);
            multiply(&extent, weights, values, result, &mut { Lookahead::NONE });
        }
    }
}

#[inline]
fn union(rows: &[Bits]) -> Bits {
    rows.iter().fold([0; _], |all, row| std::array::from_fn(|page| all[page] | row[page]))
}

fn all_finite(values: &[f32]) -> bool {
    dispatch!(|_s| {
        let mut largest = 0;
        for x in values {
            largest = largest.max(x.abs().to_bits());
        }
        f32::from_bits(largest).is_finite()
    })
}
