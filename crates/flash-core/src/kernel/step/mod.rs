//! One softmax step of one strip: Q x K, the weights, and weights x V.

mod feed;
mod operand;
mod products;
mod redo;

use products::Band;
use tilewise_dtypes::internal::bytes;
use tilewise_kv_pack::Storage;
use tilewise_kv_pack::internal::Half;
use tilewise_simd::{LINE, dispatch, prefetch};
use tilewise_tile::{PANEL, TILE_ROWS, row_tiles};

use super::rows::StripRows;
use super::softmax::{Scales, Softmax};
use super::source::Source;
use super::state::State;
use super::visible::{self, Bits};
use crate::schedule::{MAX_STRIP_ROWS, STEP_KEYS, STEP_PAGES};

pub(super) struct Step<'a> {
    rows: &'a StripRows<'a>,
    source: &'a Source<'a>,
    queries: &'a [f32],
    scores: &'a mut [f32],
    staging: &'a mut [f32],

    first_page: usize,
    /// What each row sees, what any row of each tile sees, and what any row at all sees.
    visible: &'a mut [Bits],
    tiles: [Bits; MAX_STRIP_ROWS / TILE_ROWS],
    seen: Bits,
    /// Whether every row sees every key, as in most steps.
    whole: bool,
    /// The bands of the page at hand.
    bands: [Band; MAX_STRIP_ROWS / TILE_ROWS],
}

impl<'a> Step<'a> {
    #[inline]
    pub(super) fn new(
        rows: &'a StripRows<'a>,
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
            whole: false,
            bands: std::array::repeat(Band::default()),
        }
    }

    /// Moves to a step, and says whether any row sees any of its keys.
    pub(super) fn select(&mut self, step: usize) -> bool {
        self.first_page = step * STEP_PAGES;
        visible::find(self.rows, step * STEP_KEYS, self.visible);
        let tiles = row_tiles(self.rows.len());
        self.whole = self.visible.iter().all(|bits| *bits == [u64::MAX; _]);
        if self.whole {
            self.seen = [u64::MAX; _];
            self.tiles[..tiles.len()].fill(self.seen);
            return true;
        }
        for (bits, rows) in self.tiles.iter_mut().zip(tiles.clone()) {
            *bits = union(&self.visible[rows]);
        }
        self.seen = union(&self.tiles[..tiles.len()]);
        self.seen != [0; _]
    }

    /// Fills `state` with the result over this step's keys alone. `more` says that the next step follows.
    pub(super) fn run(&mut self, state: &mut [f32], more: bool) {
        let heads = self.rows.job.schedule.heads;
        let mut state = State::new(state, self.rows.len());
        let scales = self.scales();
        if heads.dim == 0 {
            self.scores.fill(0.0);
        }
        let first_seen = self.seen_from(0).map(|page| (Half::Values, page));
        self.multiply_pages(Half::Keys, first_seen, state.values);
        self.weigh(&mut state, scales);
        self.multiply_pages(Half::Values, more.then_some((Half::Keys, STEP_PAGES)), state.values);
        if !self.whole {
            self.clear_blind_tiles(state.values);
            self.redo_rows_spoiled_by_hidden_values(state.values);
        }
    }

    /// The scales of keys and of values for each page, on their way into the cache.
    fn scales(&self) -> [Scales<'a>; 2] {
        let mut all = [[None; STEP_PAGES]; 2];
        if !matches!(self.rows.job.storage(), Some(Storage::Int8 | Storage::Int4)) {
            return all;
        }
        for page in (0..STEP_PAGES).filter(|&page| self.seen[page] != 0) {
            for half in [Half::Keys, Half::Values] {
                let scales = self.source.scales(half, self.first_page + page);
                let lines = bytes(scales.unwrap_or_default()).chunks(LINE);
                lines.for_each(|line| prefetch(line.as_ptr()));
                all[half as usize][page] = scales;
            }
        }
        all
    }

    fn weigh(&mut self, state: &mut State<'_>, [key_scales, value_scales]: [Scales<'_>; 2]) {
        let rows = self.rows;
        let first_key = self.first_page * PANEL;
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
}

#[inline]
fn union(rows: &[Bits]) -> Bits {
    rows.iter().fold([0; _], |all, row| std::array::from_fn(|page| all[page] | row[page]))
}
