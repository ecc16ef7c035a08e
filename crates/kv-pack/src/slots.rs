//! A cache's sequences, and the handles to them.

use std::sync::atomic::{AtomicU64, Ordering};

use tilewise_dtypes::internal::{error, reserve};
use tilewise_dtypes::{Error, ErrorKind, Result};

use crate::sequence::Sequence;

/// A handle to one sequence of a [`KvCache`](crate::KvCache). It is never valid again once freed,
/// nor in another cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId {
    slot: usize,
    serial: u64,
}

#[derive(Default)]
pub(crate) struct Slots {
    slots: Vec<Option<(SequenceId, Sequence)>>,
    /// Has room for every slot, so that freeing a sequence cannot fail.
    vacant: Vec<usize>,
}

impl Slots {
    /// Once `make` has succeeded, nothing fails.
    pub(crate) fn insert(
        &mut self,
        make: impl FnOnce(&Self) -> Result<Sequence>,
    ) -> Result<SequenceId> {
        // One counter for all caches, so that a handle means nothing in another.
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        if self.vacant.is_empty() {
            let slot = self.slots.len();
            reserve(&mut self.slots, slot + 1)?;
            reserve(&mut self.vacant, slot + 1)?;
            self.slots.push(None);
            self.vacant.push(slot);
        }
        let sequence = make(self)?;
        let slot = self.vacant.pop().expect("a slot was vacant, or was added");
        let id = SequenceId { slot, serial: SERIAL.fetch_add(1, Ordering::Relaxed) };
        self.slots[slot] = Some((id, sequence));
        Ok(id)
    }

    pub(crate) fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.get(id)?;
        self.slots[id.slot] = None;
        self.vacant.push(id.slot);
        Ok(())
    }

    pub(crate) fn get(&self, id: SequenceId) -> Result<&Sequence> {
        match self.slots.get(id.slot) {
            Some(Some((owner, sequence))) if *owner == id => Ok(sequence),
            _ => Err(stale()),
        }
    }

    pub(crate) fn get_mut(&mut self, id: SequenceId) -> Result<&mut Sequence> {
        match self.slots.get_mut(id.slot) {
            Some(Some((owner, sequence))) if *owner == id => Ok(sequence),
            _ => Err(stale()),
        }
    }
}

fn stale() -> Error {
    error(
        ErrorKind::StaleHandle,
        format_args!("the sequence was freed, or belongs to another cache"),
    )
}
