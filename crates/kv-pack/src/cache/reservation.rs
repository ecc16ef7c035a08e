//! Counting and reserving the pages for a step: one append to every layer.

use tilewise_dtypes::{Result, ensure};

use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::table::{Growth, Table};
use crate::{KvCache, SequenceId};

/// The pages for a step. They wait in the pool's free list until the reservation is committed.
#[derive(Clone, Copy)]
pub(super) struct Reservation {
    /// Whether the sequences have every page that they need already.
    is_in_place: bool,
    /// Whether the step only adds pages, and neither drops nor copies one.
    pub(super) is_reversible: bool,
    allocated_before: usize,
}

impl Reservation {
    pub(super) fn cancel(self, pool: &mut Pool) {
        pool.pages.shrink_to(self.allocated_before);
    }
}

impl KvCache {
    /// Reserves pages in all layers for each sequence to gain its number of tokens: for all of
    /// them, or for none.
    ///
    /// Appends within the reservation neither allocate nor find the cache full, unless a fork or a
    /// rollback intervenes. Reserving any tokens begins a step, so a windowed sequence frees the
    /// pages behind its window.
    ///
    /// # Errors
    ///
    /// If the cache is full, or a sequence is named twice.
    pub fn reserve(&mut self, steps: &[(SequenceId, usize)]) -> Result<()> {
        let reservation = self.prepare_reservation(steps, &from_end)?;
        self.commit_reservation(reservation, steps, &from_end)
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
        self.pool.pages.free()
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
        self.pool.pages.used() * self.page_bytes()
    }

    /// [`used_bytes`](Self::used_bytes), plus the pages kept for reuse.
    pub fn allocated_bytes(&self) -> usize {
        self.pool.pages.allocated() * self.page_bytes()
    }

    /// Frees the pages that are kept for reuse.
    pub fn shrink_to_fit(&mut self) {
        self.pool.pages.shrink_to(0);
    }

    /// Allocates the pages that the sequences need to grow, without changing any sequence. `growth`
    /// says how far a sequence grows for its number of tokens.
    pub(super) fn prepare_reservation(
        &mut self,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<Reservation> {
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
        let reservation = Reservation {
            is_in_place,
            is_reversible,
            allocated_before: self.pool.pages.allocated(),
        };
        self.pool.pages.provide(needed)?;
        Ok(reservation)
    }

    /// Drops, copies and adds the pages that [`prepare_reservation`](Self::prepare_reservation) counted.
    pub(super) fn commit_reservation(
        &mut self,
        reservation: Reservation,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<()> {
        if reservation.is_in_place {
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

    /// Undoes [`commit_reservation`](Self::commit_reservation), for a step that is reversible.
    pub(super) fn undo_reservation(
        &mut self,
        reservation: Reservation,
        steps: &[(SequenceId, usize)],
    ) {
        for &(id, _) in steps {
            let sequence = self.sequences.get_mut(id).expect("`prepare_room` checked the handles");
            sequence.tables.iter_mut().for_each(|table| table.undo_growth(&mut self.pool));
        }
        reservation.cancel(&mut self.pool);
    }

    /// Counts what the two passes of `commit_reservation` will free, add and copy, so that they cannot fail.
    fn count_pages(
        &self,
        steps: &[(SequenceId, usize)],
        growth: &dyn Fn(&Sequence, usize) -> Growth,
    ) -> Result<usize> {
        let dry_run = self.pool.start_dry_run();
        let mut added = 0_usize;
        let mut freed = 0;
        for (i, &(id, tokens)) in steps.iter().enumerate() {
            let sequence = self.sequences.get(id)?;
            ensure!(
                dry_run.admits(sequence.owner),
                Parameter,
                "steps names one sequence twice, again at {i}"
            );
            let growth = growth(sequence, tokens);
            for table in &sequence.tables {
                added = added.saturating_add(table.missing(growth));
                freed += table.behind(growth).filter(|&page| dry_run.leave(page)).count();
            }
        }
        for &(id, tokens) in steps {
            let sequence = self.sequences.get(id)?;
            let growth = growth(sequence, tokens);
            let written = sequence.tables.iter().filter_map(|table| table.written(growth));
            // The last owner of a page keeps it, and the others take copies.
            added = added.saturating_add(written.filter(|&page| !dry_run.leave(page)).count());
        }
        Ok(added.saturating_sub(freed))
    }
}

fn from_end(sequence: &Sequence, tokens: usize) -> Growth {
    Growth { len: sequence.len(), tokens }
}
