//! The paged cache.

use std::fmt;
use std::ops::Range;

use tilewise_dtypes::internal::same_shape;
use tilewise_dtypes::{Float, Result, View, ViewMut, ensure};
use tilewise_strided::{Buffer, Placement, Raw, RawMut};

use crate::layers::Layers;
use crate::page::{Half, PAGE_TOKENS, PageLayout, by_page};
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::slots::{SequenceId, Slots};
use crate::table::Table;
use crate::{CacheConfig, Window};

/// The keys and values of many sequences, in pages of 64 tokens.
///
/// A call that fails leaves the cache as it was. Every call that takes a [`SequenceId`] fails with
/// [`StaleHandle`](crate::ErrorKind::StaleHandle) if the handle was freed or belongs to another cache.
pub struct KvCache {
    pub(crate) layers: Layers,
    pub(crate) layout: PageLayout,
    pub(crate) pool: Pool,
    sequences: Slots,
    scratch: Buffer,
}

impl KvCache {
    /// An empty cache.
    ///
    /// # Errors
    ///
    /// If there are no layers, or the size of a page overflows.
    pub fn new(config: CacheConfig) -> Result<Self> {
        Self::of_layers(config, Layers::new(config.layers, None)?)
    }

    /// An empty cache with a window, or none, for each layer, as Gemma and gpt-oss need. In every
    /// sequence, a layer with a window frees the pages behind it at the start of each step.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and unless there are as many `windows` as layers.
    pub fn with_layer_windows(config: CacheConfig, windows: &[Option<Window>]) -> Result<Self> {
        Self::of_layers(config, Layers::new(config.layers, Some(windows))?)
    }

    fn of_layers(config: CacheConfig, layers: Layers) -> Result<Self> {
        let layout = PageLayout::new(config, layers.per_page)?;
        let pool = Pool::new(layout.page_bytes, config.capacity_bytes);
        let scratch = Buffer::zeroed(layout.write_scratch() * size_of::<f32>())?;
        Ok(Self { layers, layout, pool, sequences: Slots::default(), scratch })
    }

    /// Starts a sequence that keeps all of its tokens, in the layers that have no window.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create(&mut self) -> Result<SequenceId> {
        self.sequences.insert(|_| Sequence::new(&self.layers, None))
    }

    /// Starts a sequence that frees the pages behind `window` at the start of each step. A layer
    /// with a window of its own takes the narrower of the two, and the greater margin.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create_windowed(&mut self, window: Window) -> Result<SequenceId> {
        self.sequences.insert(|_| Sequence::new(&self.layers, Some(window)))
    }

    /// Starts a sequence with the same tokens and window. The two share pages until one writes.
    ///
    /// # Errors
    ///
    /// In the middle of a step, when the layers have different lengths.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.sequences.insert(|sequences| sequences.get(sequence)?.fork(&mut self.pool))
    }

    /// Ends a sequence. Its pages are kept for reuse.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.truncate(sequence, 0)?;
        self.sequences.remove(sequence)
    }

    /// Rolls every layer back to `len` tokens, and gives up any reserved room.
    ///
    /// # Errors
    ///
    /// If the sequence is shorter, or if the window of a query at `len` would reach a dropped key.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        self.sequences.get_mut(sequence)?.truncate(len, &mut self.pool)
    }

    /// Makes room in all layers for each sequence to gain its number of tokens: for all, or for none.
    ///
    /// Appends within that room neither allocate nor find the cache full, unless a fork intervenes.
    /// Room for any tokens begins a step, so a windowed sequence frees the pages behind its window.
    ///
    /// # Errors
    ///
    /// If the cache is full, or a sequence is named twice.
    pub fn reserve(&mut self, steps: &[(SequenceId, usize)]) -> Result<()> {
        // Count what the two passes below will add, free and copy, so that they cannot fail.
        let trial = self.pool.start_trial();
        let mut added = 0_usize;
        let mut freed = 0;
        for (i, &(id, tokens)) in steps.iter().enumerate() {
            let sequence = self.sequences.get_mut(id)?;
            ensure!(
                sequence.joins(trial),
                Parameter,
                "steps names one sequence twice, again at {i}"
            );
            let growth = sequence.growth(tokens);
            for table in &mut sequence.tables {
                added = added.saturating_add(table.prepare(growth)?);
                freed += table.behind(growth).filter(|&page| self.pool.try_leaving(page)).count();
            }
        }
        for &(id, tokens) in steps {
            let sequence = self.sequences.get(id)?;
            let growth = sequence.growth(tokens);
            let written = sequence.tables.iter().filter_map(|table| table.written(growth));
            // The last owner of a page keeps it, and the others take copies.
            let copies = written.filter(|&page| !self.pool.try_leaving(page)).count();
            added = added.saturating_add(copies);
        }
        self.pool.provide(added.saturating_sub(freed))?;

        for pass in [Table::drop_behind, Table::grow] {
            for &(id, tokens) in steps {
                let sequence = self.sequences.get_mut(id)?;
                let growth = sequence.growth(tokens);
                sequence.tables.iter_mut().for_each(|table| pass(table, growth, &mut self.pool));
            }
        }
        Ok(())
    }

    /// Adds tokens to one layer. `keys` is `[tokens, kv_heads, head_dim]` and `values` is
    /// `[tokens, kv_heads, value_dim]`.
    ///
    /// The first layer to append reserves room for all, so only it can find the cache full.
    ///
    /// # Errors
    ///
    /// If the cache is full, or the layer or a shape is wrong.
    pub fn append<K: Float, V: Float>(
        &mut self,
        sequence: SequenceId,
        layer: usize,
        keys: View<'_, K>,
        values: View<'_, V>,
    ) -> Result<()> {
        self.append_raw(sequence, layer, &Raw::new(keys), &Raw::new(values))
    }

    fn append_raw(
        &mut self,
        id: SequenceId,
        layer: usize,
        keys: &Raw<'_>,
        values: &Raw<'_>,
    ) -> Result<()> {
        let sequence = self.sequences.get(id)?;
        let home = self.layers.home(layer)?;
        let start = sequence.kept(layer, home).end;
        let tokens = self.tokens_in(keys.shape(), values.shape())?;
        self.reserve(&[(id, start - sequence.len() + tokens)])?;
        let sequence = self.sequences.get_mut(id)?;
        // Heads with no elements may be any number.
        let stored = if self.layout.page_bytes == 0 { 0 } else { tokens };
        for (page, first, part) in by_page(start..start + stored) {
            let page = self.pool.bytes_mut(sequence.tables[home.table].page(page));
            for head in 0..self.layout.config.kv_heads {
                for (half, tensor) in [(Half::Keys, keys), (Half::Values, values)] {
                    let strides = tensor.layout.strides();
                    let rows = tensor.matrix(Placement {
                        offset: part.start * strides[0] + head * strides[1],
                        shape: [part.len(), self.layout.dim(half)],
                        strides: [strides[0], strides[2]],
                    });
                    self.layout.write(
                        &mut page[self.layout.record(home, head)],
                        half,
                        first,
                        rows,
                        self.scratch.as_mut_slice(),
                    );
                }
            }
        }
        sequence.advance(layer, tokens);
        Ok(())
    }

    /// Copies one layer's tokens from `start` into plain rows, shaped as for [`append`](Self::append).
    ///
    /// # Errors
    ///
    /// If a token is dropped or past the end, or the layer or a shape is wrong.
    pub fn export<K: Float, V: Float>(
        &self,
        sequence: SequenceId,
        layer: usize,
        start: usize,
        keys: ViewMut<'_, K>,
        values: ViewMut<'_, V>,
    ) -> Result<()> {
        self.export_raw(
            self.sequence(sequence)?,
            layer,
            start,
            [RawMut::new(keys), RawMut::new(values)],
        )
    }

    fn export_raw(
        &self,
        sequence: &Sequence,
        layer: usize,
        start: usize,
        mut tensors: [RawMut<'_>; 2],
    ) -> Result<()> {
        let home = self.layers.home(layer)?;
        let kept = sequence.kept(layer, home);
        let tokens =
            start..start.saturating_add(self.tokens_in(tensors[0].shape(), tensors[1].shape())?);
        ensure!(
            tokens.end <= kept.end,
            Index,
            "tokens {tokens:?} are asked for, but the layer has {}",
            kept.end
        );
        ensure!(
            start >= kept.start,
            DroppedKeys,
            "start is {start}, but keys before {} are dropped",
            kept.start
        );
        if tensors.iter().all(|tensor| tensor.layout().count() == 0) {
            return Ok(());
        }
        for (page, first, part) in by_page(tokens) {
            let page = self.pool.bytes(sequence.tables[home.table].page(page));
            for head in 0..self.layout.config.kv_heads {
                for (half, tensor) in [Half::Keys, Half::Values].into_iter().zip(&mut tensors) {
                    let layout = *tensor.layout();
                    let strides = layout.strides();
                    let rows = tensor.own_matrix(Placement {
                        offset: part.start * strides[0] + head * strides[1],
                        shape: [part.len(), self.layout.dim(half)],
                        strides: [strides[0], strides[2]],
                    });
                    self.layout.read(&page[self.layout.record(home, head)], half, first, rows);
                }
            }
        }
        Ok(())
    }

    fn tokens_in(&self, keys: &[usize], values: &[usize]) -> Result<usize> {
        let config = &self.layout.config;
        let tokens = keys.first().copied().unwrap_or(0);
        same_shape("keys", keys, &[tokens, config.kv_heads, config.head_dim])?;
        same_shape("values", values, &[tokens, config.kv_heads, config.value_dim])?;
        Ok(tokens)
    }

    /// The positions that every layer holds. The end is the sequence's length, and the start is 0
    /// until a window drops a page.
    ///
    /// # Errors
    ///
    /// If the handle is stale.
    pub fn positions(&self, sequence: SequenceId) -> Result<Range<usize>> {
        self.sequence(sequence).map(Sequence::positions)
    }

    /// The tokens in a page. Memory is taken, shared and freed a page at a time.
    pub fn page_tokens(&self) -> usize {
        PAGE_TOKENS
    }

    /// The bytes in a page. It spans all the layers, unless they differ in their windows.
    pub fn page_bytes(&self) -> usize {
        self.layout.page_bytes
    }

    /// The bytes in pages that sequences hold or have reserved. A shared page counts once.
    pub fn used_bytes(&self) -> usize {
        self.pool.used() * self.page_bytes()
    }

    /// [`used_bytes`](Self::used_bytes), plus the pages kept for reuse.
    pub fn allocated_bytes(&self) -> usize {
        self.pool.allocated() * self.page_bytes()
    }

    /// Returns the pages kept for reuse to the allocator.
    pub fn shrink_to_fit(&mut self) {
        self.pool.free_spare();
    }

    pub(crate) fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        self.sequences.get(id)
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("config", &self.layout.config)
            .field("used_bytes", &self.used_bytes())
            .finish_non_exhaustive()
    }
}
