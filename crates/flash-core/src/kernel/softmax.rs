//! Turning one key block's dot products into weights.
//!
//! Each optional pass over the scores is a function of its own, so that the maximum and the
//! exponentials, which always run, keep their constants in registers. The passes take one tile at a
//! time, whose scores stay in L1 between them.

use std::ops::Range;

use tilewise_simd::math::{softmax_weight, tanh};
use tilewise_simd::{GROUP, Group, Grouped, Lanewise, MAX_LANES, Simd, outline, prefetch_ahead};
use tilewise_tile::{PANEL, RowSlot};

use super::rows::StripRows;
use super::state::State;
use super::visible::{KeyBits, bias_row, prefetch_bias};
use crate::online::finite_shift;
use crate::schedule::{BLOCK_PAGES, KEY_BLOCK};

const LANE_INDICES: [f32; MAX_LANES] =
    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// One row's scores for the keys of one page.
type Page = [f32; PANEL];
/// A factor for each key of each page that is quantised and seen.
pub(super) type Scales<'a> = [Option<&'a [f32]>; BLOCK_PAGES];

pub(super) struct Softmax<'a> {
    pub(super) rows: &'a StripRows<'a>,
    pub(super) first_key: usize,
    pub(super) visible: &'a [KeyBits],
    pub(super) key_scales: Scales<'a>,
    pub(super) value_scales: Scales<'a>,
    pub(super) bias_buffer: &'a mut [f32; KEY_BLOCK],
}

/// The scores of one tile.
struct ScoreTile<'a> {
    /// The strip's, as `[page][row]`.
    scores: &'a mut [Page],
    height: usize,
    rows: Range<usize>,
    /// From the first page that the tile sees to the last.
    pages: Range<usize>,
}

impl ScoreTile<'_> {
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
    /// Turns the scores of one tile into packed weights. `seen` is the union of the keys that its
    /// rows see.
    #[inline(always)]
    pub(super) fn tile<S: Simd>(
        &mut self,
        s: S,
        rows: Range<usize>,
        seen: &KeyBits,
        slots: &mut [RowSlot],
        state: &mut State<'_>,
    ) {
        let first = seen.iter().position(|&bits| bits != 0).unwrap_or(0);
        let pages = first..seen.iter().rposition(|&bits| bits != 0).map_or(0, |last| last + 1);
        let max = &mut state.max[rows.clone()];
        let sum = &mut state.sum[rows.clone()];
        let tile =
            &mut ScoreTile { scores: RowSlot::floats(slots), height: self.rows.len(), rows, pages };
        let scoring = &self.rows.job.scoring;

        if self.key_scales[first].is_some() {
            outline!(s, rescale(s, tile, &self.key_scales));
        }
        let is_cut = |bits: &KeyBits| bits[tile.pages.clone()].iter().any(|&page| page != u64::MAX);
        let hides = self.visible[tile.rows.clone()].iter().any(is_cut);
        // An infinite dot product must become NaN. The passes below could turn it into a finite or
        // a hidden score, so it is replaced first. If none of them runs, `exponentiate` detects it more
        // cheaply.
        let is_adjusted = hides
            || scoring.soft_cap.is_some()
            || scoring.slopes.is_some()
            || scoring.bias.is_some();
        if is_adjusted {
            outline!(s, infinities_to_nan(s, tile));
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
        outline!(s, exponentiate(s, tile, !is_adjusted, max, sum));
        if self.value_scales[first].is_some() {
            outline!(s, rescale(s, tile, &self.value_scales));
        }
        let ScoreTile { rows, pages, height, .. } = tile;
        let (rows, height) = (rows.clone(), *height);
        for page in pages.clone() {
            self.rows.pack(&mut slots[page * height..][rows.clone()]);
        }
    }

    #[inline(always)]
    fn add_alibi<S: Simd>(&self, s: S, tile: &mut ScoreTile<'_>, slopes: &[f32]) {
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
                    clamp_to_finite(s, s.mul_add(slope, s.abs(ahead - s.splat(lane as f32)), x))
                });
            }
        }
    }

    #[inline(always)]
    fn add_bias<S: Simd>(&mut self, s: S, tile: &mut ScoreTile<'_>) {
        let (rows, Some(tensor)) = (self.rows, &self.rows.job.scoring.bias) else { return };
        for index in tile.rows.clone() {
            prefetch_bias(rows, tensor, &rows[index], self.first_key + KEY_BLOCK);
            let bias = bias_row(rows, tensor, &rows[index], self.first_key, self.bias_buffer);
            let scale =
                s.splat(rows.job.scoring.bias_scales.map_or(1.0, |all| all[rows[index].head]));
            for page in tile.pages.clone() {
                let bias = &bias.as_chunks::<PANEL>().0[page];
                let page = tile.page(page, index);
                update!(s, page, |x, lane| clamp_to_finite(
                    s,
                    s.mul_add(s.load(&bias[lane..]), scale, x)
                ));
            }
        }
    }
}

/// Keeps a sum that overflows downwards finite: only the mask may hide a key.
#[inline(always)]
fn clamp_to_finite<S: Simd>(s: S, score: S::F32) -> S::F32 {
    s.max(s.splat(f32::MIN), score)
}

/// Replaces infinite dot products by NaN. Otherwise an infinite key would silently drop out of
/// every row that scores it as -inf.
#[inline(always)]
fn infinities_to_nan<S: Simd>(s: S, tile: &mut ScoreTile<'_>) {
    for page in tile.pages.clone() {
        for row in tile.rows.clone() {
            let page = tile.page(page, row);
            update!(s, page, |x, lane| s.mul_add(x, s.splat(0.0), x));
        }
    }
}

#[inline(always)]
fn rescale<S: Simd>(s: S, tile: &mut ScoreTile<'_>, scales: &Scales<'_>) {
    for page in tile.pages.clone() {
        let Some(&scales) = scales[page].and_then(<[f32]>::first_chunk::<PANEL>) else { continue };
        for row in tile.rows.clone() {
            let page = tile.page(page, row);
            update!(s, page, |x, lane| x * s.load(&scales[lane..]));
        }
    }
}

#[inline(always)]
fn soft_cap<S: Simd>(s: S, tile: &mut ScoreTile<'_>, cap: f32) {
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
fn hide<S: Simd>(s: S, tile: &mut ScoreTile<'_>, visible: &[KeyBits]) {
    let hidden = s.splat(f32::NEG_INFINITY);
    for page in tile.pages.clone() {
        for row in tile.rows.clone() {
            let bits = visible[row][page];
            if bits != u64::MAX {
                let page = tile.page(page, row);
                // Without the barrier, the compiler makes this a masked store, which is slow on
                // AMD's cores.
                update!(s, page, |x, lane| {
                    s.barrier(s.select(s.bits_to_mask((bits >> lane) as u32), x, hidden))
                });
            }
        }
    }
}

/// Replaces scores by weights, and writes each row's largest score and its sum of weights.
#[inline(always)]
fn exponentiate<S: Simd>(
    s: S,
    tile: &mut ScoreTile<'_>,
    are_products: bool,
    maxima: &mut [f32],
    sums: &mut [f32],
) {
    let g = Grouped(s);
    let height = tile.height;
    let first = tile.pages.start * height + tile.rows.start;
    let end = tile.pages.end * height;

    // Every row's maximum comes before any exponential, so that the dependency chains of successive
    // rows overlap.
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
        // `min` returns its second operand if either is NaN. In this order, one row's NaN cannot
        // hide another row's -inf.
        least = s.min(smallest, least);
    }
    if are_products && !s.all(s.lt(s.splat(f32::NEG_INFINITY), least)) {
        outline!(s, infinities_to_nan(s, tile));
    }

    let scores = &mut tile.scores[..end];
    for (row, (&max, sum)) in maxima.iter().zip(sums).enumerate() {
        let shift = Group([finite_shift(s, s.splat(max)); GROUP]);
        let mut total = s.splat(0.0);
        let mut index = first + row;
        while let Some(page) = scores.get_mut(index) {
            // Prefetch the next tile's scores from L2.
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
