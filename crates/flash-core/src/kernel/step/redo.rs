//! Keeping hidden values out of the result.

use tilewise_kv_pack::internal::Half;
use tilewise_strided::{MatRef, largest_magnitude};
use tilewise_tile::floats::Block;
use tilewise_tile::{Extent, Lookahead, PANEL, STAGING, bf16, panel_range, row_tiles};

use super::Step;
use super::operand::{Operand, Use};
use crate::kernel::source::Source;

impl Step<'_> {
    /// A hidden value that is NaN or infinite survives its zero weight. That is rare, so the tiles
    /// ignore it, and a row that came out non-finite is redone here, in the same order.
    pub(super) fn redo_rows_spoiled_by_hidden_values(&mut self, out: &mut [f32]) {
        let height = self.rows.len();
        let dim = self.rows.job.schedule.heads.value_dim;
        for (rows, seen) in row_tiles(height).zip(self.tiles) {
            let multiplied = seen.map(|bits| {
                if bits == 0 {
                    0
                } else {
                    (u64::MAX << bits.trailing_zeros()) & (u64::MAX >> bits.leading_zeros())
                }
            });
            // Pairs of bf16, and words of nibbles, may take in more keys at each end.
            let overreaches = self.rows.job.scoring.is_rounded || self.rows.job.has_nibbles();
            if !overreaches && self.visible[rows.clone()].iter().all(|bits| *bits == multiplied) {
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
        let is_rounded = self.rows.job.scoring.is_rounded;
        let is_paired = is_rounded && !self.rows.job.has_nibbles();
        let how = Use { rows: 1, bands: 1, tiles: 1, is_rounded };
        let (values, staging) = self.staging.split_at_mut(STAGING);
        result.fill(0.0);
        for (page, bits) in self.visible[row].into_iter().enumerate().filter(|&(_, bits)| bits != 0)
        {
            let hidden = (0..PANEL).filter(|key| bits >> key & 1 == 0);
            let weights = &mut self.scores[(page * self.rows.len() + row) * PANEL..][..PANEL];
            for key in hidden.clone() {
                if is_paired {
                    bf16::zero_in_row(weights, key);
                } else {
                    weights[key] = 0.0;
                }
            }
            let page = self.first_page + page;
            let width = match self.source {
                Source::InPlace(source) => {
                    Block::copied(source.block(Half::Values, page, panel), values).shape()[1]
                }
                Source::Scattered(source) => {
                    source.gather(Half::Values, [page, panel], |_| (), values).shape()[1]
                }
                // Nibbles are finite. Only their scales are not, and those were in the weights.
                Source::Nibbles(cached) => {
                    let block = cached.record(page).nibbles(Half::Values, panel);
                    block.multiply(
                        &Extent::whole(1, block.shape(), true),
                        weights,
                        result,
                        &mut &[][..],
                    );
                    continue;
                }
            };
            hidden.for_each(|key| values[key * PANEL..][..PANEL].fill(0.0));
            let extent = Extent::whole(1, [PANEL, width], true);
            let values =
                &mut Operand::new(MatRef::rows(values, [PANEL, width], PANEL), how, staging);
            values.multiply(&extent, weights, result, &mut Lookahead::none());
        }
    }
}

fn all_finite(values: &[f32]) -> bool {
    largest_magnitude(values).is_finite()
}
