//! The packed copy of a task's rows of A.

use std::ops::Range;

use tilewise_strided::{MatMut, MatRef, copy};
use tilewise_tile::Arithmetic;

use super::blocking::{Blocking, Task};
use super::product::Product;
use crate::work::{GRAIN, pieces};

/// The columns of A that are packed together.
pub(super) struct Slab {
    pub(super) index: usize,
    pub(super) depth: Range<usize>,
}

/// Packs in place of [`Arithmetic::pack`]. It also takes the index of the first row, counted through
/// all the batches.
pub(super) type Packer<'a, A> = &'a (dyn Fn(MatRef<'_>, usize, &mut [A]) + Sync);

enum Memory<'a, A> {
    Own(&'a mut [A]),
    /// Packed beforehand, by [`pack_for_all`].
    Shared(&'a [A]),
}

/// Slabs as `[block][row][T::DEPTH]`. With room for them all, later tasks on the same strip pack
/// nothing. Otherwise they alternate between two buffers.
pub(super) struct PackedA<'a, T: Arithmetic> {
    memory: Memory<'a, T::A>,
    packer: Option<Packer<'a, T::A>>,
    slab_depth: usize,
    pub(super) holds_all: bool,
    /// The strip's first row, counted through all the batches.
    origin: usize,
    height: usize,
}

impl<'a, T: Arithmetic> PackedA<'a, T> {
    /// The 32-bit words of memory that it takes.
    pub(super) fn words(blocking: &Blocking) -> usize {
        blocking.slabs * blocking.slab_blocks * blocking.rows * (T::DEPTH * size_of::<T::A>() / 4)
    }

    pub(super) fn new(
        blocking: &Blocking,
        product: &Product<'_>,
        task: &Task,
        packer: Option<Packer<'a, T::A>>,
        memory: &'a mut [T::A],
    ) -> Self {
        let slab_depth = blocking.slab_blocks * T::DEPTH;
        let holds_all = blocking.slabs * slab_depth >= product.k;
        let origin = task.batch * product.m + task.rows.start;
        let memory = Memory::Own(memory);
        Self { memory, packer, slab_depth, holds_all, origin, height: task.rows.len() }
    }

    /// The task's strip is at the start of `memory`.
    pub(super) fn shared(blocking: &Blocking, task: &Task, memory: &'a [T::A]) -> Self {
        Self {
            memory: Memory::Shared(memory),
            packer: None,
            slab_depth: blocking.slab_blocks * T::DEPTH,
            holds_all: true,
            origin: 0,
            height: task.rows.len(),
        }
    }

    /// The slabs of `k` columns. With no columns there is an empty one.
    #[inline]
    pub(super) fn slabs(&self, k: usize) -> impl Iterator<Item = Slab> + use<T> {
        let depth = self.slab_depth;
        let starts = (0..k.max(1)).step_by(depth).enumerate();
        starts.map(move |(index, start)| Slab { index, depth: start..k.min(start + depth) })
    }

    /// The columns of `a` from `start` that make a slab.
    #[inline]
    pub(super) fn slab_of<'m>(&self, a: MatRef<'m>, start: usize) -> MatRef<'m> {
        let [rows, k] = a.shape();
        a.part(0..rows, start..k.min(start + self.slab_depth))
    }

    /// The block of `slab` that starts at A's column `first`.
    #[inline]
    pub(super) fn block(&self, slab: &Slab, first: usize) -> &[T::A] {
        let memory = match &self.memory {
            Memory::Own(memory) => memory,
            Memory::Shared(memory) => *memory,
        };
        &memory[self.start(slab.index) + (first - slab.depth.start) * self.height..]
    }

    /// Packs some `rows` of a slab, of which the first is row `first` of the strip.
    pub(super) fn pack(&mut self, slab: usize, rows: MatRef<'_>, first: usize) {
        let start = self.start(slab);
        if let Memory::Own(memory) = &mut self.memory {
            let place = Place { origin: self.origin, height: self.height, first };
            pack::<T>(self.packer, rows, place, &mut memory[start..]);
        }
    }

    #[inline]
    fn start(&self, slab: usize) -> usize {
        let buffer = if self.holds_all { slab } else { slab % 2 };
        buffer * self.slab_depth * self.height
    }
}

/// Where some rows are: their strip's first row among all the batches, its height, and their own
/// first row within it.
struct Place {
    origin: usize,
    height: usize,
    first: usize,
}

#[inline]
fn pack<T: Arithmetic>(
    packer: Option<Packer<'_, T::A>>,
    rows: MatRef<'_>,
    Place { origin, height, first }: Place,
    memory: &mut [T::A],
) {
    let [count, len] = rows.shape();
    // The blocks of a single row lie end to end, and whole ones need no padding.
    if height == 1 && len.is_multiple_of(T::DEPTH) {
        return match packer {
            Some(pack) => pack(rows, origin, &mut memory[..len]),
            None => copy(rows, MatMut::row(&mut memory[..len])),
        };
    }
    for (depth, packed) in pieces(0..len, T::DEPTH).zip(memory.chunks_exact_mut(height * T::DEPTH))
    {
        let rows = rows.part(0..count, depth);
        let packed = &mut packed[first * T::DEPTH..][..count * T::DEPTH];
        match packer {
            Some(pack) => pack(rows, origin + first, packed),
            None => T::pack(rows, packed),
        }
    }
}

/// Packs every strip of A into `memory`, each in a part of `strip_len` elements.
pub(super) fn pack_for_all<T: Arithmetic>(
    blocking: &Blocking,
    product: &Product<'_>,
    packer: Option<Packer<'_, T::A>>,
    memory: &mut [T::A],
    strip_len: usize,
) {
    let Product { batches, m, k, .. } = *product;
    let depth = (GRAIN / 4).div_ceil(blocking.rows).next_multiple_of(T::DEPTH);
    let count = batches * blocking.strips * k.div_ceil(depth);
    let workers = tilewise_tasks::workers(memory.len(), GRAIN / 4).min(blocking.workers);
    let tasks = memory.chunks_mut(strip_len).enumerate().flat_map(|(strip, memory)| {
        let first = strip % blocking.strips * blocking.rows;
        let rows = first..m.min(first + blocking.rows);
        let parts = pieces(0..k, depth).zip(memory.chunks_mut(rows.len() * depth));
        parts.map(move |(columns, memory)| (strip / blocking.strips, rows.clone(), columns, memory))
    });
    tilewise_tasks::for_each_of(workers, count, tasks, &|(batch, rows, columns, memory)| {
        let a = product.strip_of_a(batch, &rows).part(0..rows.len(), columns);
        let place = Place { origin: batch * m + rows.start, height: rows.len(), first: 0 };
        pack::<T>(packer, a, place, memory);
    });
}
