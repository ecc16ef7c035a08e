//! Keeping hidden values out of the result.

use tilewise_kv_pack::internal::KvKind;
use tilewise_strided::{MatMut, MatRef, copy, largest_magnitude};
use tilewise_tile::{
    COLUMN_GROUP, Choice, Extent, Operands, PANEL, PacksInPlace, Prefetch, RowSlot, Staging,
    panel_range,
};

use super::KeyBlock;
use crate::job::with_product;
use crate::kernel::source::{Gathered, KvSource};
use crate::kernel::visible::KeyBits;
use crate::schedule::BLOCKING;

impl KeyBlock<'_> {
    /// A hidden key has a weight of zero, but zero times a NaN or an infinite value is NaN. That is
    /// rare, so the tiles do not guard against it. Instead, a row whose result is not finite is
    /// recomputed here, in the same order, with its hidden values zeroed.
    pub(super) fn recompute_rows_with_hidden_nans(&mut self, out: &mut [[f32; PANEL]]) {
        let height = self.rows.len();
        let dim = self.rows.job.schedule.heads.value_dim;
        // The bf16 and 4-bit kernels round the range of keys outwards, so they may multiply hidden
        // keys at each end.
        let is_exact =
            with_product!(self.rows.job.product, |product| product.depth_multiple()) == 1;
        for (rows, seen) in BLOCKING.row_tiles(height).zip(self.tiles) {
            let multiplied: KeyBits = seen.map(|bits| match bits {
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
                        self.recompute(row, panel, result);
                    }
                }
            }
        }
    }

    #[cold]
    fn recompute(&mut self, row: usize, panel: usize, result: &mut [[f32; PANEL]]) {
        result.fill([0.0; PANEL]);
        for (page, bits) in self.visible[row].into_iter().enumerate().filter(|&(_, bits)| bits != 0)
        {
            let weights = &mut self.buffers.scores[page * self.rows.len() + row];
            let page_product =
                PageProduct { weights, visible: bits, result, staging: self.buffers.staging };
            let (page, gathered) = (self.first_page + page, &mut *self.buffers.gathered);
            match (self.rows.job.product, self.source) {
                // Nibbles are finite. Only their scales are not, and those were in the weights.
                (Choice::Nibbles(product), KvSource::Nibbles(cached)) => {
                    let values = cached.record(page).nibbles(KvKind::Values, panel);
                    page_product.add(product, values, values.shape());
                }
                (Choice::Floats(product), source) => {
                    let values = visible_values(source, [page, panel], bits, gathered);
                    page_product.add(product, values, values.shape());
                }
                (Choice::Bf16Pairs(product), source) => {
                    let values = visible_values(source, [page, panel], bits, gathered);
                    page_product.add(product, values, values.shape());
                }
                (Choice::Bf16Tiles(product), source) => {
                    let values = visible_values(source, [page, panel], bits, gathered);
                    page_product.add(product, values, values.shape());
                }
                (other, _) => unreachable!("{other:?} was not chosen for this source"),
            }
        }
    }
}

/// One page's share of one row's result.
struct PageProduct<'a> {
    weights: &'a mut RowSlot,
    visible: u64,
    result: &'a mut [[f32; PANEL]],
    staging: &'a mut Staging,
}

impl PageProduct<'_> {
    fn add<P: PacksInPlace>(self, product: P, b: P::B<'_>, shape: [usize; 2]) {
        hidden(self.visible).for_each(|key| product.zero(self.weights, key));
        let a = RowSlot::packed::<P>(std::slice::from_ref(self.weights));
        let (c, staging, prefetch) = (self.result, self.staging, &mut Prefetch::none());
        product.multiply(&[Extent::whole(1, shape, true)], Operands { a, b, c, staging, prefetch });
    }
}

/// A copy of a block of values, with zeros for the keys that are not `visible`.
fn visible_values<'a>(
    source: &KvSource<'_>,
    [page, panel]: [usize; 2],
    visible: u64,
    gathered: &'a mut Gathered,
) -> MatRef<'a> {
    let width = match source {
        KvSource::InPlace(source) => {
            let block = source.block(KvKind::Values, page, panel);
            gathered.fill([0.0; PANEL]);
            copy(block, MatMut::rows(gathered.as_flattened_mut(), block.shape(), PANEL));
            block.shape()[1].next_multiple_of(COLUMN_GROUP)
        }
        KvSource::Scattered(source) => {
            source.gather(KvKind::Values, [page, panel], |_| (), gathered).shape()[1]
        }
        KvSource::Nibbles(_) | KvSource::PlainRows(_) => {
            unreachable!("these have kernels of their own")
        }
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
