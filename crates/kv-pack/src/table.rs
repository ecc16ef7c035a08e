//! A page table, and what a step does to it.

use std::collections::VecDeque;

use tilewise_dtypes::internal::out_of_memory;
use tilewise_dtypes::{Result, ensure};

use crate::Window;
use crate::page::PAGE_TOKENS;
use crate::pool::{Owner, Pool};

/// The pages of one sequence, for layers that have one window.
#[derive(Debug)]
pub(crate) struct Table {
    /// The pages from `dropped` on, reserved ones included.
    pages: VecDeque<usize>,
    dropped: usize,
    /// How many pages there were at the last [`prepare`](Self::prepare).
    pages_before_growth: usize,
    window: Option<Window>,
    owner: Owner,
}

/// A sequence of `len` tokens is about to gain `tokens`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growth {
    pub(crate) len: usize,
    pub(crate) tokens: usize,
}

impl Table {
    pub(crate) fn new(window: Option<Window>, owner: Owner) -> Self {
        Self { pages: VecDeque::new(), dropped: 0, pages_before_growth: 0, window, owner }
    }

    /// Makes an empty table behave as if its first `dropped` pages had been dropped.
    pub(crate) fn start_at(&mut self, dropped: usize) {
        self.dropped = dropped;
    }

    pub(crate) fn first_kept(&self) -> usize {
        self.dropped * PAGE_TOKENS
    }

    /// The pool's index of the sequence's `page`th page.
    #[inline]
    pub(crate) fn page(&self, page: usize) -> usize {
        self.pages[page - self.dropped]
    }

    /// The same, taking a page if the table ends just before it.
    pub(crate) fn page_or_new(&mut self, page: usize, pool: &mut Pool) -> Result<usize> {
        if page == self.dropped + self.pages.len() {
            self.reserve_entries(1)?;
            pool.pages.provide(1)?;
            self.pages.push_back(pool.take(self.owner));
        }
        Ok(self.page(page))
    }

    /// The pages that fall behind the window, and so are dropped, when `growth` starts.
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

    /// How many pages `growth` adds.
    pub(crate) fn missing(&self, Growth { len, tokens }: Growth) -> usize {
        let wanted = len.saturating_add(tokens).div_ceil(PAGE_TOKENS);
        wanted.saturating_sub(self.dropped + self.pages.len())
    }

    /// Whether `growth` needs no page to be dropped or copied.
    pub(crate) fn keeps_its_pages(&self, growth: Growth, pool: &Pool) -> bool {
        self.behind(growth).len() == 0
            && !self.written(growth).is_some_and(|page| pool.is_shared(page))
    }

    /// Grows the table's capacity for the pages that will be added.
    pub(crate) fn prepare(&mut self, growth: Growth) -> Result<()> {
        self.pages_before_growth = self.pages.len();
        self.reserve_entries(self.missing(growth))
    }

    /// Gives back the pages that have been added since [`prepare`](Self::prepare).
    pub(crate) fn undo_growth(&mut self, pool: &mut Pool) {
        let added = self.pages.drain(self.pages_before_growth..);
        added.for_each(|page| pool.release(page, self.owner));
    }

    fn reserve_entries(&mut self, pages: usize) -> Result<()> {
        self.pages.try_reserve(pages).map_err(|_| out_of_memory(pages * size_of::<usize>()))
    }

    pub(crate) fn drop_behind(&mut self, growth: Growth, pool: &mut Pool) {
        let count = self.behind(growth).len();
        self.pages.drain(..count).for_each(|page| pool.release(page, self.owner));
        self.dropped += count;
    }

    /// Adds the missing pages, and copies a shared last one. [`Pool::provide`] has allocated them.
    pub(crate) fn grow(&mut self, growth: Growth, pool: &mut Pool) {
        if self.written(growth).is_some() {
            self.unshare(growth.len / PAGE_TOKENS, pool);
        }
        self.pages.extend((0..self.missing(growth)).map(|_| pool.take(self.owner)));
    }

    /// Copies the `page`th page if it is shared, so that it can be written. [`Pool::provide`] has
    /// allocated the copy.
    pub(crate) fn unshare(&mut self, page: usize, pool: &mut Pool) {
        let page = &mut self.pages[page - self.dropped];
        if pool.is_shared(*page) {
            *page = pool.unshare(*page, self.owner);
        }
    }

    /// The first key that a query at `position` sees.
    pub(crate) fn reach(&self, position: usize) -> usize {
        self.window.map_or(0, |window| position.saturating_sub(window.left))
    }

    pub(crate) fn check_rollback(&self, len: usize) -> Result<()> {
        let reach = self.reach(len);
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
        self.pages.drain(kept..).for_each(|page| pool.release(page, self.owner));
    }

    /// A table with the pages of the first `len` tokens. It has yet to [`share`](Self::share) them.
    pub(crate) fn copied(&self, len: usize, owner: Owner) -> Result<Self> {
        let filled = self.pages.range(..len.div_ceil(PAGE_TOKENS) - self.dropped);
        let mut copy = Self { pages: VecDeque::new(), owner, ..*self };
        copy.reserve_entries(filled.len())?;
        copy.pages.extend(filled);
        Ok(copy)
    }

    pub(crate) fn share(&self, pool: &mut Pool) {
        self.pages.iter().for_each(|&page| pool.share(page, self.owner));
    }
}
