//! Saving a sequence, and restoring it. `docs/saved-sequences.md` defines the format.

use std::io::{Read, Write};
use std::ops::Range;

use tilewise_dtypes::{Result, ensure};
use tilewise_strided::{FileKind, Sections};

use super::layout::SlotLayout;
use super::progress::History;
use super::{Progress, StateCache, StateConfig, StateId};

const KIND: FileKind = FileKind { name: "state", signature: *b"TILERS\r\n", latest_version: 1 };

impl StateCache {
    /// Writes a sequence out, with all that a rollback needs. Every later release can
    /// [`restore`](Self::restore) it, on any CPU. A file should be buffered.
    ///
    /// # Errors
    ///
    /// In the middle of a step, or if the writer fails. What it took by then cannot be restored.
    pub fn save(&self, sequence: StateId, mut writer: impl Write) -> Result<()> {
        self.save_to(self.sequences.get(sequence)?, &mut writer)
    }

    /// Reads a sequence that was [saved](Self::save), and not a byte more.
    ///
    /// # Errors
    ///
    /// If the reader fails, the data is cut short or damaged, the cache is full, or the cache that
    /// saved it differed in more than its capacity.
    pub fn restore(&mut self, mut reader: impl Read) -> Result<StateId> {
        self.restore_from(&mut reader)
    }

    fn save_to(&self, history: &History, writer: &mut dyn Write) -> Result<()> {
        let len = history.len_between_steps("saving")?;
        let mut sections = Sections::create(writer, KIND, 1)?;
        sections.write_numbers(shape_numbers(&self.layout.config))?;
        sections.write_numbers([len, history.floor])?;
        if let Some(slot) = history.slot.filter(|_| len > 0) {
            let per_layer = history.parts.len() / self.layout.config.layers;
            for (layer, parts) in history.parts.chunks(per_layer).enumerate() {
                sections.write_numbers([parts[0].snapshot])?;
                let mut pieces = self.layout.pieces(layer, parts[0], history.floor);
                pieces.try_for_each(|piece| {
                    sections.write(&self.pool.memory(slot).as_slice()[piece])
                })?;
            }
        }
        sections.finish()
    }

    fn restore_from(&mut self, reader: &mut dyn Read) -> Result<StateId> {
        let (parts, allocated) = (self.parts(), self.pool.allocated());
        let Self { layout, pool, sequences } = self;
        let (mut sections, _) = Sections::open(reader, KIND)?;
        let (saved, own) = (sections.read_numbers()?, shape_numbers(&layout.config));
        ensure!(
            saved == own,
            Shape,
            "the saved state has [layers, heads, key_dim, value_dim, decay_by_channel, channels, taps, margin] of {saved:?}, but the cache has {own:?}"
        );
        let ([len, floor], margin) = (sections.read_numbers()?, layout.config.margin);
        let is_possible = isize::try_from(len).is_ok() && floor <= len && len - floor <= margin;
        ensure!(
            is_possible,
            Format,
            "the saved state cannot have {len} tokens and roll back to {floor}"
        );
        let restored = sequences.insert(|_| {
            let mut history = History { floor, ..History::new(parts)? };
            if len == 0 {
                return Ok(history);
            }
            // The slot stays spare until it is complete, so a reader that fails or panics loses none.
            pool.provide(1)?;
            let memory = pool.memory_mut(pool.next_spare()).as_mut_slice();
            for (layer, parts) in history.parts.chunks_mut(parts / layout.config.layers).enumerate()
            {
                let [snapshot] = sections.read_numbers()?;
                let is_possible = snapshot <= floor && len - snapshot <= 2 * margin;
                ensure!(
                    is_possible,
                    Format,
                    "layer {layer} of the saved state cannot have a snapshot at {snapshot}"
                );
                parts.fill(Progress { len, snapshot, is_stale: margin > 0 });
                layout
                    .pieces(layer, parts[0], floor)
                    .try_for_each(|piece| sections.read(&mut memory[piece]))?;
            }
            Ok(History { slot: Some(pool.take()), ..history })
        });
        restored.inspect_err(|_| pool.shrink_to(allocated))
    }
}

fn shape_numbers(config: &StateConfig) -> [usize; 8] {
    let StateConfig {
        layers,
        heads,
        key_dim,
        value_dim,
        decays_by_channel,
        channels,
        taps,
        margin,
        ..
    } = *config;
    [layers, heads, key_dim, value_dim, decays_by_channel.into(), channels, taps, margin]
}

impl SlotLayout {
    /// The bytes of a slot that one layer saves, in order: the snapshot, the log since then, and the
    /// convolution's inputs that a rollback to `floor` would need.
    fn pieces(
        &self,
        layer: usize,
        progress: Progress,
        floor: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let (StateConfig { heads, channels, taps, .. }, Progress { len, snapshot, .. }) =
            (self.config, progress);
        let state = (snapshot > 0).then_some((self.snapshot(layer), self.state_len));
        let of_head = move |head| {
            (snapshot..len).map(move |position| (self.entry(layer, head, position), self.entry_len))
        };
        let ring = self.inputs(layer);
        let positions = floor.saturating_sub(taps - 1)..if channels > 0 { len } else { 0 };
        let inputs = positions
            .map(move |position| (ring.offset + position % ring.shape[0] * channels, channels));
        let all = state.into_iter().chain((0..heads).flat_map(of_head)).chain(inputs);
        all.map(|(start, len)| start * size_of::<f32>()..(start + len) * size_of::<f32>())
    }
}
