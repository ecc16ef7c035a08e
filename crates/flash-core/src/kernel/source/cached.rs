//! Keys and values in our own cache.

use tilewise_kv_pack::internal::{PAGE_TOKENS, Pages, Record};
use tilewise_kv_pack::{KvCache, SequenceId};

use super::Branch;
use crate::kernel::rows::StripRows;
use crate::schedule::STEP_PAGES;

pub(in crate::kernel) struct Cached<'a> {
    pub(in crate::kernel) pages: Pages<'a>,
    head: usize,
    pub(super) keys: usize,
    /// Copies that stand in for the pages of one step, where a branch differs from them.
    rearranged: [Option<Record<'a>>; STEP_PAGES],
}

impl<'a> Cached<'a> {
    pub(super) fn new(
        cache: &'a KvCache,
        sequence: SequenceId,
        layer: usize,
        rows: &StripRows<'_>,
        branch: Option<(&Branch, &'a mut [f32])>,
    ) -> Self {
        let pages = Pages::new(cache, sequence, layer).expect("the job checked its handles");
        let head = rows.strip.kv_head;
        let mut rearranged = [None; STEP_PAGES];
        if let Some((branch, room)) = branch {
            let rooms = room.chunks_exact_mut(room.len() / STEP_PAGES);
            for (index, (keys, room)) in branch.keys.as_chunks().0.iter().zip(rooms).enumerate() {
                let first = branch.first + index * PAGE_TOKENS;
                // A page behind the window may be dropped, and is not read.
                if first >= pages.kept.start && !keys.iter().copied().eq(first..first + PAGE_TOKENS)
                {
                    rearranged[index] =
                        Some(pages.rearranged([head, first / PAGE_TOKENS], keys, room));
                }
            }
        }
        Self { pages, head, keys: rows.segment.keys.len(), rearranged }
    }

    #[inline(always)]
    pub(in crate::kernel) fn record(&self, page: usize) -> Record<'a> {
        match self.rearranged[page % STEP_PAGES] {
            Some(record) => record,
            None => self.pages.record(self.head, page),
        }
    }
}
