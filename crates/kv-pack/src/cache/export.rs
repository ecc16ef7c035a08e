//! Copying tokens out to plain rows.

use tilewise_dtypes::{AnyFloat, Result, ViewMut, ensure};
use tilewise_strided::RawMut;

use super::rows_of;
use crate::page::{KvKind, by_page};
use crate::sequence::Sequence;
use crate::{KvCache, SequenceId};

impl KvCache {
    /// Copies one layer's tokens from `start` into plain rows, shaped as for [`append`](Self::append).
    ///
    /// # Errors
    ///
    /// If a token is dropped or past the end, or the layer or a shape is wrong.
    pub fn export<K: AnyFloat, V: AnyFloat>(
        &self,
        sequence: SequenceId,
        layer: usize,
        start: usize,
        keys: ViewMut<'_, K>,
        values: ViewMut<'_, V>,
    ) -> Result<()> {
        self.export_raw(
            self.sequences.get(sequence)?,
            layer,
            start,
            [RawMut::new(keys), RawMut::new(values)],
        )
    }

    fn export_raw(
        &self,
        sequence: &Sequence,
        layer: usize,
        start: usize,
        mut tensors: [RawMut<'_>; 2],
    ) -> Result<()> {
        let slot = self.layers.slot(layer)?;
        let (kept, layout) = (sequence.kept(slot), self.layers.layout(slot));
        let tokens = start
            ..start.saturating_add(Self::tokens_in(
                &layout.config,
                tensors[0].shape(),
                tensors[1].shape(),
            )?);
        ensure!(
            tokens.end <= kept.end,
            Index,
            "tokens {tokens:?} are asked for, but the layer has {}",
            kept.end
        );
        ensure!(
            start >= kept.start,
            DroppedKeys,
            "start is {start}, but keys before {} are dropped",
            kept.start
        );
        if tensors.iter().all(|tensor| tensor.layout().count() == 0) {
            return Ok(());
        }
        for (page, first, part) in by_page(tokens) {
            let page = self.pool.bytes(sequence.tables[slot.table].page(page));
            for head in 0..layout.config.kv_heads {
                for (kind, tensor) in [KvKind::Keys, KvKind::Values].into_iter().zip(&mut tensors) {
                    let rows = tensor.own_matrix(rows_of(tensor.layout(), part.clone(), head));
                    let record = &page[layout.record(slot, head)];
                    layout.read(record, (kind, sequence.basis), first, rows);
                }
            }
        }
        Ok(())
    }
}
