//! The cache of recurrent states.

mod config;
mod layout;
mod progress;
mod saved;

use std::fmt;

pub use config::StateConfig;
use layout::SlotLayout;
pub(crate) use layout::{CachedLayer, Log};
use progress::History;
pub(crate) use progress::{Part, Progress};
use tilewise_dtypes::internal::same_shape;
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::{Handles, Slots};

use crate::state::Sequence;

/// A slot holds the state of one sequence and its forks, for all layers.
type Pool = Slots<Writers>;

/// The owners of a slot that are about to write, while [`StateCache::reserve`] counts them.
#[derive(Debug, Default)]
struct Writers(usize);

/// A handle to one sequence of a [`StateCache`]. It is never valid again once freed, nor in another cache.
///
/// It converts to and from a `u64`, which means nothing to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(u64);

impl From<StateId> for u64 {
    fn from(id: StateId) -> Self {
        id.0
    }
}

impl From<u64> for StateId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

/// The recurrent states of many sequences. Kernels advance them through [`State::cached`](crate::State::cached).
///
/// A *step* takes the same tokens through the convolution and the attention of every layer. A call
/// that fails leaves the cache as it was. Every call that takes a [`StateId`] fails with
/// [`StaleHandle`](crate::ErrorKind::StaleHandle) if the handle was freed or belongs to another cache.
pub struct StateCache {
    layout: SlotLayout,
    pool: Pool,
    sequences: Handles<History>,
}

impl StateCache {
    /// An empty cache.
    ///
    /// # Errors
    ///
    /// If there are no layers, they hold nothing, or the size of a state overflows.
    pub fn new(config: StateConfig) -> Result<Self> {
        let layout = SlotLayout::new(config)?;
        Ok(Self {
            layout,
            pool: Pool::new("states", layout.slot_bytes, config.capacity_bytes),
            sequences: Handles::default(),
        })
    }

    /// Starts a sequence from a state of zeros. It takes no memory until its first token.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create(&mut self) -> Result<StateId> {
        let parts = self.parts();
        self.sequences.insert(|_| History::new(parts))
    }

    /// Starts a sequence with the same tokens. The two share their memory until one takes more.
    ///
    /// # Errors
    ///
    /// In the middle of a step, when the layers have different lengths.
    pub fn fork(&mut self, sequence: StateId) -> Result<StateId> {
        self.sequences.insert(|sequences| {
            let parent = sequences.get(sequence)?;
            parent.len_between_steps("a fork")?;
            let mut parts = History::new(parent.parts.len())?.parts;
            parts.copy_from_slice(&parent.parts);
            parent.slot.inspect(|&slot| self.pool.share(slot));
            Ok(History { parts, ..*parent })
        })
    }

    /// Ends a sequence. Its memory is kept for reuse.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn free(&mut self, sequence: StateId) -> Result<()> {
        self.sequences.remove(sequence)?.slot.inspect(|&slot| self.pool.release(slot));
        Ok(())
    }

    /// Rolls every layer back to `len` tokens. Later results have the very bits of never having gone
    /// further. It copies nothing: the next step replays the log from a snapshot.
    ///
    /// # Errors
    ///
    /// If the sequence is shorter, or if `len` is neither 0 nor within the
    /// [margin](StateConfig::margin) of the greatest length that the sequence has had since it was empty.
    pub fn truncate(&mut self, sequence: StateId, len: usize) -> Result<()> {
        let history = self.sequences.get_mut(sequence)?;
        if len == 0 {
            history.slot.take().inspect(|&slot| self.pool.release(slot));
            history.parts.fill(Progress::default());
            (history.floor, history.is_being_written) = (0, false);
            return Ok(());
        }
        history.check_intact()?;
        let (held, floor) = (history.len(), history.floor);
        ensure!(len <= held, Index, "len is {len}, but the sequence has {held} tokens");
        ensure!(
            len >= floor,
            DroppedKeys,
            "len is {len}, but the margin allows no rollback to fewer than {floor} tokens"
        );
        for part in history.parts.iter_mut().filter(|part| part.len > len) {
            (part.len, part.is_stale) = (len, true);
        }
        Ok(())
    }

    /// The tokens that every layer has taken.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn len(&self, sequence: StateId) -> Result<usize> {
        self.sequences.get(sequence).map(History::len)
    }

    /// The least length other than 0 that [`truncate`](Self::truncate) accepts.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn least_len(&self, sequence: StateId) -> Result<usize> {
        Ok(self.sequences.get(sequence)?.floor)
    }

    /// Gives memory of its own to each sequence that is to gain tokens: to all of them, or to none.
    /// Their step then neither allocates a state nor finds the cache full, unless a fork intervenes.
    ///
    /// # Errors
    ///
    /// If the cache is full, or a sequence is named twice.
    pub fn reserve(&mut self, steps: &[(StateId, usize)]) -> Result<()> {
        self.check_steps(steps)?;
        let growing = steps.iter().filter(|&&(_, tokens)| tokens > 0).map(|&(id, _)| id);
        let slots = growing.clone().filter_map(|id| Some(self.sequences.get(id).ok()?.slot));
        let needed = slots.clone().filter(|&slot| {
            // Of a slot's owners, the last one to write keeps it, and the others need copies.
            slot.is_none_or(|slot| {
                self.pool[slot].0 += 1;
                self.pool[slot].0 < self.pool.owners(slot)
            })
        });
        let needed = needed.count();
        slots.flatten().for_each(|slot| self.pool[slot] = Writers(0));
        self.pool.provide(needed)?;
        for id in growing {
            let history = self.sequences.get_mut(id)?;
            history.slot = Some(match history.slot {
                None => self.pool.take(),
                Some(slot) if self.pool.owners(slot) > 1 => self.pool.unshare(slot),
                Some(slot) => slot,
            });
        }
        Ok(())
    }

    /// The memory that one sequence takes, for all layers, whatever its length.
    pub fn sequence_bytes(&self) -> usize {
        self.layout.slot_bytes
    }

    /// How many more sequences the capacity allows to have memory of their own.
    pub fn free_sequences(&self) -> usize {
        self.pool.free()
    }

    /// The bytes that sequences hold. What forks share counts once.
    pub fn used_bytes(&self) -> usize {
        self.pool.used() * self.sequence_bytes()
    }

    /// [`used_bytes`](Self::used_bytes), plus the memory that is kept for reuse.
    pub fn allocated_bytes(&self) -> usize {
        self.pool.allocated() * self.sequence_bytes()
    }

    /// Frees the memory that is kept for reuse.
    pub fn shrink_to_fit(&mut self) {
        self.pool.shrink_to(0);
    }

    /// What the cache was made with.
    pub fn config(&self) -> StateConfig {
        self.layout.config
    }

    /// Has `job` advance one part of one layer, whose state the call expects to have this shape.
    pub(crate) fn step(
        &mut self,
        layer: usize,
        (part, shape): (Part, &[usize]),
        steps: &[(StateId, usize)],
        sequences: &mut [Sequence],
        job: &mut dyn FnMut(CachedLayer<'_>, &[Sequence]),
    ) -> Result<()> {
        let index = self.index_of(layer, part, shape)?;
        self.reserve(steps)?;
        for (&(id, tokens), sequence) in steps.iter().zip(&mut *sequences) {
            let history = self.sequences.get_mut(id)?;
            (sequence.slot, sequence.progress) = (history.slot.unwrap_or(0), history.parts[index]);
            history.is_being_written = tokens > 0;
        }
        job(CachedLayer { layout: &self.layout, pool: &self.pool, layer }, sequences);
        let margin = self.layout.config.margin;
        for &(id, tokens) in steps.iter().filter(|&&(_, tokens)| tokens > 0) {
            let history = self.sequences.get_mut(id)?;
            history.parts[index] = history.parts[index].after(tokens, margin);
            history.floor = history.floor.max(history.parts[index].len.saturating_sub(margin));
            history.is_being_written = false;
        }
        Ok(())
    }

    /// Where a part's progress is among a sequence's, if the cache has such a part.
    fn index_of(&self, layer: usize, part: Part, shape: &[usize]) -> Result<usize> {
        let StateConfig { layers, heads, key_dim, value_dim, channels, taps, .. } =
            self.layout.config;
        ensure!(layer < layers, Index, "layer is {layer}, but the cache has {layers} layers");
        let first = layer * self.parts() / layers;
        let Part::Attention { decays_by_channel } = part else {
            ensure!(channels > 0, Parameter, "the cache has no convolution");
            same_shape("the convolution's state", shape, &[taps - 1, channels])?;
            return Ok(first + usize::from(heads > 0));
        };
        ensure!(heads > 0, Parameter, "the cache has no heads");
        same_shape("the attention's state", shape, &[heads, key_dim, value_dim])?;
        ensure!(
            !decays_by_channel || self.layout.config.decays_by_channel,
            Parameter,
            "log_decay has a decay for each channel, but the cache was made without decay_by_channel"
        );
        Ok(first)
    }

    fn parts(&self) -> usize {
        let StateConfig { layers, heads, channels, .. } = self.layout.config;
        layers.saturating_mul(usize::from(heads > 0) + usize::from(channels > 0))
    }

    /// Checks that the sequences are live, intact and distinct. Their flag marks those already seen.
    fn check_steps(&mut self, steps: &[(StateId, usize)]) -> Result<()> {
        for &(id, tokens) in steps {
            let history = self.sequences.get(id)?;
            history.check_intact()?;
            let longest = history.floor.saturating_add(self.layout.config.margin);
            ensure!(
                isize::try_from(longest.saturating_add(tokens)).is_ok(),
                Overflow,
                "{tokens} more tokens are too many"
            );
        }
        let mut mark = |id: StateId, mark: bool| {
            self.sequences
                .get_mut(id)
                .is_ok_and(|history| std::mem::replace(&mut history.is_being_written, mark))
        };
        let twice = steps.iter().position(|&(id, _)| mark(id, true));
        steps.iter().for_each(|&(id, _)| _ = mark(id, false));
        ensure!(
            twice.is_none(),
            Parameter,
            "steps names one sequence twice, again at {}",
            twice.unwrap_or(0)
        );
        Ok(())
    }
}

impl fmt::Debug for StateCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StateCache")
            .field("config", &self.layout.config)
            .field("used_bytes", &self.used_bytes())
            .finish_non_exhaustive()
    }
}
