//! The handle to a sequence.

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
