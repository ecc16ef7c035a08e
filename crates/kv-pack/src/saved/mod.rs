//! Saving a sequence, and restoring it. `docs/saved-sequences.md` defines the format.

mod header;

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use header::{check_shape, layer_numbers, shape_numbers, span_numbers, span_of};
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::{Buffer, FileKind, Sections};

use crate::layers::Layers;
use crate::page::{KeyBasis, KvKind, PAGE_TOKENS, PageLayout, by_page};
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::{KvCache, SequenceId};

const KIND: FileKind = FileKind { name: "sequence", signature: *b"TILEKV\r\n", latest_version: 3 };

impl KvCache {
    /// Writes a sequence out, bit for bit, with its position and its window. Every later release can
    /// [`restore`](Self::restore) it, on any CPU. Writes are large, so a file needs no buffer.
    ///
    /// # Errors
    ///
    /// In the middle of a step, or if the writer fails. What it took by then cannot be restored.
    pub fn save(&self, sequence: SequenceId, mut writer: impl Write) -> Result<()> {
        self.save_to(self.sequences.get(sequence)?, &mut writer)
    }

    /// Reads a sequence that was [saved](Self::save), and not a byte more. It shares no page.
    ///
    /// # Errors
    ///
    /// If the reader fails, the data is cut short or damaged, the cache is full, or the cache that
    /// saved it differed in more than its capacity.
    pub fn restore(&mut self, mut reader: impl Read) -> Result<SequenceId> {
        self.restore_from(&mut reader)
    }

    fn save_to(&self, sequence: &Sequence, writer: &mut dyn Write) -> Result<()> {
        let Self { layers, pool, .. } = self;
        let len = sequence.len_between_steps("saving")?;
        let mut run = run_buffer(layers, len)?;
        // The oldest version that can hold the sequence, so that older releases read all that they can.
        let is_rotated =
            !layers.tables[0].layout.rotated_elements(KvKind::Keys, sequence.basis).is_empty();
        let version = if layers.have_one_shape() { 1 + u64::from(is_rotated) } else { 3 };
        let mut sections = Sections::create(writer, KIND, version)?;
        sections.write_numbers(shape_numbers(&layers.config))?;
        for layer in 0..if version == 3 { layers.config.layers } else { 0 } {
            sections.write_numbers(layer_numbers(layers, layer))?;
        }
        sections.write_numbers(span_numbers(len, sequence.window))?;
        for slot in layers.all_slots() {
            sections.write_numbers(span_numbers(
                sequence.kept(slot).start,
                layers.tables[slot.table].window,
            ))?;
        }
        for slot in layers.all_slots() {
            let layout = layers.layout(slot);
            for (page, _, tokens) in by_page(sequence.kept(slot)) {
                let page = pool.bytes(sequence.tables[slot.table].page(page));
                let run = &mut run.as_mut_slice()[..run_bytes(layout, tokens.len())];
                for (head, packed) in heads_of(run, layout, tokens.len()) {
                    layout.pack(&page[layout.record(slot, head)], 0..tokens.len(), packed);
                }
                sections.write(run)?;
            }
        }
        sections.finish()
    }

    fn restore_from(&mut self, reader: &mut dyn Read) -> Result<SequenceId> {
        let Self { layers, pool, sequences, .. } = self;
        let (mut sections, version) = Sections::open(reader, KIND)?;
        check_shape(sections.read_numbers()?, &layers.config)?;
        ensure!(
            (version == 3) != layers.have_one_shape(),
            Shape,
            "only one of the saved sequence and the cache has layers that differ in shape"
        );
        for layer in 0..if version == 3 { layers.config.layers } else { 0 } {
            let (saved, own) = (sections.read_numbers()?, layer_numbers(layers, layer));
            ensure!(
                saved == own,
                Shape,
                "layer {layer} was saved with [holds keys, kv_heads, head_dim, value_dim] of {saved:?}, but the cache has {own:?}"
            );
        }
        let (len, window) = span_of(sections.read_numbers()?);
        let mut restorer = Restorer { sections, layers, len };
        sequences.insert(|_| {
            pool.with_new_owner(|pool, owner| {
                let allocated = pool.pages.allocated();
                let mut sequence = Sequence::new(layers, window, owner)?;
                if version == 1 && len > 0 {
                    sequence.basis = KeyBasis::Plain;
                }
                // The reader is the caller's code, and may panic.
                let outcome = catch_unwind(AssertUnwindSafe(|| restorer.fill(&mut sequence, pool)));
                if !matches!(outcome, Ok(Ok(()))) {
                    sequence.truncate(0, pool);
                    pool.pages.shrink_to(allocated);
                }
                outcome.unwrap_or_else(|panic| resume_unwind(panic)).map(|()| sequence)
            })
        })
    }
}

struct Restorer<'a> {
    sections: Sections<&'a mut dyn Read>,
    layers: &'a Layers,
    len: usize,
}

impl Restorer<'_> {
    fn fill(&mut self, sequence: &mut Sequence, pool: &mut Pool) -> Result<()> {
        let Self { layers, len, .. } = *self;
        self.read_layers(sequence)?;
        let pages =
            sequence.tables.iter().map(|table| (len - table.first_kept()).div_ceil(PAGE_TOKENS));
        pool.pages.check_capacity(pages.fold(0, usize::saturating_add))?;
        sequence.set_len(len);

        let mut run = run_buffer(layers, len)?;
        for slot in layers.all_slots() {
            let layout = layers.layout(slot);
            for (page, _, tokens) in by_page(sequence.kept(slot)) {
                let run = &mut run.as_mut_slice()[..run_bytes(layout, tokens.len())];
                self.sections.read(run)?;
                // Pages are taken as their data arrives, so a header alone cannot claim memory.
                let page = sequence.tables[slot.table].page_or_new(page, pool)?;
                let page = pool.pages.memory_mut(page).as_mut_slice();
                for (head, packed) in heads_of(run, layout, tokens.len()) {
                    layout.unpack(&mut page[layout.record(slot, head)], 0..tokens.len(), packed);
                }
            }
        }
        Ok(())
    }

    /// Checks each layer's window, and starts its table at its first kept token.
    fn read_layers(&mut self, sequence: &mut Sequence) -> Result<()> {
        ensure!(isize::try_from(self.len).is_ok(), Format, "the saved sequence is impossibly long");
        for layer in 0..self.layers.config.layers {
            let Some(slot) = self.layers.find(layer) else { continue };
            let (first_kept, window) = span_of(self.sections.read_numbers()?);
            let own = self.layers.tables[slot.table].window;
            ensure!(
                window == own,
                Parameter,
                "layer {layer} was saved with the window {window:?}, but the cache's is {own:?}"
            );
            let table = &mut sequence.tables[slot.table];
            if slot.within == 0 {
                table.start_at(first_kept / PAGE_TOKENS);
            }
            ensure!(
                first_kept == table.first_kept() && first_kept <= table.reach(self.len),
                Format,
                "layer {layer} of the saved sequence cannot start at {first_kept}"
            );
        }
        Ok(())
    }
}

/// The size of one layer's packed tokens, as `[heads][tokens]`.
fn run_bytes(layout: &PageLayout, tokens: usize) -> usize {
    layout.token_bytes * tokens * layout.config.kv_heads
}

fn run_buffer(layers: &Layers, len: usize) -> Result<Buffer> {
    let sizes = layers.tables.iter().map(|table| run_bytes(&table.layout, len.min(PAGE_TOKENS)));
    Buffer::zeroed(sizes.fold(0, usize::max))
}

fn heads_of<'a>(
    run: &'a mut [u8],
    layout: &PageLayout,
    tokens: usize,
) -> impl Iterator<Item = (usize, &'a mut [u8])> {
    run.chunks_exact_mut((tokens * layout.token_bytes).max(1)).enumerate()
}
