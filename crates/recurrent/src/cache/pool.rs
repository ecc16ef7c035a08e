//! Reference-counted slots.

use tilewise_dtypes::internal::reserve;
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::{Buffer, RawMut};

#[derive(Debug, Default)]
struct Slot {
    memory: Buffer,
    owners: usize,
    /// The owners that a [`leave`](Pool::leave) has counted.
    leaving: usize,
}

/// Each slot is owned by sequences, `spare` (free, with its memory), or `vacant` (free, with none).
#[derive(Debug, Default)]
pub(super) struct Pool {
    slots: Vec<Slot>,
    spare: Vec<usize>,
    vacant: Vec<usize>,
    slot_bytes: usize,
    capacity: usize,
}

impl Pool {
    pub(super) fn new(slot_bytes: usize, capacity_bytes: usize) -> Self {
        let capacity = capacity_bytes.checked_div(slot_bytes).unwrap_or(usize::MAX);
        Self { slot_bytes, capacity, ..Self::default() }
    }

    pub(super) fn allocated(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub(super) fn used(&self) -> usize {
        self.allocated() - self.spare.len()
    }

    pub(super) fn free(&self) -> usize {
        self.capacity - self.used()
    }

    /// Makes sure that `count` slots are spare, or changes nothing.
    pub(super) fn provide(&mut self, count: usize) -> Result<()> {
        let [free, capacity, allocated] = [self.free(), self.capacity, self.allocated()];
        ensure!(
            count <= free,
            CacheFull,
            "the cache is full: {count} more states are needed, but {free} of {capacity} are free"
        );
        let total = self.slots.len() + count.saturating_sub(self.spare.len());
        reserve(&mut self.slots, total)?;
        reserve(&mut self.spare, total)?;
        reserve(&mut self.vacant, total)?;
        while self.spare.len() < count {
            let memory = Buffer::on_huge_pages(self.slot_bytes)
                .inspect_err(|_| self.shrink_to(allocated))?;
            let slot = self.vacant.pop().unwrap_or(self.slots.len());
            if slot == self.slots.len() {
                self.slots.push(Slot::default());
            }
            self.slots[slot].memory = memory;
            self.spare.push(slot);
        }
        Ok(())
    }

    /// A slot that the caller alone owns, in place of the one that it `held`. A shared slot is copied.
    /// [`provide`](Self::provide) has made any new slot spare.
    pub(super) fn make_own(&mut self, held: Option<usize>) -> usize {
        if let Some(slot) = held.filter(|&slot| self.slots[slot].owners == 1) {
            return slot;
        }
        let own = self.spare.pop().expect("slots are provided before they are taken");
        self.share(own);
        if let Some(shared) = held {
            let [from, to] =
                self.slots.get_disjoint_mut([shared, own]).expect("a spare slot is not shared");
            to.memory.as_mut_slice::<u8>().copy_from_slice(from.memory.as_slice());
            self.release(shared);
        }
        own
    }

    /// Counts one more owner that is about to write, and returns whether it needs a copy. The last
    /// owner keeps the slot. [`stay`](Self::stay) ends the count.
    pub(super) fn leave(&mut self, slot: usize) -> bool {
        self.slots[slot].leaving += 1;
        self.slots[slot].leaving < self.slots[slot].owners
    }

    pub(super) fn stay(&mut self, slot: usize) {
        self.slots[slot].leaving = 0;
    }

    pub(super) fn share(&mut self, slot: usize) {
        self.slots[slot].owners += 1;
    }

    pub(super) fn release(&mut self, slot: usize) {
        self.slots[slot].owners -= 1;
        if self.slots[slot].owners == 0 {
            self.spare.push(slot);
        }
    }

    /// Frees spare slots until none is left, or until only `allocated` slots have memory.
    pub(super) fn shrink_to(&mut self, allocated: usize) {
        while self.allocated() > allocated
            && let Some(slot) = self.spare.pop()
        {
            self.slots[slot].memory = Buffer::default();
            self.vacant.push(slot);
        }
    }

    pub(super) fn bytes(&self, slot: usize) -> &[u8] {
        self.slots[slot].memory.as_slice()
    }

    /// The memory of the slot that [`make_own`](Self::make_own) takes next.
    pub(super) fn next_spare(&mut self) -> &mut [u8] {
        self.slots[*self.spare.last().expect("a slot was provided")].memory.as_mut_slice()
    }

    /// A slot, for tasks that write disjoint parts of it.
    pub(super) fn shared(&self, slot: usize) -> RawMut<'_> {
        // SAFETY: only `CachedLayer` calls this. It exists while `StateCache::step` borrows the cache
        // exclusively, and is used for the slots that `make_own` has returned in that step.
        unsafe { self.slots[slot].memory.shared::<f32>() }
    }
}
