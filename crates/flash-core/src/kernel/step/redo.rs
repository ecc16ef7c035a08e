//! Keeping hidden values out of the result.

use tilewise_kv_pack::internal::Half;
use tilewise_strided::{MatMut, MatRef, copy, largest_magnitude};
use tilewise_tile::{
    COLUMN_GROUP, Choice, Extent, Operands, PANEL, PacksInPlace, Prefetch, RowSlot, Staging,
    panel_range,
};

use super::Step;
use crate::job::with_product;
use crate::kernel::source::{Gathered, Source};
use crate::kernel::visible::Bits;
use crate::schedule::BLOCKING;

impl Step<'_> {
    /// A hidden value that is NaN or infinite survives its zero weight. That is rare, so the tiles
    /// ignore it, and a row that came out non-finite is redone here, in the same order.
    pub(super) fn redo_rows_spoiled_by_hidden_values(&mut self, out: &mut [[f32; PANEL]]) {
        let height = self.rows.len();
        let dim = self.rows.job.schedule.heads.value_dim;
        // Pairs of bf16, and words of nibbles, may take in more keys at each end.
        let is_exact =
            with_product!(self.rows.job.product, |product| product.depth_multiple()) == 1;
        for (rows, seen) in BLOCKING.row_tiles(height).zip(self.tiles) {
            let multiplied: Bits = seen.map(|bits| match bits {
                0 => 0,
                _ => (u64::MAX << bits.trailing_zeros()) & (u64::MAX >> bits.leading_zeros()),
            });
            if is_exact && self.visible[rows.clone()].iter().all(|bits| *bits == multiplied) {
                continue;
            }
            for panel in 0..dim.div_ceil(PANEL) {
                let results = &mut out[panel * height..][rows.clone()];
                if all_finite(results.as_flattened()) {
                    continue;
                }
                for (row, result) in rows.clone().zip(results.chunks_mut(1)) {
                    if !all_finite(&result[0][..panel_range(panel, dim).len()]) {
                        self.redo(row, panel, result);
                    }
                }
            }
        }
    }

    #[cold]
    fn redo(&mut self, row: usize, panel: usize, result: &mut [[f32; PANEL]]) {
        result.fill([0.0; PANEL]);
        for (page, bits) in self.visible[row].into_iter().enumerate().filter(|&(_, bits)| bits != 0)
        {
            let weights = &mut self.buffers.scores[page * self.rows.len() + row];
            let term = Term { weights, visible: bits, result, staging: self.buffers.staging };
            let (page, gathered) = (self.first_page + page, &mut *self.buffers.gathered);
            match (self.rows.job.product, self.source) {
                // Nibbles are finite. Only their scales are not, and those were in the weights.
                (Choice::Nibbles(product), Source::Nibbles(cached)) => {
                    let values = cached.record(page).nibbles(Half::Values, panel);
                    term.add(product, values, values.shape());
                }
                (Choice::Floats(product), source) => {
                    let values = visible_values(source, [page, panel], bits, gathered);
                    term.add(product, values, values.shape());
                }
                (Choice::Bf16Pairs(product), source) => {
                    let values = visible_values(source, [page, panel], bits, gathered);
                    term.add(product, values, values.shape());
                }
                (other, _) => unreachable!("{other:?} was not chosen for this source"),
            }
        }
    }
}

/// One page's share of one row's result.
struct Term<'a> {
    weights: &'a mut RowSlot,
    visible: u64,
    result: &'a mut [[f32; PANEL]],
    staging: &'a mut Staging,
}

impl Term<'_> {
    fn add<P: PacksInPlace>(self, product: P, b: P::B<'_>, shape: [usize; 2]) {
        hidden(self.visible).for_each(|key| product.zero(self.weights, key));
        let a = RowSlot::packed::<P>(std::slice::from_ref(self.weights));
        let (c, staging, prefetch) = (self.result, self.staging, &mut Prefetch::none());
        product.multiply(&[Extent::whole(1, shape, true)], Operands { a, b, c, staging, prefetch });
    }
}

/// A copy of a block of values, with zeros for the keys that are not `visible`.
fn visible_values<'a>(
    source: &Source<'_>,
    [page, panel]: [usize; 2],
    visible: u64,
    gathered: &'a mut Gathered,
) -> MatRef<'a> {
    let width = match source {
        Source::InPlace(source) => {
            let block = source.block(Half::Values, page, panel);
            gathered.fill([0.0; PANEL]);
            copy(block, MatMut::rows(gathered.as_flattened_mut(), block.shape(), PANEL));
            block.shape()[1].next_multiple_of(COLUMN_GROUP)
        }
        Source::Scattered(source) => {
            source.gather(Half::Values, [page, panel], |_| (), gathered).shape()[1]
        }
        Source::Nibbles(_) => unreachable!("nibbles have a product of their own"),
    };
    hidden(visible).for_each(|key| gathered[key].fill(0.0));
    MatRef::rows(gathered.as_flattened(), [PANEL, width], PANEL)
}

fn hidden(visible: u64) -> impl Iterator<Item = usize> {
    (0..PANEL).filter(move |key| visible >> key & 1 == 0)
}

fn all_finite(values: &[f32]) -> bool {
    largest_magnitude(values).is_finite()
}
