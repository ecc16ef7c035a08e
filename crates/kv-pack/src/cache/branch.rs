//! Keeping one branch of a tree of speculative tokens.

use tilewise_dtypes::{Result, ensure};

use crate::layers::TableKind;
use crate::page::PAGE_TOKENS;
use crate::{KvCache, SequenceId};

impl KvCache {
    /// Of the tokens from position `start` on, keeps only those at the offsets in `kept`, and closes
    /// the gaps. The sequence is then, bit for bit, as if they alone had been appended.
    ///
    /// Like [`truncate`](Self::truncate), it gives up any reserved pages.
    ///
    /// # Errors
    ///
    /// If `kept` does not rise or reaches past the end, in the middle of a step, if a dropped key
    /// would be needed, or if the cache is too full to copy a page that a fork shares.
    pub fn keep_branch(
        &mut self,
        sequence: SequenceId,
        start: usize,
        kept: &[usize],
    ) -> Result<()> {
        let sequence = self.sequences.get_mut(sequence)?;
        let len = sequence.len_between_steps("keeping a branch")?;
        ensure!(start <= len, Index, "start is {start}, but the sequence has {len} tokens");
        ensure!(kept.is_sorted_by(|a, b| a < b), Index, "the offsets in kept must rise");
        if let Some(&last) = kept.last() {
            let nodes = len - start;
            ensure!(last < nodes, Index, "kept has {last}, but {nodes} tokens are from start on");
        }
        let end = start + kept.len();
        sequence.check_rollback(end)?;

        let in_place = kept.iter().enumerate().take_while(|&(to, &from)| to == from).count();
        let written = start + in_place..end;
        if !written.is_empty() {
            let first_kept = sequence.positions().start;
            ensure!(
                written.start >= first_kept,
                DroppedKeys,
                "a token would move to {}, but keys before {first_kept} are dropped",
                written.start
            );
            let sizes = self.layers.tables.iter().map(|kind| kind.layout.token_bytes);
            let packed = self.scratch.at_least(sizes.fold(0, usize::max))?;
            let pages = written.start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS);
            let held =
                sequence.tables.iter().flat_map(|table| pages.clone().map(|p| table.page(p)));
            self.pool.pages.provide(held.filter(|&page| self.pool.is_shared(page)).count())?;

            for (table, TableKind { layout, .. }) in
                sequence.tables.iter_mut().zip(&self.layers.tables)
            {
                let packed = &mut packed[..layout.token_bytes];
                pages.clone().for_each(|page| table.unshare(page, &mut self.pool));
                for (to, from) in written.clone().zip(&kept[in_place..]) {
                    let [from, to] = [start + from, to]
                        .map(|token| (table.page(token / PAGE_TOKENS), token % PAGE_TOKENS));
                    for record in layout.all_records() {
                        let source = &self.pool.bytes(from.0)[record.clone()];
                        layout.pack(source, from.1..from.1 + 1, packed);
                        let target = &mut self.pool.pages.memory_mut(to.0).as_mut_slice()[record];
                        layout.unpack(target, to.1..to.1 + 1, packed);
                    }
                }
            }
        }
        sequence.truncate(end, &mut self.pool);
        Ok(())
    }
}
