//! Attention of one strip over one key block: Q x K, the softmax weights, and weights x V.

mod plain_rows;
mod products;
mod reader;
mod recompute;

use tilewise_kv_pack::Storage;
use tilewise_kv_pack::internal::KvKind;
use tilewise_simd::{dispatch, prefetch_bytes};
use tilewise_tile::{Extent, PANEL, RowSlot, Staging};

use super::rows::StripRows;
use super::softmax::{Scales, Softmax};
use super::source::{Gathered, KvSource};
use super::state::State;
use super::visible::{self, KeyBits};
use crate::schedule::{BLOCK_PAGES, BLOCKING, KEY_BLOCK, MAX_STRIP_ROWS};

const MAX_TILES: usize = BLOCKING.tiles(MAX_STRIP_ROWS);

/// A worker's memory for the products of a key block.
pub(super) struct Buffers<'a> {
    /// As `[panel][row]`, packed for the product.
    pub(super) queries: &'a mut [RowSlot],
    /// As `[page][row]`. The softmax turns them into weights, and packs those for the product.
    pub(super) scores: &'a mut [RowSlot],
    pub(super) staging: &'a mut Staging,
    pub(super) gathered: &'a mut Gathered,
}

impl Buffers<'_> {
    #[inline]
    pub(super) fn reborrow(&mut self) -> Buffers<'_> {
        let Self { queries, scores, staging, gathered } = self;
        Buffers { queries, scores, staging, gathered }
    }
}

pub(super) struct KeyBlock<'a> {
    rows: &'a StripRows<'a>,
    source: &'a KvSource<'a>,
    buffers: Buffers<'a>,

    first_page: usize,
    /// What each row sees, what any row of each tile sees, and what any row at all sees.
    visible: &'a mut [KeyBits],
    tiles: [KeyBits; MAX_TILES],
    seen: KeyBits,
    /// Whether every row sees every key, as in most key blocks.
    whole: bool,
    /// The parts of the current page's product.
    parts: [Extent; MAX_TILES],
}

impl<'a> KeyBlock<'a> {
    #[inline]
    pub(super) fn new(
        rows: &'a StripRows<'a>,
        source: &'a KvSource<'a>,
        visible: &'a mut [KeyBits],
        buffers: Buffers<'a>,
    ) -> Self {
        Self {
            rows,
            source,
            buffers,
            first_page: 0,
            visible,
            tiles: [[0; _]; _],
            seen: [0; _],
            whole: false,
            parts: std::array::repeat(Extent::default()),
        }
    }

    /// Moves to a key block, and returns whether any row sees any of its keys.
    pub(super) fn select(&mut self, key_block: usize) -> bool {
        self.first_page = key_block * BLOCK_PAGES;
        visible::find(self.rows, key_block * KEY_BLOCK, self.visible);
        let tiles = BLOCKING.row_tiles(self.rows.len());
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

    /// Fills `state` with the result over this key block alone. If `more` is set, the next key
    /// block follows, and is prefetched.
    pub(super) fn run(&mut self, state: &mut [f32], more: bool) {
        let heads = self.rows.job.schedule.heads;
        let mut state = State::new(state, self.rows.len());
        let scales = self.scales();
        if heads.dim == 0 {
            RowSlot::floats(self.buffers.scores).fill([0.0; PANEL]);
        }
        let first_seen = self.seen_from(0).map(|page| (KvKind::Values, page));
        self.multiply_pages(KvKind::Keys, first_seen, state.values.as_chunks_mut().0);
        self.exponentiate(&mut state, scales);
        let next_keys = more.then_some((KvKind::Keys, BLOCK_PAGES));
        self.multiply_pages(KvKind::Values, next_keys, state.values.as_chunks_mut().0);
        if !self.whole && !self.rows.job.schedule.reads_plain_rows {
            self.zero_fully_masked_tiles(state.values);
            self.recompute_rows_with_hidden_nans(state.values.as_chunks_mut().0);
        }
    }

    /// Looks up and prefetches each page's scales of keys and of values.
    fn scales(&self) -> [Scales<'a>; 2] {
        let mut all = [[None; BLOCK_PAGES]; 2];
        if !matches!(self.rows.job.storage(), Some(Storage::Int8 | Storage::Int4)) {
            return all;
        }
        for page in (0..BLOCK_PAGES).filter(|&page| self.seen[page] != 0) {
            for kind in [KvKind::Keys, KvKind::Values] {
                let scales = self.source.scales(kind, self.first_page + page);
                scales.inspect(|scales| prefetch_bytes(scales.as_ptr(), size_of_val(*scales)));
                all[kind as usize][page] = scales;
            }
        }
        all
    }

    fn exponentiate(&mut self, state: &mut State<'_>, [key_scales, value_scales]: [Scales<'_>; 2]) {
        let rows = self.rows;
        let first_key = self.first_page * PANEL;
        let bias_buffer =
            &mut self.buffers.staging.floats().as_flattened_mut().as_chunks_mut().0[0];
        let mut softmax = Softmax {
            rows,
            first_key,
            visible: self.visible,
            key_scales,
            value_scales,
            bias_buffer,
        };
        let scores = &mut *self.buffers.scores;
        dispatch!(|s| {
            for (tile, seen) in BLOCKING.row_tiles(rows.len()).zip(&self.tiles) {
                softmax.tile(s, tile, seen, scores, state);
            }
        });
    }

    fn zero_fully_masked_tiles(&self, out: &mut [f32]) {
        let height = self.rows.len();
        for (rows, _) in
            BLOCKING.row_tiles(height).zip(&self.tiles).filter(|(_, seen)| **seen == [0; _])
        {
            for panel in out.chunks_exact_mut(height * PANEL) {
                panel[rows.start * PANEL..rows.end * PANEL].fill(0.0);
            }
        }
    }
}

#[inline]
fn union(rows: &[KeyBits]) -> KeyBits {
    rows.iter().fold([0; _], |all, row| std::array::from_fn(|page| all[page] | row[page]))
}
