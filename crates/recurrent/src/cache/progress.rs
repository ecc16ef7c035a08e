//! How far each part of a sequence has come, and when its snapshot moves.

use std::iter::repeat_n;

use tilewise_dtypes::internal::reserve;
use tilewise_dtypes::{Result, ensure};

/// The two states of a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Attention { decays_by_channel: bool },
    Convolution,
}

/// The positions of one part of one layer. The convolution needs only `len`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    pub(crate) len: usize,
    /// The position of the snapshot. The log has the updates from there to `len`.
    pub(crate) snapshot: usize,
    /// Whether the current state is not that at `len`, and so must first be replayed from the snapshot.
    pub(crate) is_stale: bool,
}

impl Progress {
    /// After some more `tokens`. The snapshot stays until the log would overflow, and then moves to
    /// `margin` tokens before the end. So decoding touches it once in `margin` tokens.
    pub(crate) fn after(self, tokens: usize, margin: usize) -> Self {
        let len = self.len + tokens;
        let snapshot = if len - self.snapshot > 2 * margin { len - margin } else { self.snapshot };
        Self { len, snapshot, is_stale: false }
    }
}

#[derive(Debug)]
pub(super) struct History {
    /// `None` while the sequence has no tokens.
    pub(super) slot: Option<usize>,
    /// Layer by layer, for each part that the cache has.
    pub(super) parts: Vec<Progress>,
    /// The least length that it can be rolled back to, other than 0.
    pub(super) floor: usize,
    /// Set while kernels write the state. It stays set if the executor panics.
    pub(super) is_being_written: bool,
}

impl History {
    pub(super) fn new(parts: usize) -> Result<Self> {
        let mut history = Self { slot: None, parts: Vec::new(), floor: 0, is_being_written: false };
        reserve(&mut history.parts, parts)?;
        history.parts.extend(repeat_n(Progress::default(), parts));
        Ok(history)
    }

    /// The tokens that every layer has.
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.len).min().unwrap_or(0)
    }

    pub(super) fn check_intact(&self) -> Result<()> {
        ensure!(
            !self.is_being_written,
            Parameter,
            "a panic left the sequence half written: free it, or truncate it to 0"
        );
        Ok(())
    }

    /// The length, or an error that names `action` if a step is under way and the layers differ.
    pub(super) fn len_between_steps(&self, action: &str) -> Result<usize> {
        self.check_intact()?;
        let (len, longest) =
            (self.len(), self.parts.iter().map(|part| part.len).max().unwrap_or(0));
        ensure!(
            len == longest,
            Shape,
            "{action} needs equal layers, but they have from {len} to {longest} tokens"
        );
        Ok(len)
    }
}
