//! One sequence's page table, and what a step does to it.

use std::collections::VecDeque;
use std::ops::Range;

use tilewise_dtypes::internal::{out_of_memory, reserve};
use tilewise_dtypes::{Result, ensure};

use crate::Window;
use crate::page::PAGE_TOKENS;
use crate::pool::Pool;

#[derive(Debug)]
pub(crate) struct Sequence {
    /// The tokens in each layer. They differ only in the middle of a step.
    lens: Vec<usize>,
    /// The pages from `dropped` on, reserved ones included.
    pages: VecDeque<usize>,
    dropped: usize,
    window: Option<Window>,
    /// The last of the pool's trials that named this sequence.
    trial: u64,
}

/// What a sequence must do before it can hold more tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growth {
    /// Pages behind the window.
    drop: usize,
    /// The place in the table of a partly filled page that will be written, and may be shared.
    partial: Option<usize>,
    add: usize,
}

impl Sequence {
    pub(crate) fn new(layers: usize, window: Option<Window>) -> Result<Self> {
        let mut lens = Vec::new();
        reserve(&mut lens, layers)?;
        lens.resize(layers, 0);
        Ok(Self { lens, pages: VecDeque::new(), dropped: 0, window, trial: 0 })
    }

    /// The tokens that every layer has.
    pub(crate) fn len(&self) -> usize {
        self.lens.iter().copied().min().unwrap_or(0)
    }

    /// The tokens that one layer holds.
    pub(crate) fn kept(&self, layer: usize) -> Result<Range<usize>> {
        let layers = self.lens.len();
        ensure!(layer < layers, Index, "layer is {layer}, but the cache has {layers} layers");
        Ok(self.first_kept()..self.lens[layer])
    }

    pub(crate) fn first_kept(&self) -> usize {
        self.dropped * PAGE_TOKENS
    }

    /// The pool's index of the sequence's `page`th page.
    #[inline]
    pub(crate) fn page(&self, page: usize) -> usize {
        self.pages[page - self.dropped]
    }

    pub(crate) fn advance(&mut self, layer: usize, tokens: usize) {
        self.lens[layer] += tokens;
    }

    /// Says whether this is the first time that a trial names the sequence.
    pub(crate) fn joins(&mut self, trial: u64) -> bool {
        std::mem::replace(&mut self.trial, trial) != trial
    }

    /// Plans to hold more `tokens`. The window is measured from the start of the step, so that the
    /// first query of a long chunk still finds its keys. With no tokens there is no new step, and
    /// the last one can still be rolled back.
    pub(crate) fn growth(&self, tokens: usize) -> Growth {
        let len = self.len();
        let total = len.saturating_add(tokens);
        let needed_from = self
            .window
            .filter(|_| tokens > 0)
            .map_or(0, |window| len.saturating_sub(window.left).saturating_sub(window.margin));
        Growth {
            drop: (needed_from / PAGE_TOKENS).saturating_sub(self.dropped),
            partial: (tokens > 0 && !len.is_multiple_of(PAGE_TOKENS))
                .then(|| len / PAGE_TOKENS - self.dropped),
            add: total.div_ceil(PAGE_TOKENS).saturating_sub(self.dropped + self.pages.len()),
        }
    }

    /// The pages that `growth` lets go of.
    pub(crate) fn behind(&self, growth: Growth) -> impl Iterator<Item = usize> {
        self.pages.range(..growth.drop).copied()
    }

    /// The partly filled page that `growth` writes to.
    pub(crate) fn written(&self, growth: Growth) -> Option<usize> {
        growth.partial.map(|place| self.pages[place])
    }

    /// Makes room in the table, and returns how many pages will be added.
    pub(crate) fn prepare(&mut self, growth: Growth) -> Result<usize> {
        self.make_room(growth.add).map(|()| growth.add)
    }

    fn make_room(&mut self, pages: usize) -> Result<()> {
        self.pages.try_reserve(pages).map_err(|_| out_of_memory(pages * size_of::<usize>()))
    }

    pub(crate) fn drop_behind(&mut self, growth: Growth, pool: &mut Pool) {
        self.pages.drain(..growth.drop).for_each(|page| pool.release(page));
        self.dropped += growth.drop;
    }

    /// Takes pages that the pool has been made to provide.
    pub(crate) fn grow(&mut self, growth: Growth, pool: &mut Pool) {
        if let Some(place) = growth.partial.filter(|&place| pool.owners(self.pages[place]) > 1) {
            self.pages[place] = pool.unshare(self.pages[place]);
        }
        self.pages.extend((0..growth.add).map(|_| pool.take()));
    }

    pub(crate) fn truncate(&mut self, len: usize, pool: &mut Pool) -> Result<()> {
        ensure!(
            len <= self.len(),
            Index,
            "len is {len}, but the sequence has {} tokens",
            self.len()
        );
        let reach = self.window.map_or(0, |window| len.saturating_sub(window.left));
        let first = self.first_kept();
        ensure!(
            len == 0 || reach >= first,
            DroppedKeys,
            "after a rollback to {len} tokens the window would reach key {reach}, but keys before {first} are dropped"
        );
        if len == 0 {
            self.dropped = 0;
        }
        self.pages
            .drain(len.div_ceil(PAGE_TOKENS) - self.dropped..)
            .for_each(|page| pool.release(page));
        self.lens.fill(len);
        Ok(())
    }

    pub(crate) fn fork(&self, pool: &mut Pool) -> Result<Self> {
        let len = self.len();
        let longest = self.lens.iter().copied().max().unwrap_or(0);
        ensure!(
            len == longest,
            Shape,
            "a fork needs equal layers, but they have from {len} to {longest} tokens"
        );
        let mut fork = Self::new(self.lens.len(), self.window)?;
        let filled = self.pages.range(..len.div_ceil(PAGE_TOKENS) - self.dropped);
        fork.make_room(filled.len())?;
        fork.pages.extend(filled);
        fork.lens.fill(len);
        fork.dropped = self.dropped;
        fork.pages.iter().for_each(|&page| pool.share(page));
        Ok(fork)
    }
}
