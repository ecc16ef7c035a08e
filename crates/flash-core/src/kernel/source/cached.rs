//! Keys and values in our own cache.

use tilewise_kv_pack::internal::{PAGE_TOKENS, Pages, Record};
use tilewise_kv_pack::{KvCache, SequenceId};

use super::Branch;
use crate::kernel::rows::StripRows;
use crate::schedule::BLOCK_PAGES;

pub(in crate::kernel) struct Cached<'a> {
    pub(in crate::kernel) pages: Pages<'a>,
    head: usize,
    pub(super) keys: usize,
    /// Rearranged copies that replace the pages of one key block, where a branch of a tree has
    /// other keys.
    rearranged: [Option<Record<'a>>; BLOCK_PAGES],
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
        let mut rearranged = [None; BLOCK_PAGES];
        if let Some((branch, scratch)) = branch {
            let scratches = scratch.chunks_exact_mut(scratch.len() / BLOCK_PAGES);
            for (index, (keys, scratch)) in
                branch.keys.as_chunks().0.iter().zip(scratches).enumerate()
            {
                let first = branch.first + index * PAGE_TOKENS;
                // A page behind the window may be dropped, and is not read.
                if first >= pages.kept.start && !keys.iter().copied().eq(first..first + PAGE_TOKENS)
                {
                    rearranged[index] =
                        Some(pages.rearranged([head, first / PAGE_TOKENS], keys, scratch));
                }
            }
        }
        Self { pages, head, keys: rows.segment.keys.len(), rearranged }
    }

    #[inline(always)]
    pub(in crate::kernel) fn record(&self, page: usize) -> Record<'a> {
        match self.rearranged[page % BLOCK_PAGES] {
            Some(record) => record,
            None => self.pages.record(self.head, page),
        }
    }
}
