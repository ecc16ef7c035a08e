//! Where things lie in a *slot*, which is the memory of one sequence. Each layer has:
//!
//! ```text
//! current    [heads][key_dim][value_dim]       the state after the last token
//! snapshot   the same, if there is a margin    the state at an earlier position
//! log        [heads][2 * margin][entry]        the updates since then, as a ring buffer by position
//! inputs     [taps - 1 + margin][channels]     the convolution's last inputs, as a ring buffer too
//! ```
//!
//! An entry of the log is a token's normalised key, its decay, and its `d`.

use std::ops::Range;

use tilewise_dtypes::internal::element_count;
use tilewise_dtypes::{Result, ensure};
use tilewise_simd::MAX_LANES;
use tilewise_strided::{MatMut, Placement, RawMut};

use super::Pool;
use super::StateConfig;

/// All sizes and offsets are in `f32`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotLayout {
    pub(super) config: StateConfig,
    pub(super) decays_per_token: usize,
    pub(super) entry_len: usize,
    pub(super) state_len: usize,
    /// The starts of the snapshot, the log and the inputs within a layer.
    starts: [usize; 3],
    layer_len: usize,
    pub(super) slot_bytes: usize,
}

impl SlotLayout {
    pub(super) fn new(config: StateConfig) -> Result<Self> {
        let StateConfig { layers, heads, key_dim, value_dim, channels, taps, margin, .. } = config;
        ensure!(layers > 0, Parameter, "layers is 0, but a cache needs at least 1");
        ensure!(taps > 0, Parameter, "taps is 0, but a convolution needs at least 1");
        ensure!(
            heads > 0 || channels > 0,
            Parameter,
            "heads and channels are both 0, so the cache would hold nothing"
        );
        // Each of the four parts is at most a sixteenth of what fits, so their sum cannot overflow.
        let padded = |factors: &[usize]| {
            let len = element_count("a state", factors)?;
            element_count("a state", &[len, 16]).map(|_| len.next_multiple_of(MAX_LANES))
        };
        let decays_per_token = if config.decays_by_channel { key_dim } else { key_dim.min(1) };
        let entry_len = key_dim.saturating_add(decays_per_token).saturating_add(value_dim);
        let state = padded(&[heads, key_dim, value_dim])?;
        let log_start = if margin > 0 { 2 * state } else { state };
        let inputs_start = log_start + padded(&[2, margin, heads, entry_len])?;
        let layer_len = inputs_start + padded(&[(taps - 1).saturating_add(margin), channels])?;
        let slot_bytes =
            element_count("a sequence's state", &[layers, layer_len, size_of::<f32>()])?;
        let (state_len, starts) = (heads * key_dim * value_dim, [state, log_start, inputs_start]);
        Ok(Self { config, decays_per_token, entry_len, state_len, starts, layer_len, slot_bytes })
    }

    pub(super) fn current(&self, layer: usize) -> usize {
        layer * self.layer_len
    }

    /// With no margin, it is the current state.
    pub(super) fn snapshot(&self, layer: usize) -> usize {
        self.current(layer) + if self.config.margin > 0 { self.starts[0] } else { 0 }
    }

    /// The cache has a margin.
    pub(super) fn entry(&self, layer: usize, head: usize, position: usize) -> usize {
        let capacity = 2 * self.config.margin;
        self.current(layer)
            + self.starts[1]
            + (head * capacity + position % capacity) * self.entry_len
    }

    pub(super) fn inputs(&self, layer: usize) -> Placement {
        let StateConfig { channels, taps, margin, .. } = self.config;
        Placement {
            offset: self.current(layer) + self.starts[2],
            shape: [taps - 1 + margin, channels],
            strides: [channels, 1],
        }
    }
}

/// One layer of a cache, as the tasks of a call share it.
#[derive(Clone, Copy)]
pub(crate) struct CachedLayer<'a> {
    pub(super) layout: &'a SlotLayout,
    pub(super) pool: &'a Pool,
    pub(super) layer: usize,
}

impl<'a> CachedLayer<'a> {
    pub(crate) fn margin(&self) -> usize {
        self.layout.config.margin
    }

    pub(crate) fn slot(&self, slot: usize) -> RawMut<'a> {
        // SAFETY: a `CachedLayer` exists only while `StateCache::step` borrows the cache exclusively,
        // and is asked only for the slots that `reserve` has given that step's sequences alone.
        unsafe { self.pool.memory(slot).shared::<f32>() }
    }

    /// Some columns of a head's current state, and of its snapshot, with its log. With a margin,
    /// they must be all the columns.
    ///
    /// # Safety
    ///
    /// Nothing else touches those columns while the results live.
    pub(crate) unsafe fn head<'s>(
        &'s self,
        slot: &'s RawMut<'s>,
        head: usize,
        columns: Range<usize>,
    ) -> (MatMut<'s>, MatMut<'s>, Log<'s>) {
        let StateConfig { key_dim, value_dim, margin, .. } = self.layout.config;
        let state = |start: usize, rows: usize| {
            let offset = start + head * key_dim * value_dim + columns.start;
            // SAFETY: nothing else touches these columns, by this method's safety condition. If the
            // snapshot is the current state, it is taken with no rows.
            unsafe {
                slot.matrix(Placement {
                    offset,
                    shape: [rows, columns.len()],
                    strides: [value_dim, 1],
                })
            }
        };
        let current = state(self.layout.current(self.layer), key_dim);
        let snapshot =
            state(self.layout.snapshot(self.layer), if margin > 0 { key_dim } else { 0 });
        let entries = if margin == 0 {
            &mut []
        } else {
            assert!(columns.len() == value_dim, "the columns of a head share the keys in its log");
            // SAFETY: the assertion shows that the caller has the whole head to itself.
            unsafe {
                slot.line(
                    self.layout.entry(self.layer, head, 0),
                    2 * margin * self.layout.entry_len,
                )
            }
        };
        (current, snapshot, Log { entries, layout: self.layout })
    }

    /// Some channels of the ring buffer of the convolution's inputs.
    ///
    /// # Safety
    ///
    /// Nothing else touches those channels while the result lives.
    pub(crate) unsafe fn inputs<'s>(
        &self,
        slot: &'s RawMut<'s>,
        channels: Range<usize>,
    ) -> MatMut<'s> {
        let all = self.layout.inputs(self.layer);
        // SAFETY: nothing else touches these channels, by this method's safety condition.
        unsafe { slot.matrix(all.part(0..all.shape[0], channels)) }
    }
}

/// The log of one head.
pub(crate) struct Log<'a> {
    /// As `[2 * margin][entry]`.
    entries: &'a mut [f32],
    layout: &'a SlotLayout,
}

impl Log<'_> {
    pub(crate) fn decays_per_token(&self) -> usize {
        self.layout.decays_per_token
    }

    /// `decays` has one for each channel, even if they are all the same.
    pub(crate) fn write(&mut self, position: usize, key: &[f32], decays: &[f32], delta: &[f32]) {
        let start = self.start_of(position);
        let mut rest = &mut self.entries[start..];
        for part in [key, &decays[..self.layout.decays_per_token], delta] {
            rest.split_off_mut(..part.len()).expect("an entry has the room").copy_from_slice(part);
        }
    }

    /// The key, the decays and the `d` of a position.
    pub(crate) fn read(&self, position: usize) -> [&[f32]; 3] {
        let entry = &self.entries[self.start_of(position)..][..self.layout.entry_len];
        let (key, rest) = entry.split_at(self.layout.config.key_dim);
        let (decays, delta) = rest.split_at(self.layout.decays_per_token);
        [key, decays, delta]
    }

    fn start_of(&self, position: usize) -> usize {
        position % (2 * self.layout.config.margin) * self.layout.entry_len
    }
}
