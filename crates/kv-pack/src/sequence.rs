//! One sequence: its length in each layer, and its page tables.

use std::iter::repeat_n;
use std::ops::Range;

use tilewise_dtypes::{Result, ensure};

use crate::Window;
use crate::layers::{LayerSlot, Layers, try_collect};
use crate::page::KeyBasis;
use crate::pool::{Owner, Pool};
use crate::table::Table;

#[derive(Debug)]
pub(crate) struct Sequence {
    /// The tokens in each layer that holds keys. They differ only in the middle of a step.
    lens: Vec<usize>,
    /// The least of them.
    len: usize,
    pub(crate) tables: Vec<Table>,
    /// The window that the sequence was made with. A table's window may be narrower.
    pub(crate) window: Option<Window>,
    pub(crate) owner: Owner,
    pub(crate) basis: KeyBasis,
}

impl Sequence {
    pub(crate) fn new(layers: &Layers, window: Option<Window>, owner: Owner) -> Result<Self> {
        let narrower = |own: Option<Window>| own.into_iter().chain(window).reduce(Window::within);
        let tables =
            try_collect(layers.tables.iter().map(|own| Table::new(narrower(own.window), owner)))?;
        let lens = try_collect(repeat_n(0, layers.held))?;
        Ok(Self { lens, len: 0, tables, window, owner, basis: KeyBasis::Rotated })
    }

    /// The tokens that every layer has.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The length, or an error that names `action` if a step is under way and the layers differ.
    pub(crate) fn len_between_steps(&self, action: &str) -> Result<usize> {
        let len = self.len;
        let longest = self.lens.iter().copied().max().unwrap_or(0);
        ensure!(
            len == longest,
            Shape,
            "{action} needs equal layers, but they have from {len} to {longest} tokens"
        );
        Ok(len)
    }

    /// The positions that every layer holds.
    pub(crate) fn positions(&self) -> Range<usize> {
        self.tables.iter().map(Table::first_kept).max().unwrap_or(0)..self.len
    }

    /// The positions that one layer holds.
    pub(crate) fn kept(&self, slot: LayerSlot) -> Range<usize> {
        self.tables[slot.table].first_kept()..self.lens[slot.index]
    }

    pub(crate) fn advance(&mut self, slot: LayerSlot, tokens: usize) {
        self.lens[slot.index] += tokens;
        // Layers are usually appended in order, so searching from the last one ends at once.
        if self.lens.iter().rev().all(|&len| len > self.len) {
            self.len = self.lens.iter().copied().min().unwrap_or(0);
        }
    }

    /// Sets every layer's length. The tables must hold that many tokens.
    pub(crate) fn set_len(&mut self, len: usize) {
        self.lens.fill(len);
        self.len = len;
    }

    pub(crate) fn check_rollback(&self, len: usize) -> Result<()> {
        ensure!(len <= self.len, Index, "len is {len}, but the sequence has {} tokens", self.len);
        self.tables.iter().try_for_each(|table| table.check_rollback(len))
    }

    /// `len` is 0, or has passed [`check_rollback`](Self::check_rollback).
    pub(crate) fn truncate(&mut self, len: usize, pool: &mut Pool) {
        self.tables.iter_mut().for_each(|table| table.truncate(len, pool));
        self.set_len(len);
        if len == 0 {
            self.basis = KeyBasis::Rotated;
        }
    }

    pub(crate) fn fork(&self, pool: &mut Pool, owner: Owner) -> Result<Self> {
        let len = self.len_between_steps("a fork")?;
        let lens = try_collect(self.lens.iter().copied())?;
        let mut tables = try_collect(self.tables.iter().map(|_| Table::new(None, owner)))?;
        for (copy, table) in tables.iter_mut().zip(&self.tables) {
            *copy = table.copied(len, owner)?;
        }
        tables.iter().for_each(|table| table.share(pool));
        Ok(Self { lens, len, tables, owner, ..*self })
    }
}
