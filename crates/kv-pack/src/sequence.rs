//! One sequence: its length in each layer, and its page tables.

use std::iter::repeat_n;
use std::ops::Range;

use tilewise_dtypes::{Result, ensure};

use crate::Window;
use crate::layers::{Home, Layers, listed};
use crate::pool::Pool;
use crate::table::{Growth, Table};

#[derive(Debug)]
pub(crate) struct Sequence {
    /// The tokens in each layer. They differ only in the middle of a step.
    lens: Vec<usize>,
    pub(crate) tables: Vec<Table>,
    /// The last of the pool's trials that named this sequence.
    trial: u64,
}

impl Sequence {
    pub(crate) fn new(layers: &Layers, window: Option<Window>) -> Result<Self> {
        let narrower = |&own: &Option<Window>| own.into_iter().chain(window).reduce(Window::within);
        let tables = listed(layers.windows.iter().map(narrower).map(Table::new))?;
        Ok(Self { lens: listed(repeat_n(0, layers.count))?, tables, trial: 0 })
    }

    /// The tokens that every layer has.
    pub(crate) fn len(&self) -> usize {
        self.lens.iter().copied().min().unwrap_or(0)
    }

    /// The positions that every layer holds.
    pub(crate) fn positions(&self) -> Range<usize> {
        self.tables.iter().map(Table::first_kept).max().unwrap_or(0)..self.len()
    }

    /// The positions that one layer holds.
    pub(crate) fn kept(&self, layer: usize, home: Home) -> Range<usize> {
        self.tables[home.table].first_kept()..self.lens[layer]
    }

    pub(crate) fn advance(&mut self, layer: usize, tokens: usize) {
        self.lens[layer] += tokens;
    }

    /// Says whether this is the first time that a trial names the sequence.
    pub(crate) fn joins(&mut self, trial: u64) -> bool {
        std::mem::replace(&mut self.trial, trial) != trial
    }

    pub(crate) fn growth(&self, tokens: usize) -> Growth {
        Growth { len: self.len(), tokens }
    }

    pub(crate) fn truncate(&mut self, len: usize, pool: &mut Pool) -> Result<()> {
        ensure!(
            len <= self.len(),
            Index,
            "len is {len}, but the sequence has {} tokens",
            self.len()
        );
        self.tables.iter().try_for_each(|table| table.check_rollback(len))?;
        self.tables.iter_mut().for_each(|table| table.truncate(len, pool));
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
        let lens = listed(self.lens.iter().copied())?;
        let mut tables = listed(self.tables.iter().map(|_| Table::new(None)))?;
        for (copy, table) in tables.iter_mut().zip(&self.tables) {
            *copy = table.copied(len)?;
        }
        tables.iter().for_each(|table| table.share(pool));
        Ok(Self { lens, tables, trial: 0 })
    }
}
