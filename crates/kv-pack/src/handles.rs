//! A cache's sequences, and the handles to them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use tilewise_dtypes::internal::{error, out_of_memory};
use tilewise_dtypes::{Error, ErrorKind, Result};

use crate::sequence::Sequence;

/// A handle to one sequence of a [`KvCache`](crate::KvCache). It is never valid again once freed,
/// nor in another cache.
///
/// It converts to and from a `u64`, which means nothing to another process. A number that is not a
/// live sequence's makes a stale handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

impl From<SequenceId> for u64 {
    fn from(id: SequenceId) -> Self {
        id.0
    }
}

impl From<u64> for SequenceId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

#[derive(Default)]
pub(crate) struct Sequences(HashMap<SequenceId, Sequence>);

impl Sequences {
    /// Once `make` has succeeded, nothing fails.
    pub(crate) fn insert(
        &mut self,
        make: impl FnOnce(&Self) -> Result<Sequence>,
    ) -> Result<SequenceId> {
        // One counter for all caches, so that a handle means nothing in another. Nor does a zero.
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let bytes = (self.0.len() + 1) * size_of::<Sequence>();
        self.0.try_reserve(1).map_err(|_| out_of_memory(bytes))?;
        let sequence = make(self)?;
        let id = SequenceId(SERIAL.fetch_add(1, Ordering::Relaxed));
        self.0.insert(id, sequence);
        Ok(id)
    }

    pub(crate) fn remove(&mut self, id: SequenceId) -> Result<Sequence> {
        self.0.remove(&id).ok_or_else(stale)
    }

    pub(crate) fn get(&self, id: SequenceId) -> Result<&Sequence> {
        self.0.get(&id).ok_or_else(stale)
    }

    pub(crate) fn get_mut(&mut self, id: SequenceId) -> Result<&mut Sequence> {
        self.0.get_mut(&id).ok_or_else(stale)
    }
}

fn stale() -> Error {
    error(
        ErrorKind::StaleHandle,
        format_args!("the sequence was freed, or belongs to another cache"),
    )
}
