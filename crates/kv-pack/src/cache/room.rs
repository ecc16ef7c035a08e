//! Counting pages, and making room for a step.

use tilewise_dtypes::{Result, ensure};

use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::table::{Growth, Table};
use crate::{KvCache, SequenceId};

/// The memory for a step, which is spare in the pool until the step takes it.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// Whether the sequences have every page that they need already.
    is_in_place: bool,
    /// Whether the step only adds pages, and neither drops nor copies one.
    pub(super) is_reversible: bool,
    allocated_before: usize,
}

impl Room {
    pub(super) fn cancel(self, pool: &mut Pool) {
        pool.shrink_to(self.allocated_before);
    }
}

impl KvCache {
    /// Makes room in all layers for each sequence to gain its number of tokens: for all, or for none.
    ///
    /// Appends within that room neither allocate nor find the cache full, unless a fork or a rollback
    /// intervenes. Room for any tokens begins a step, so a windowed sequence frees the pages behind
    /// its window.
    ///
    /// # Errors
    ///
    /// If the cache is full, or a sequence is named twice.
    pub fn reserve(&mut self, steps: &[(SequenceId, usize)]) -> Result<()> {
        let room = self.prepare_room(steps, &from_end)?;
        self.take_room(room, steps, &from_end)
    }

    /// How many of the [free pages](Self::free_pages) it would take to [`reserve`](Self::reserve)
    /// these steps: new pages and copies of shared ones, less those that windows let go.
    ///
    /// # Errors
    ///
    /// If a sequence is named twice.
    pub fn pages_needed(&self, steps: &[(SequenceId, usize)]) -> Result<usize> {
        self.count_pages(steps, &from_end)
    }

    /// How many more pages the capacity allows. With no capacity set, that is more than memory holds.
    pub fn free_pages(&self) -> usize {
        self.pool.free()
    }

    /// How many pages [`free`](Self::free) would give back: those that the sequence shares with no
    /// other, reserved ones included. It takes constant time.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn pages_freed(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.pool.sole_pages(self.sequences.get(sequence)?.owner))
    }

    /// The bytes in pages that sequences hold or have reserved. A shared page counts once.
    pub fn used_bytes(&self) -> usize {
        self.pool.used() * self.page_bytes()
    }

    /// [`used_bytes`](Self::used_bytes), plus the pages kept for reuse.
    pub fn allocated_bytes(&self) -> usize {
        self.pool.allocated() * self.page_bytes()
    }

    /// Frees the pages that are kept for reuse.
    pub fn shrink_to_fit(&mut self) {
        self.pool.shrink_to(0);
    }

    /// Gets the memory for the `growth` that each step's number of tokens means for its sequence.
    /// No sequence changes yet.
    pub(super) fn prepare_room(
        &mut self,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<Room> {
        let needed = self.count_pages(steps, growth)?;
        let (mut is_reversible, mut adds_pages) = (true, false);
        for &(id, tokens) in steps {
            let sequence = self.sequences.get_mut(id)?;
            let growth = growth(sequence, tokens);
            for table in &mut sequence.tables {
                table.prepare(growth)?;
                is_reversible &= table.keeps_its_pages(growth, &self.pool);
                adds_pages |= table.missing(growth) > 0;
            }
        }
        let is_in_place = is_reversible && !adds_pages;
        let room = Room { is_in_place, is_reversible, allocated_before: self.pool.allocated() };
        self.pool.provide(needed)?;
        Ok(room)
    }

    /// Drops, copies and adds the pages that [`prepare_room`](Self::prepare_room) counted.
    pub(super) fn take_room(
        &mut self,
        room: Room,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<()> {
        if room.is_in_place {
            return Ok(());
        }
        for pass in [Table::drop_behind, Table::grow] {
            for &(id, tokens) in steps {
                let sequence = self.sequences.get_mut(id)?;
                let growth = growth(sequence, tokens);
                sequence.tables.iter_mut().for_each(|table| pass(table, growth, &mut self.pool));
            }
        }
        Ok(())
    }

    /// Undoes [`take_room`](Self::take_room), for a step that is reversible.
    pub(super) fn return_room(&mut self, room: Room, steps: &[(SequenceId, usize)]) {
        for &(id, _) in steps {
            let sequence = self.sequences.get_mut(id).expect("`prepare_room` checked the handles");
            sequence.tables.iter_mut().for_each(|table| table.undo_growth(&mut self.pool));
        }
        room.cancel(&mut self.pool);
    }

    /// Counts what the two passes of `take_room` will free, add and copy, so that they cannot fail.
    fn count_pages(
        &self,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<usize> {
        let trial = self.pool.start_trial();
        let mut added = 0_usize;
        let mut freed = 0;
        for (i, &(id, tokens)) in steps.iter().enumerate() {
            let sequence = self.sequences.get(id)?;
            ensure!(
                trial.admits(sequence.owner),
                Parameter,
                "steps names one sequence twice, again at {i}"
            );
            let growth = growth(sequence, tokens);
            for table in &sequence.tables {
                added = added.saturating_add(table.missing(growth));
                freed += table.behind(growth).filter(|&page| trial.leave(page)).count();
            }
        }
        for &(id, tokens) in steps {
            let sequence = self.sequences.get(id)?;
            let growth = growth(sequence, tokens);
            let written = sequence.tables.iter().filter_map(|table| table.written(growth));
            // The last owner of a page keeps it, and the others take copies.
            added = added.saturating_add(written.filter(|&page| !trial.leave(page)).count());
        }
        Ok(added.saturating_sub(freed))
    }
}

fn from_end(sequence: &Sequence, tokens: usize) -> Growth {
    Growth { len: sequence.len(), tokens }
}
