//! Turning one step's dot products into weights.

use std::ops::Range;

use tilewise_simd::math::{softmax_weight, tanh};
use tilewise_simd::tile::PANEL;
use tilewise_simd::{GROUP, Group, Grouped, Lanewise, MAX_LANES, Simd};

use super::visible::{Bits, bias_row, prefetch_bias};
use super::{Rows, STEP_PAGES, State};
use crate::online::finite_shift;
use crate::plan::STEP_KEYS;

const LANE_INDICES: [f32; MAX_LANES] =
    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

pub(super) struct Softmax<'a> {
    pub(super) rows: &'a Rows<'a>,
    pub(super) first_key: usize,
    pub(super) visible: &'a [Bits],
    pub(super) key_scales: [Option<&'a [f32]>; STEP_PAGES],
    pub(super) value_scales: [Option<&'a [f32]>; STEP_PAGES],
    pub(super) bias_buffer: &'a mut [f32; STEP_KEYS],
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
    /// Weighs the rows of one tile, in the pages that it sees anything of.
    #[inline(always)]
    pub(super) fn tile<S: Simd>(
        &mut self,
        s: S,
        tile: Range<usize>,
        seen: &Bits,
        scores: &mut [[f32; PANEL]],
        state: &mut State<'_>,
    ) {
        let (height, scoring) = (self.rows.len(), &self.rows.job.scoring);
        let adjusted = scoring.soft_cap.is_some()
            || scoring.slopes.is_some()
            || scoring.bias.is_some()
            || self.key_scales.iter().any(Option::is_some);

        // All the maxima first, so that one row's chain of them overlaps the next row's.
        for row in tile.clone() {
            if adjusted {
                self.adjust(s, row, seen, scores);
            }
            let mut max = s.splat(f32::NEG_INFINITY);
            for index in 0..STEP_PAGES {
                if seen[index] == 0 {
                    continue;
                }
                let (page, bits) = (&mut scores[index * height + row], self.visible[row][index]);
                if bits != u64::MAX {
                    update!(s, page, |x, lane| s.select(
                        s.bits_to_mask((bits >> lane) as u32),
                        x,
                        s.splat(f32::NEG_INFINITY)
                    ));
                }
                let mut page_max = s.load(page);
                for lane in (S::LANES..PANEL).step_by(S::LANES) {
                    page_max = s.max(page_max, s.load(&page[lane..]));
                }
                max = s.max(max, page_max);
            }
            state.max[row] = s.max_lanes(max);
        }

        let g = Grouped(s);
        for row in tile {
            let (shift, mut sum) = (finite_shift(s, s.splat(state.max[row])), s.splat(0.0));
            for index in 0..STEP_PAGES {
                if seen[index] == 0 {
                    continue;
                }
                let page = &mut scores[index * height + row];
                for lanes in page.chunks_exact_mut(Grouped::<S>::LANES) {
                    let weights @ Group([a, b, c, d]) =
                        softmax_weight(g, g.load(lanes) - Group([shift; GROUP]));
                    g.store(lanes, weights);
                    sum = sum + ((a + b) + (c + d));
                }
                if let Some(scales) = self.value_scales[index] {
                    update!(s, page, |x, lane| x * s.load(&scales[..PANEL][lane..]));
                }
            }
            state.sum[row] = s.sum_lanes(sum);
        }
    }

    /// Applies the keys' scales, the soft cap, ALiBi and the bias, in that order.
    #[inline(always)]
    fn adjust<S: Simd>(&mut self, s: S, index: usize, seen: &Bits, scores: &mut [[f32; PANEL]]) {
        let (rows, scoring) = (self.rows, &self.rows.job.scoring);
        let row = &rows[index];
        let mut bias = None;
        if let Some(tensor) = &scoring.bias {
            prefetch_bias(rows, tensor, row, self.first_key + STEP_KEYS);
            bias = Some(bias_row(rows, tensor, row, self.first_key, self.bias_buffer));
        }
        for page_index in 0..STEP_PAGES {
            if seen[page_index] == 0 {
                continue;
            }
            let page = &mut scores[page_index * rows.len() + index];
            if let Some(scales) = self.key_scales[page_index] {
                update!(s, page, |x, lane| x * s.load(&scales[..PANEL][lane..]));
            }
            if let Some(cap) = scoring.soft_cap {
                let g = Grouped(s);
                for lanes in page.chunks_exact_mut(Grouped::<S>::LANES) {
                    let capped = tanh(g, g.load(lanes) * g.splat(1.0 / cap)) * g.splat(cap);
                    g.store(lanes, capped);
                }
            }
            if let Some(slopes) = scoring.slopes {
                let ahead = rows.segment.first_position + row.query as i128
                    - (self.first_key + page_index * PANEL) as i128;
                let ahead = s.splat(ahead.clamp(i64::MIN.into(), i64::MAX.into()) as i64 as f32)
                    - s.vector(&LANE_INDICES);
                let slope = s.splat(-slopes[row.head]);
                update!(s, page, |x, lane| s.mul_add(
                    slope,
                    s.abs(ahead - s.splat(lane as f32)),
                    x
                ));
            }
            if let Some(bias) = bias {
                update!(s, page, |x, lane| x + s.load(&bias[page_index * PANEL + lane..]));
            }
        }
    }
}
