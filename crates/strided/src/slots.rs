//! A pool of reference-counted buffers of one size, within a memory budget.

use std::ops::{Index, IndexMut};

use tilewise_dtypes::internal::{element_count, reserve};
use tilewise_dtypes::{Result, ensure};

use crate::Buffer;

#[derive(Debug, Default)]
struct Slot<T> {
    memory: Buffer,
    owners: usize,
    notes: T,
}

/// Each slot is owned, *spare* (free, with its memory), or *vacant* (free, with none). Indexing gives
/// a `T` in which the caller keeps its own notes on a slot.
///
/// Only [`provide`](Self::provide) allocates, so a change to several slots cannot fail halfway.
#[derive(Debug, Default)]
pub struct Slots<T> {
    slots: Vec<Slot<T>>,
    spare: Vec<usize>,
    vacant: Vec<usize>,
    slot_bytes: usize,
    capacity: usize,
    plural: &'static str,
}

impl<T: Default> Slots<T> {
    /// Errors call the slots by the `plural`, such as "pages".
    pub fn new(plural: &'static str, slot_bytes: usize, capacity_bytes: usize) -> Self {
        let capacity = capacity_bytes.checked_div(slot_bytes).unwrap_or(usize::MAX);
        Self { plural, slot_bytes, capacity, ..Self::default() }
    }

    /// The number of slots that have memory.
    pub fn allocated(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// The number of slots that are owned.
    pub fn used(&self) -> usize {
        self.allocated() - self.spare.len()
    }

    /// How many more the budget allows.
    pub fn free(&self) -> usize {
        self.capacity - self.used()
    }

    /// Fails unless `count` slots are free.
    pub fn check_capacity(&self, count: usize) -> Result<()> {
        let (free, Self { capacity, plural, .. }) = (self.free(), self);
        ensure!(
            count <= free,
            CacheFull,
            "the cache is full: {count} more {plural} are needed, but {free} of {capacity} are free"
        );
        Ok(())
    }

    /// Makes sure that `count` slots are spare, or changes nothing.
    pub fn provide(&mut self, count: usize) -> Result<()> {
        let missing = count.saturating_sub(self.spare.len());
        if missing == 0 {
            return Ok(());
        }
        let bytes = element_count("the reservation", &[missing, self.slot_bytes])?;
        self.check_capacity(count)?;
        // Memory is committed lazily, so single slots would keep succeeding far beyond the
        // machine's memory. One allocation of the total lets the system refuse it.
        if missing > 1 {
            std::hint::black_box(Buffer::zeroed(bytes)?);
        }
        let total = self.slots.len().saturating_add(missing);
        reserve(&mut self.slots, total)?;
        reserve(&mut self.spare, total)?;
        reserve(&mut self.vacant, total)?;
        let mut fresh = Vec::new();
        reserve(&mut fresh, missing)?;
        for _ in 0..missing {
            fresh.push(Buffer::on_huge_pages(self.slot_bytes)?);
        }
        for memory in fresh {
            let slot = self.vacant.pop().unwrap_or(self.slots.len());
            if slot == self.slots.len() {
                self.slots.push(Slot::default());
            }
            self.slots[slot].memory = memory;
            self.spare.push(slot);
        }
        Ok(())
    }

    /// The slot that [`take`](Self::take) returns next.
    pub fn next_spare(&self) -> usize {
        *self.spare.last().expect("slots are provided before they are taken")
    }

    /// Gives a spare slot its first owner.
    pub fn take(&mut self) -> usize {
        let slot = self.next_spare();
        self.spare.pop();
        self.share(slot);
        slot
    }

    /// Copy-on-write: releases `slot`, and takes a spare one with the same contents.
    pub fn unshare(&mut self, slot: usize) -> usize {
        let own = self.take();
        let [from, to] =
            self.slots.get_disjoint_mut([slot, own]).expect("a spare slot is not a shared one");
        to.memory.as_mut_slice::<u8>().copy_from_slice(from.memory.as_slice());
        self.release(slot);
        own
    }

    /// The reference count of a slot.
    pub fn owners(&self, slot: usize) -> usize {
        self.slots[slot].owners
    }

    /// Adds an owner.
    pub fn share(&mut self, slot: usize) {
        self.slots[slot].owners += 1;
    }

    /// Removes an owner. A slot with none is spare.
    pub fn release(&mut self, slot: usize) {
        self.slots[slot].owners -= 1;
        if self.slots[slot].owners == 0 {
            self.spare.push(slot);
        }
    }

    /// Frees spare slots until none is left, or until only `allocated` slots have memory.
    pub fn shrink_to(&mut self, allocated: usize) {
        while self.allocated() > allocated
            && let Some(slot) = self.spare.pop()
        {
            self.slots[slot].memory = Buffer::default();
            self.vacant.push(slot);
        }
    }

    /// A slot's memory.
    #[inline]
    pub fn memory(&self, slot: usize) -> &Buffer {
        &self.slots[slot].memory
    }

    /// The memory of a slot that is not shared.
    pub fn memory_mut(&mut self, slot: usize) -> &mut Buffer {
        debug_assert!(self.owners(slot) <= 1, "a shared slot is copied before it is written");
        &mut self.slots[slot].memory
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    fn index(&self, slot: usize) -> &T {
        &self.slots[slot].notes
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    fn index_mut(&mut self, slot: usize) -> &mut T {
        &mut self.slots[slot].notes
    }
}
