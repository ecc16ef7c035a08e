//! Turning one step's dot products into weights.
//!
//! Each pass is a function of its own, so that the two which always run keep their constants in
//! registers. They take a tile at a time, which stays in L1 between them.

use std::ops::Range;

use tilewise_simd::math::{softmax_weight, tanh};
use tilewise_simd::{GROUP, Group, Grouped, Lanewise, MAX_LANES, Simd, outline, prefetch_ahead};
use tilewise_tile::{PANEL, RowSlot};

use super::rows::StripRows;
use super::state::State;
use super::visible::{Bits, bias_row, prefetch_bias};
use crate::online::finite_shift;
use crate::schedule::{STEP_KEYS, STEP_PAGES};

const LANE_INDICES: [f32; MAX_LANES] =
    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// One row's scores for the keys of one page.
type Page = [f32; PANEL];
/// A factor for each key of each page that is quantised and seen.
pub(super) type Scales<'a> = [Option<&'a [f32]>; STEP_PAGES];

pub(super) struct Softmax<'a> {
    pub(super) rows: &'a StripRows<'a>,
    pub(super) first_key: usize,
    pub(super) visible: &'a [Bits],
    pub(super) key_scales: Scales<'a>,
    pub(super) value_scales: Scales<'a>,
    pub(super) bias_buffer: &'a mut [f32; STEP_KEYS],
}

/// The scores of one tile.
struct Tile<'a> {
    /// The strip's, as `[page][row]`.
    scores: &'a mut [Page],
    height: usize,
    rows: Range<usize>,
    /// From the first page that the tile sees to the last.
    pages: Range<usize>,
}

impl Tile<'_> {
    #[inline(always)]
    fn page(&mut self, page: usize, row: usize) -> &mut Page {
        &mut self.scores[page * self.height + row]
    }
}

/// Replaces each vector `x` of a page, which starts at `lane`, by `value`.
macro_rules! update {
    ($s:ident, $page:ident, |$x:ident, $lane:ident| $value:expr) => {
        for $lane in (0..PANEL).step_by(S::LANES) {
            let $x = $s.load(&$page[$lane..]);
            $s.store(&mut $page[$lane..], $value);
        }
    };
}

impl Softmax<'_> {
    /// Weighs some rows, which together see `seen`.
    #[inline(always)]
    pub(super) fn tile<S: Simd>(
        &mut self,
        s: S,
        rows: Range<usize>,
        seen: &Bits,
        slots: &mut [RowSlot],
        state: &mut State<'_>,
    ) {
        let first = seen.iter().position(|&bits| bits != 0).unwrap_or(0);
        let pages = first..seen.iter().rposition(|&bits| bits != 0).map_or(0, |last| last + 1);
        let max = &mut state.max[rows.clone()];
        let sum = &mut state.sum[rows.clone()];
        let tile =
            &mut Tile { scores: RowSlot::floats(slots), height: self.rows.len(), rows, pages };
        let scoring = &self.rows.job.scoring;

        if self.key_scales[first].is_some() {
            outline!(s, rescale(s, tile, &self.key_scales));
        }
        let is_cut = |bits: &Bits| bits[tile.pages.clone()].iter().any(|&page| page != u64::MAX);
        let hides = self.visible[tile.rows.clone()].iter().any(is_cut);
        // These passes would disguise an infinite product. Without them, `weigh` finds it for less.
        let is_adjusted = hides
            || scoring.soft_cap.is_some()
            || scoring.slopes.is_some()
            || scoring.bias.is_some();
        if is_adjusted {
            outline!(s, spoil_infinities(s, tile));
        }
        if let Some(cap) = scoring.soft_cap {
            outline!(s, soft_cap(s, tile, cap));
        }
        if let Some(slopes) = scoring.slopes {
            outline!(s, self.add_alibi(s, tile, slopes));
        }
        if scoring.bias.is_some() {
            outline!(s, self.add_bias(s, tile));
        }
        if hides {
            outline!(s, hide(s, tile, self.visible));
        }
        outline!(s, weigh(s, tile, !is_adjusted, max, sum));
        if self.value_scales[first].is_some() {
            outline!(s, rescale(s, tile, &self.value_scales));
        }
        let Tile { rows, pages, height, .. } = tile;
        let (rows, height) = (rows.clone(), *height);
        for page in pages.clone() {
            self.rows.pack(&mut slots[page * height..][rows.clone()]);
        }
    }

    #[inline(always)]
    fn add_alibi<S: Simd>(&self, s: S, tile: &mut Tile<'_>, slopes: &[f32]) {
        for index in tile.rows.clone() {
            let row = &self.rows[index];
            let position = self.rows.tree().position(self.rows.own_key(row));
            let slope = s.splat(-slopes[row.head]);
            for page in tile.pages.clone() {
                let ahead = position - (self.first_key + page * PANEL) as i128;
                let ahead = s.splat(ahead.clamp(i64::MIN.into(), i64::MAX.into()) as i64 as f32)
                    - s.vector(&LANE_INDICES);
                let page = tile.page(page, index);
                update!(s, page, |x, lane| {
                    unhidden(s, s.mul_add(slope, s.abs(ahead - s.splat(lane as f32)), x))
                });
            }
        }
    }

    #[inline(always)]
    fn add_bias<S: Simd>(&mut self, s: S, tile: &mut Tile<'_>) {
        let (rows, Some(tensor)) = (self.rows, &self.rows.job.scoring.bias) else { return };
        for index in tile.rows.clone() {
            prefetch_bias(rows, tensor, &rows[index], self.first_key + STEP_KEYS);
            let bias = bias_row(rows, tensor, &rows[index], self.first_key, self.bias_buffer);
            for page in tile.pages.clone() {
                let bias = &bias.as_chunks::<PANEL>().0[page];
                let page = tile.page(page, index);
                update!(s, page, |x, lane| unhidden(s, x + s.load(&bias[lane..])));
            }
        }
    }
}

/// Keeps a sum that overflows downwards finite: only the mask may hide a key.
#[inline(always)]
fn unhidden<S: Simd>(s: S, score: S::F32) -> S::F32 {
    s.max(s.splat(f32::MIN), score)
}

/// Makes infinite products NaN. A key that overflowed its storage would otherwise drop out of
/// every row that scores it -inf, and leave a result that looks sound.
#[inline(always)]
fn spoil_infinities<S: Simd>(s: S, tile: &mut Tile<'_>) {
    for page in tile.pages.clone() {
        for row in tile.rows.clone() {
            let page = tile.page(page, row);
            update!(s, page, |x, lane| s.mul_add(x, s.splat(0.0), x));
        }
    }
}

#[inline(always)]
fn rescale<S: Simd>(s: S, tile: &mut Tile<'_>, scales: &Scales<'_>) {
    for page in tile.pages.clone() {
        let Some(&scales) = scales[page].and_then(<[f32]>::first_chunk::<PANEL>) else { continue };
        for row in tile.rows.clone() {
            let page = tile.page(page, row);
            update!(s, page, |x, lane| x * s.load(&scales[lane..]));
        }
    }
}

#[inline(always)]
fn soft_cap<S: Simd>(s: S, tile: &mut Tile<'_>, cap: f32) {
    let g = Grouped(s);
    for page in tile.pages.clone() {
        for row in tile.rows.clone() {
            for lanes in tile.page(page, row).chunks_exact_mut(Grouped::<S>::LANES) {
                let capped = tanh(g, g.load(lanes) * g.splat(1.0 / cap)) * g.splat(cap);
                g.store(lanes, capped);
            }
        }
    }
}

#[inline(always)]
fn hide<S: Simd>(s: S, tile: &mut Tile<'_>, visible: &[Bits]) {
    let hidden = s.splat(f32::NEG_INFINITY);
    for page in tile.pages.clone() {
        for row in tile.rows.clone() {
            let bits = visible[row][page];
            if bits != u64::MAX {
                let page = tile.page(page, row);
                // Left to itself this becomes a masked store, which is slow on AMD's cores.
                update!(s, page, |x, lane| {
                    s.barrier(s.select(s.bits_to_mask((bits >> lane) as u32), x, hidden))
                });
            }
        }
    }
}

/// Replaces scores by weights, and writes each row's largest score and its sum of weights.
#[inline(always)]
fn weigh<S: Simd>(
    s: S,
    tile: &mut Tile<'_>,
    are_products: bool,
    maxima: &mut [f32],
    sums: &mut [f32],
) {
    let g = Grouped(s);
    let height = tile.height;
    let first = tile.pages.start * height + tile.rows.start;
    let end = tile.pages.end * height;

    // All the maxima first, so that one row's chain of them overlaps the next row's.
    let scores = &tile.scores[..end];
    let mut least = s.splat(0.0);
    for (row, max) in maxima.iter_mut().enumerate() {
        let mut largest = s.splat(f32::NEG_INFINITY);
        let mut smallest = s.splat(0.0);
        let mut index = first + row;
        while let Some(page) = scores.get(index) {
            for lanes in page.chunks_exact(Grouped::<S>::LANES) {
                let Group([a, b, c, d]) = g.load(lanes);
                largest = s.max(largest, s.max(s.max(a, b), s.max(c, d)));
                smallest = s.min(smallest, s.min(s.min(a, b), s.min(c, d)));
            }
            index += height;
        }
        *max = s.max_lanes(largest);
        // A NaN spoils its own row, but must not cover up another's infinity.
        least = s.min(smallest, least);
    }
    if are_products && !s.all(s.lt(s.splat(f32::NEG_INFINITY), least)) {
        outline!(s, spoil_infinities(s, tile));
    }

    let scores = &mut tile.scores[..end];
    for (row, (&max, sum)) in maxima.iter().zip(sums).enumerate() {
        let shift = Group([finite_shift(s, s.splat(max)); GROUP]);
        let mut total = s.splat(0.0);
        let mut index = first + row;
        while let Some(page) = scores.get_mut(index) {
            // The next tile's maxima would otherwise wait for the second-level cache.
            prefetch_ahead(page, maxima.len() * size_of::<Page>());
            for lanes in page.chunks_exact_mut(Grouped::<S>::LANES) {
                let weights @ Group([a, b, c, d]) = softmax_weight(g, g.load(lanes) - shift);
                g.store(lanes, weights);
                total = total + ((a + b) + (c + d));
            }
            index += height;
        }
        *sum = s.sum_lanes(total);
    }
}
