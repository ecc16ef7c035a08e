//! Adding tokens, on many threads.

use std::mem::take;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tilewise_dtypes::{AnyFloat, Result, View, ensure};
use tilewise_strided::{Buffer, Raw};

use super::{range, rows_of};
use crate::layers::LayerSlot;
use crate::page::{KeyBasis, KvKind, PAGE_TOKENS, PageLayout, by_page};
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::table::Growth;
use crate::{CacheConfig, KvCache, SequenceId};

/// The most pages that are written in one parallel job. Their list is on the stack.
const ROUND: usize = 64;
/// The elements that make another thread worth waking: about 4 µs.
const GRAIN: usize = 8192;
/// Keys are stored transposed, so a single token touches one cache line for each element. It then
/// costs as much as this many tokens do in a full page.
const LEAST_TOKENS: usize = 4;
/// With few tokens, a task takes enough heads to have this many rows, unless workers would be idle.
const TASK_ROWS: usize = 8;

impl KvCache {
    /// Adds tokens to one layer. `keys` is `[tokens, kv_heads, head_dim]` and `values` is
    /// `[tokens, kv_heads, value_dim]`.
    ///
    /// The first layer to append reserves pages for all layers, so only it can find the cache full.
    ///
    /// # Errors
    ///
    /// If the cache is full, the layer or a shape is wrong, a finite value is too large for the
    /// [storage](crate::Storage), or [latent](crate::CacheConfig::latent) values are not a view of
    /// the keys.
    ///
    /// # Panics
    ///
    /// If the executor does. No token is added then, though its pages may stay reserved.
    pub fn append<K: AnyFloat, V: AnyFloat>(
        &mut self,
        sequence: SequenceId,
        layer: usize,
        keys: View<'_, K>,
        values: View<'_, V>,
    ) -> Result<()> {
        let tokens = keys.shape().first().copied().unwrap_or(0);
        self.append_batch(&[(sequence, tokens)], layer, keys, values)
    }

    /// Adds each step's number of tokens to its sequence: to all, or to none. The tensors are as for
    /// [`append`](Self::append), with the sequences end to end.
    ///
    /// # Errors
    ///
    /// As [`append`](Self::append), and if a sequence is named twice.
    pub fn append_batch<K: AnyFloat, V: AnyFloat>(
        &mut self,
        steps: &[(SequenceId, usize)],
        layer: usize,
        keys: View<'_, K>,
        values: View<'_, V>,
    ) -> Result<()> {
        self.append_raw(steps, layer, &[Raw::new(keys), Raw::new(values)])
    }

    fn append_raw(
        &mut self,
        steps: &[(SequenceId, usize)],
        layer: usize,
        tensors: &[Raw<'_>; 2],
    ) -> Result<()> {
        let slot = self.layers.slot(layer)?;
        Self::check_tensors(&self.layers.layout(slot).config, steps, tensors)?;
        let growth = |sequence: &Sequence, tokens: usize| {
            let ahead = sequence.kept(slot).end - sequence.len();
            Growth { len: sequence.len(), tokens: tokens.saturating_add(ahead) }
        };
        // Pages are reserved before the values are checked. A broadcast view may claim any length,
        // and a full cache refuses it without reading it.
        let reservation = self.prepare_reservation(steps, &growth)?;
        // A separate range check of a long input would add a third to the time. So if the append
        // can be undone, whole pages are written first, and are checked while they are still in L1.
        let storage = self.layers.config.storage;
        let checks_pages = reservation.is_reversible
            && tensors[0].shape()[0] >= steps.len() * PAGE_TOKENS
            && tensors.iter().any(|tensor| range::can_exceed(storage, tensor));
        if !checks_pages {
            range::check(storage, tensors).inspect_err(|_| reservation.cancel(&mut self.pool))?;
        }
        self.commit_reservation(reservation, steps, &growth)?;
        let is_suspect = checks_pages.then(AtomicBool::default);
        self.write(steps, slot, tensors, is_suspect.as_ref())?;
        if is_suspect.is_some_and(AtomicBool::into_inner) {
            range::check(storage, tensors)
                .inspect_err(|_| self.undo_reservation(reservation, steps))?;
        }
        for &(id, tokens) in steps {
            self.sequences.get_mut(id)?.advance(slot, tokens);
        }
        Ok(())
    }

    /// Stores the tokens beyond the end of each sequence. If there is a flag `is_suspect`, it is set
    /// for a page that may have overflowed.
    fn write(
        &mut self,
        steps: &[(SequenceId, usize)],
        slot: LayerSlot,
        tensors: &[Raw<'_>; 2],
        is_suspect: Option<&AtomicBool>,
    ) -> Result<()> {
        let Self { layers, pool, sequences, .. } = self;
        let layout = layers.layout(slot);
        let pieces = std::array::from_fn(|_| Piece::default());
        let mut writer = Writer { layout, pool, slot, tensors, is_suspect, pieces, len: 0 };
        let mut first_row = 0;
        for &(id, tokens) in steps {
            let sequence = sequences.get(id)?;
            let start = sequence.kept(slot).end;
            for (page, first, part) in by_page(start..start + tokens) {
                let page = sequence.tables[slot.table].page(page);
                let rows = first_row + part.start..first_row + part.end;
                writer.push(Piece { page, first, rows, basis: sequence.basis, ..Piece::default() });
            }
            first_row += tokens;
        }
        writer.flush();
        Ok(())
    }

    fn check_tensors(
        config: &CacheConfig,
        steps: &[(SequenceId, usize)],
        [keys, values]: &[Raw<'_>; 2],
    ) -> Result<()> {
        let tokens = Self::tokens_in(config, keys.shape(), values.shape())?;
        let total = steps.iter().map(|step| step.1).fold(0, usize::saturating_add);
        ensure!(total == tokens, Shape, "steps has {total} tokens in all, but keys has {tokens}");
        let mut axes = values.layout.axes().zip(keys.layout.strides());
        let is_prefix = values.bytes.as_ptr() == keys.bytes.as_ptr()
            && values.format == keys.format
            && axes.all(|((len, stride), &of_keys)| len == 1 || stride == of_keys);
        ensure!(
            !config.is_latent || is_prefix || values.layout.count() == 0,
            Strides,
            "the cache is latent, so values must be keys.narrowed(2, 0..{})",
            config.value_dim
        );
        Ok(())
    }
}

/// The tokens that go to one page. The page's memory is moved out of the pool meanwhile, so that
/// tasks can borrow several pages at once.
#[derive(Default)]
struct Piece {
    memory: Buffer,
    page: usize,
    /// The first token within the page.
    first: usize,
    /// The tokens among those of the tensors.
    rows: Range<usize>,
    basis: KeyBasis,
}

/// Collects pieces, and writes up to `ROUND` of them in each parallel job.
struct Writer<'a> {
    layout: &'a PageLayout,
    pool: &'a mut Pool,
    slot: LayerSlot,
    tensors: &'a [Raw<'a>; 2],
    is_suspect: Option<&'a AtomicBool>,
    pieces: [Piece; ROUND],
    len: usize,
}

impl Drop for Writer<'_> {
    /// Pieces are left only if the executor panicked.
    fn drop(&mut self) {
        self.return_memory();
    }
}

impl Writer<'_> {
    fn push(&mut self, piece: Piece) {
        self.pieces[self.len] =
            Piece { memory: take(self.pool.pages.memory_mut(piece.page)), ..piece };
        self.len += 1;
        if self.len == ROUND {
            self.flush();
        }
    }

    fn flush(&mut self) {
        // With a head size of 0 there is nothing to write, and the number of heads is unbounded.
        if self.layout.page_bytes > 0 {
            self.write_in_parallel();
        }
        self.return_memory();
    }

    fn return_memory(&mut self) {
        for piece in &mut self.pieces[..take(&mut self.len)] {
            *self.pool.pages.memory_mut(piece.page) = take(&mut piece.memory);
        }
    }

    fn write_in_parallel(&mut self) {
        let Self { layout, slot, tensors, is_suspect, len, .. } = *self;
        let pieces = &mut self.pieces[..len];
        let PageLayout { config, record_bytes, .. } = *layout;
        let tokens = pieces.iter().map(|piece| piece.rows.len().max(LEAST_TOKENS)).sum::<usize>();
        let rows = tokens * config.kv_heads;
        let workers = tilewise_tasks::workers(rows * (config.head_dim + config.value_dim), GRAIN);
        let task_rows = TASK_ROWS.min((len * config.kv_heads).div_ceil(workers)).max(1);
        let heads_per_task = |piece: &Piece| task_rows.div_ceil(piece.rows.len());
        let count =
            pieces.iter().map(|piece| config.kv_heads.div_ceil(heads_per_task(piece))).sum();

        let tasks = pieces.iter_mut().flat_map(|piece| {
            let heads = heads_per_task(piece);
            let Piece { ref mut memory, first, ref rows, basis, .. } = *piece;
            let records = &mut memory.as_mut_slice()[layout.records(slot, 0..config.kv_heads)];
            let tasks = records.chunks_mut(heads.saturating_mul(record_bytes)).enumerate();
            tasks.map(move |(task, records)| (records, task * heads, first, rows, basis))
        });
        tilewise_tasks::for_each_of(workers, count, tasks, &|task| {
            let (records, first_head, first, rows, basis) = task;
            for (head, record) in (first_head..).zip(records.chunks_exact_mut(record_bytes)) {
                for (kind, tensor) in [KvKind::Keys, KvKind::Values].into_iter().zip(tensors) {
                    let rows = tensor.matrix(rows_of(&tensor.layout, rows.clone(), head));
                    layout.write(record, (kind, basis), first, rows);
                    if let Some(flag) = is_suspect
                        && layout.may_have_overflowed(record, kind)
                    {
                        flag.store(true, Relaxed);
                    }
                }
            }
        });
    }
}
