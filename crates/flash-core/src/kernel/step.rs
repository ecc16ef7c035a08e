//! One softmax step of one strip: Q x K, the weights, and weights x V.

use std::ops::Range;

use tilewise_dtypes::internal::{Block, bytes, panel_range, stage, stage_copy};
use tilewise_kv_pack::internal::Half;
use tilewise_simd::tile::{COLUMN_GROUP, PANEL, Panel, TILE_ROWS, Tile, multiply, row_tiles};
use tilewise_simd::{Format, LINE, Lookahead, dispatch, prefetch};

use super::softmax::Softmax;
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
}

/// One block of keys or values: a page of the step, and a panel of the head's dimensions.
#[derive(Clone, Copy)]
struct Operand<'a> {
    block: Block<'a>,
    page: usize,
    panel: usize,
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
        let first_page = self.seen.iter().position(|&bits| bits != 0).unwrap_or(0);
        let (scales, first_values) = (
            self.scales(),
            (heads.value_dim > 0)
                .then(|| self.source.block(Half::Values, self.first_page + first_page, 0)),
        );
        if heads.dim == 0 {
            self.scores.fill(0.0);
        }
        self.for_each_block(Half::Keys, heads.dim, first_values, Self::score);
        self.weigh(&mut state, scales);
        let following = (more && heads.dim > 0)
            .then(|| self.source.block(Half::Keys, self.first_page + STEP_PAGES, 0));
        self.for_each_block(Half::Values, heads.value_dim, following, |step, operand, ahead| {
            step.gather(operand, ahead, state.values)
        });
        self.clear_blind_tiles(state.values);
        self.redo_rows_spoiled_by_hidden_values(state.values);
    }

    /// The scales of keys and of values for each page, on their way into the cache.
    fn scales(&self) -> [[Option<&'a [f32]>; STEP_PAGES]; 2] {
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

    /// Visits the blocks that any row sees. Each fetches the one after it, and the last fetches `then`.
    #[inline]
    fn for_each_block(
        &mut self,
        half: Half,
        dim: usize,
        then: Option<Block<'a>>,
        mut visit: impl FnMut(&mut Self, Operand<'a>, Lookahead),
    ) {
        let (mut waiting, tiles): (Option<Operand<'a>>, _) =
            (None, self.rows.len().div_ceil(TILE_ROWS));
        let mut release = |step: &mut Self,
                           operand: Option<Operand<'a>>,
                           next: Option<Block<'a>>| {
            let Some(operand) = operand else { return };
            let turns = step.tiles[..tiles].iter().filter(|bits| bits[operand.page] != 0).count();
            visit(step, operand, next.map_or(Lookahead::NONE, |next| next.lookahead(turns)));
        };
        for page in 0..STEP_PAGES {
            for panel in 0..if self.seen[page] == 0 { 0 } else { dim.div_ceil(PANEL) } {
                let block = self.source.block(half, self.first_page + page, panel);
                release(self, waiting.replace(Operand { block, page, panel }), Some(block));
            }
        }
        release(self, waiting, then);
    }

    fn score(&mut self, Operand { block, page, panel }: Operand<'a>, mut ahead: Lookahead) {
        let height = self.rows.len();
        let keys = stage(block, height, self.staging);
        for (rows, seen) in row_tiles(height).zip(&self.tiles).filter(|(_, seen)| seen[page] != 0) {
            let Range { start, end } = extent(seen[page]);
            let first = start - start % COLUMN_GROUP;
            let tile = Tile {
                rows: rows.len(),
                depth: block.shape()[0],
                width: end.next_multiple_of(COLUMN_GROUP) - first,
                accumulate: panel > 0,
            };
            let scores = &mut self.scores[(page * height + rows.start) * PANEL + first..];
            multiply(
                tile,
                &self.queries[(panel * height + rows.start) * PANEL..],
                skip(keys, first),
                scores,
                &mut ahead,
            );
        }
    }

    fn weigh(
        &mut self,
        state: &mut State<'_>,
        [key_scales, value_scales]: [[Option<&[f32]>; STEP_PAGES]; 2],
    ) {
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

    fn gather(
        &mut self,
        Operand { block, page, panel }: Operand<'a>,
        mut ahead: Lookahead,
        out: &mut [f32],
    ) {
        let height = self.rows.len();
        let (values, width) =
            (stage(block, height, self.staging), block.shape()[1].next_multiple_of(COLUMN_GROUP));
        for (rows, seen) in row_tiles(height).zip(&self.tiles).filter(|(_, seen)| seen[page] != 0) {
            let keys = extent(seen[page]);
            let tile = Tile {
                rows: rows.len(),
                depth: keys.len(),
                width,
                accumulate: seen[..page].iter().any(|&bits| bits != 0),
            };
            let weights = &self.scores[(page * height + rows.start) * PANEL + keys.start..];
            multiply(
                tile,
                weights,
                skip(values, keys.start * values.stride),
                &mut out[(panel * height + rows.start) * PANEL..],
                &mut ahead,
            );
        }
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
            stage_copy(block, self.staging);
            let weights = &mut self.scores[(page * self.rows.len() + row) * PANEL..][..PANEL];
            for key in (0..PANEL).filter(|key| bits >> key & 1 == 0) {
                weights[key] = 0.0;
                self.staging[key * PANEL..][..PANEL].fill(0.0);
            }
            let tile = Tile {
                rows: 1,
                depth: PANEL,
                width: block.shape()[1].next_multiple_of(COLUMN_GROUP),
                accumulate: true,
            };
            let values = Panel { bytes: bytes(self.staging), format: Format::F32, stride: PANEL };
            multiply(tile, weights, values, result, &mut { Lookahead::NONE });
        }
    }
}

#[inline]
fn union(rows: &[Bits]) -> Bits {
    rows.iter().fold([0; _], |all, row| std::array::from_fn(|page| all[page] | row[page]))
}

#[inline]
fn skip(panel: Panel<'_>, elements: usize) -> Panel<'_> {
    Panel { bytes: &panel.bytes[elements * panel.format.size()..], ..panel }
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
