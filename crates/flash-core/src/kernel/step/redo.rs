//! Keeping hidden values out of the result.

use tilewise_kv_pack::internal::Half;
use tilewise_strided::largest_magnitude;
use tilewise_tile::floats::{Block, multiply};
use tilewise_tile::{Extent, Lookahead, PANEL, panel_range, row_tiles};

use super::Step;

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
            let width = Block::copied(block, self.staging).shape()[1];
            let weights = &mut self.scores[(page * self.rows.len() + row) * PANEL..][..PANEL];
            for key in (0..PANEL).filter(|key| bits >> key & 1 == 0) {
                weights[key] = 0.0;
                self.staging[key * PANEL..][..PANEL].fill(0.0);
            }
            let extent = Extent::whole(1, [PANEL, width], true);
            let values = &mut Block::staged(self.staging, [PANEL, width]);
            multiply(&extent, weights, values, result, &mut Lookahead::none());
        }
    }
}

fn all_finite(values: &[f32]) -> bool {
    largest_magnitude(values).is_finite()
}
