//! A worker's packed copy of its rows of A.

use std::ops::Range;

use tilewise_strided::{MatMut, MatRef, copy};
use tilewise_tile::Arithmetic;

use super::blocking::{Blocking, Task};
use super::product::Product;
use crate::work::pieces;

/// The columns of A that are packed together.
pub(super) struct Slab {
    pub(super) index: usize,
    pub(super) depth: Range<usize>,
}

/// Packs in place of [`Arithmetic::pack`]. It also takes the index of the first row, counted through
/// all the batches.
pub(super) type Packer<'a, A> = &'a (dyn Fn(MatRef<'_>, usize, &mut [A]) + Sync);

/// Slabs as `[block][row][T::DEPTH]`. With room for them all, later tasks on the same strip pack
/// nothing. Otherwise they alternate between two buffers.
pub(super) struct PackedA<'a, T: Arithmetic> {
    memory: &'a mut [T::A],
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
        Self { memory, packer, slab_depth, holds_all, origin, height: task.rows.len() }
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
        &self.memory[self.start(slab.index) + (first - slab.depth.start) * self.height..]
    }

    /// Packs some `rows` of a slab, of which the first is row `first` of the strip.
    pub(super) fn pack(&mut self, slab: usize, rows: MatRef<'_>, first: usize) {
        let [count, len] = rows.shape();
        let start = self.start(slab);
        let memory = &mut self.memory[start..];
        // The blocks of a single row lie end to end, and whole ones need no padding.
        if self.height == 1 && len.is_multiple_of(T::DEPTH) {
            return match self.packer {
                Some(pack) => pack(rows, self.origin, &mut memory[..len]),
                None => copy(rows, MatMut::row(&mut memory[..len])),
            };
        }
        let blocks = memory.chunks_exact_mut(self.height * T::DEPTH);
        for (depth, packed) in pieces(0..len, T::DEPTH).zip(blocks) {
            let rows = rows.part(0..count, depth);
            let packed = &mut packed[first * T::DEPTH..][..count * T::DEPTH];
            match self.packer {
                Some(pack) => pack(rows, self.origin + first, packed),
                None => T::pack(rows, packed),
            }
        }
    }

    #[inline]
    fn start(&self, slab: usize) -> usize {
        let buffer = if self.holds_all { slab } else { slab % 2 };
        buffer * self.slab_depth * self.height
    }
}
