//! One tile's memory, with what the checks need to know about it.

use std::ops::Range;

use tilewise_dtypes::internal::reserve;

use crate::Result;

pub(crate) const WORD: usize = 4;

/// One run of one worker. They are numbered in the order in which the simulator runs them.
pub(crate) type Agent = u32;

/// Agents run one after another, so a word's last writer and its first reader in the current
/// compute set are enough to find every conflict: a later reader finds the writer itself.
#[derive(Clone, Copy, Default)]
struct Touch {
    writer: Agent,
    reader: Agent,
}

pub(crate) struct Memory {
    pub(crate) bytes: Vec<u8>,
    pub(crate) defined: Vec<bool>,
    touches: Vec<Touch>,
    /// The agents of the current compute set. The last is running.
    first: Agent,
    current: Agent,
}

/// An earlier agent of the compute set that touched a word.
pub(crate) struct Conflict {
    pub(crate) offset: usize,
    /// Its place among the set's agents on this tile.
    pub(crate) agent: usize,
    pub(crate) wrote: bool,
}

fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, len)?;
    list.resize(len, value);
    Ok(list)
}

impl Memory {
    pub(crate) fn new(len: usize) -> Result<Self> {
        // All ones is a NaN in both float types, like the worst that stale memory can hold.
        Ok(Self {
            bytes: filled(len, 0xFF)?,
            defined: filled(len, false)?,
            touches: filled(len / WORD, Touch::default())?,
            first: 1,
            current: 0,
        })
    }

    /// Asks for all tiles' memory at once. One by one, the system would grant more than it has.
    pub(crate) fn check_host_has_room(len: usize) -> Result<()> {
        let mut all = Vec::<u8>::new();
        reserve(&mut all, len.saturating_mul(2 + size_of::<Touch>() / WORD))?;
        std::hint::black_box(all);
        Ok(())
    }

    pub(crate) fn start_compute_set(&mut self) {
        if self.current > Agent::MAX / 2 {
            self.touches.fill(Touch::default());
            self.current = 0;
        }
        self.first = self.current + 1;
    }

    pub(crate) fn start_agent(&mut self) {
        self.current += 1;
    }

    /// Records an access by the running agent to every word that `bytes` touches.
    #[inline(always)]
    pub(crate) fn touch(&mut self, bytes: Range<usize>, write: bool) -> Option<Conflict> {
        let first = self.first;
        let current = self.current;
        let words = bytes.start / WORD..bytes.end.div_ceil(WORD);
        let earlier = |agent: Agent| (first..current).contains(&agent);
        for (word, touch) in words.clone().zip(&mut self.touches[words]) {
            let wrote = earlier(touch.writer);
            if wrote || (write && earlier(touch.reader)) {
                return Some(Conflict {
                    offset: word * WORD,
                    agent: (if wrote { touch.writer } else { touch.reader } - first) as usize,
                    wrote,
                });
            }
            if write {
                touch.writer = current;
            } else if touch.reader < first {
                touch.reader = current;
            }
        }
        None
    }

    /// The first of `bytes` that was never written.
    #[inline]
    pub(crate) fn first_undefined(&self, bytes: Range<usize>) -> Option<usize> {
        let flags = &self.defined[bytes.clone()];
        // Without an early exit, the usual case vectorises.
        if flags.iter().fold(true, |all, &flag| all & flag) {
            return None;
        }
        flags.iter().position(|&flag| !flag).map(|place| bytes.start + place)
    }
}
