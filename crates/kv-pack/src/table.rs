//! A page table, and what a step does to it.

use std::collections::VecDeque;

use tilewise_dtypes::internal::out_of_memory;
use tilewise_dtypes::{Result, ensure};

use crate::Window;
use crate::page::PAGE_TOKENS;
use crate::pool::Pool;

/// The pages of one sequence, for layers that have one window.
#[derive(Debug)]
pub(crate) struct Table {
    /// The pages from `dropped` on, reserved ones included.
    pages: VecDeque<usize>,
    dropped: usize,
    window: Option<Window>,
}

/// A sequence of `len` tokens is about to gain `tokens`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growth {
    pub(crate) len: usize,
    pub(crate) tokens: usize,
}

impl Table {
    pub(crate) fn new(window: Option<Window>) -> Self {
        Self { pages: VecDeque::new(), dropped: 0, window }
    }

    pub(crate) fn first_kept(&self) -> usize {
        self.dropped * PAGE_TOKENS
    }

    /// The pool's index of the sequence's `page`th page.
    #[inline]
    pub(crate) fn page(&self, page: usize) -> usize {
        self.pages[page - self.dropped]
    }

    /// The pages that `growth` lets go of.
    pub(crate) fn behind(&self, growth: Growth) -> impl ExactSizeIterator<Item = usize> {
        // The window is measured from the start of the step, so that the first query of a long
        // chunk still finds its keys. With no tokens there is no new step, and the last one can
        // still be rolled back.
        let needed_from = self.window.filter(|_| growth.tokens > 0).map_or(0, |window| {
            growth.len.saturating_sub(window.left).saturating_sub(window.margin)
        });
        self.pages.range(..(needed_from / PAGE_TOKENS).saturating_sub(self.dropped)).copied()
    }

    /// The partly filled page that `growth` writes to, which may be shared.
    pub(crate) fn written(&self, Growth { len, tokens }: Growth) -> Option<usize> {
        (tokens > 0 && !len.is_multiple_of(PAGE_TOKENS)).then(|| self.page(len / PAGE_TOKENS))
    }

    fn missing(&self, Growth { len, tokens }: Growth) -> usize {
        let wanted = len.saturating_add(tokens).div_ceil(PAGE_TOKENS);
        wanted.saturating_sub(self.dropped + self.pages.len())
    }

    /// Makes room in the table, and returns how many pages will be added.
    pub(crate) fn prepare(&mut self, growth: Growth) -> Result<usize> {
        let missing = self.missing(growth);
        self.make_room(missing).map(|()| missing)
    }

    fn make_room(&mut self, pages: usize) -> Result<()> {
        self.pages.try_reserve(pages).map_err(|_| out_of_memory(pages * size_of::<usize>()))
    }

    pub(crate) fn drop_behind(&mut self, growth: Growth, pool: &mut Pool) {
        let count = self.behind(growth).len();
        self.pages.drain(..count).for_each(|page| pool.release(page));
        self.dropped += count;
    }

    /// Takes pages that the pool has been made to provide.
    pub(crate) fn grow(&mut self, growth: Growth, pool: &mut Pool) {
        if let Some(shared) = self.written(growth).filter(|&page| pool.owners(page) > 1) {
            self.pages[growth.len / PAGE_TOKENS - self.dropped] = pool.unshare(shared);
        }
        self.pages.extend((0..self.missing(growth)).map(|_| pool.take()));
    }

    pub(crate) fn check_rollback(&self, len: usize) -> Result<()> {
        let reach = self.window.map_or(0, |window| len.saturating_sub(window.left));
        let first = self.first_kept();
        ensure!(
            len == 0 || reach >= first,
            DroppedKeys,
            "after a rollback to {len} tokens the window would reach key {reach}, but keys before {first} are dropped"
        );
        Ok(())
    }

    /// `len` has passed [`check_rollback`](Self::check_rollback).
    pub(crate) fn truncate(&mut self, len: usize, pool: &mut Pool) {
        if len == 0 {
            self.dropped = 0;
        }
        let kept = len.div_ceil(PAGE_TOKENS) - self.dropped;
        self.pages.drain(kept..).for_each(|page| pool.release(page));
    }

    /// A table with the pages of the first `len` tokens. It has yet to [`share`](Self::share) them.
    pub(crate) fn copied(&self, len: usize) -> Result<Self> {
        let filled = self.pages.range(..len.div_ceil(PAGE_TOKENS) - self.dropped);
        let mut copy = Self { pages: VecDeque::new(), ..*self };
        copy.make_room(filled.len())?;
        copy.pages.extend(filled);
        Ok(copy)
    }

    pub(crate) fn share(&self, pool: &mut Pool) {
        self.pages.iter().for_each(|&page| pool.share(page));
    }
}
