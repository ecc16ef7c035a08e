//! Packing the rows of A: all of them at once, or one task's strip.

use std::ops::Range;

use tilewise_simd::{LINE, prefetch_bytes};
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::Product;

use super::plan::{PackedSize, Task, TaskPlan};
use super::problem::Problem;
use crate::work::Batches;

/// Where the rows of A come from. `T` is a micro-kernel's packed row.
#[derive(Clone, Copy)]
pub(super) enum SourceOfA<'a, T> {
    Unpacked(Unpacked<'a>),
    /// Rows that are packed already, as `[block][row]`, and their number.
    Packed(&'a [T], usize),
}

impl<'a, T: Copy> SourceOfA<'a, T> {
    #[inline]
    pub(super) fn size(&self, blocks: usize) -> PackedSize {
        let (rows, is_packed_already) = match *self {
            Self::Unpacked(Unpacked { a, .. }) => (a.shape().iter().rev().skip(1).product(), false),
            Self::Packed(_, rows) => (rows, true),
        };
        PackedSize { rows, blocks, bytes: size_of::<T>(), is_packed_already }
    }
}

impl<'a, T> From<&'a Raw<'a>> for SourceOfA<'a, T> {
    fn from(a: &'a Raw<'a>) -> Self {
        Self::Unpacked(Unpacked { a, scales: &[] })
    }
}

/// The caller's rows, with a scale for each if they are to be rounded to `i16`.
#[derive(Clone, Copy)]
pub(super) struct Unpacked<'a> {
    pub(super) a: &'a Raw<'a>,
    pub(super) scales: &'a [f32],
}

impl<'a> Unpacked<'a> {
    /// The longest prefix of some rows that lies within one matrix of the batch.
    #[inline]
    fn adjacent_rows(self, Range { start, end }: Range<usize>) -> MatRef<'a> {
        let [.., height, k] = *self.a.shape() else { unreachable!("A is a matrix") };
        let [matrix, first] =
            if start < height { [0, start] } else { [start / height, start % height] };
        let whole = self.a.matrix(Placement::matrix_of(&self.a.layout, matrix));
        whole.part(first..height.min(first + end - start), 0..k)
    }

    /// Packs some rows and columns as [`Product::pack_a`] does, across the matrices of a batch.
    #[inline]
    fn pack<P: Product>(
        self,
        product: P,
        part: [Range<usize>; 2],
        out: &mut [P::PackedA],
        stride: usize,
    ) {
        let [rows, depth] = part;
        let mut row = rows.start;
        while row < rows.end {
            let matrix = self.adjacent_rows(row..rows.end);
            let (count, scales) = (matrix.shape()[0], self.scales.get(row..).unwrap_or_default());
            let out = &mut out[row - rows.start..];
            product.pack_a(matrix.part(0..count, depth.clone()), scales, out, stride);
            row += count;
        }
    }

    /// Fills `packed` with all the `rows` of A, as `[block][row]`, on every thread.
    pub(super) fn pack_all<P: Product>(self, product: P, rows: usize, packed: &mut [P::PackedA]) {
        /// Packing an element, and perhaps rounding it, takes about as long as copying this many.
        const COST: usize = 4;
        let (depth, k) = (P::BLOCKING.depth, self.a.shape()[self.a.shape().len() - 1]);
        let batches = Batches::new(packed.len(), COST * depth);
        if batches.workers == 1 && !packed.is_empty() {
            return self.pack(product, [0..rows, 0..k], packed, rows);
        }
        batches.fill(packed, &|mut index, mut packed| {
            while !packed.is_empty() {
                let (column, row) = (index / rows * depth, index % rows);
                let count = packed.len().min(rows - row);
                self.pack(
                    product,
                    [row..row + count, column..k.min(column + depth)],
                    packed,
                    count,
                );
                (index, packed) = (index + count, &mut packed[count..]);
            }
        });
    }
}

/// One task's rows of A, packed as `[block][row]`.
pub(super) struct PackedStrip<'a, P: Product> {
    product: P,
    problem: &'a Problem<'a>,
    source: SourceOfA<'a, P::PackedA>,
    /// The worker's own copy. There is none if the rows are read from the source.
    own: Option<&'a mut [P::PackedA]>,
    rows: Range<usize>,
    /// The columns of A that are multiplied by all the task's panels before the next ones.
    pub(super) slab_depth: usize,
    /// Whether `own` holds every slab. If not, it is a double buffer of two slabs.
    pub(super) is_kept: bool,
}

impl<'a, P: Product> PackedStrip<'a, P> {
    /// The packed rows that a worker needs for its own copy.
    #[inline]
    pub(super) fn own_len(problem: &Problem<'_>, plan: &TaskPlan) -> usize {
        match (plan.shares_a && problem.sources.is_none(), plan.keeps_a) {
            (true, _) => 0,
            (false, true) => plan.rows.saturating_mul(problem.k.div_ceil(P::BLOCKING.depth)),
            (false, false) => 2 * P::BLOCKING.slab_size.max(plan.rows),
        }
    }

    #[inline]
    pub(super) fn new(
        product: P,
        problem: &'a Problem<'a>,
        source: SourceOfA<'a, P::PackedA>,
        task: &Task,
        own: &'a mut [P::PackedA],
    ) -> Self {
        let (height, blocks) = (task.rows.len(), problem.k.div_ceil(P::BLOCKING.depth));
        let most = P::BLOCKING.slab_size;
        let slab_blocks = if height * blocks <= most { blocks } else { most / height };
        let is_borrowed = matches!(source, SourceOfA::Packed(..)) && problem.sources.is_none();
        Self {
            product,
            problem,
            source,
            is_kept: is_borrowed || height * blocks <= own.len(),
            own: (!is_borrowed).then_some(own),
            rows: task.rows.clone(),
            slab_depth: slab_blocks.max(1) * P::BLOCKING.depth,
        }
    }

    /// The rows before packing, if they are one matrix.
    #[inline]
    pub(super) fn unpacked(&self) -> Option<MatRef<'a>> {
        let (SourceOfA::Unpacked(a), None) = (self.source, self.problem.sources) else {
            return None;
        };
        Some(a.adjacent_rows(self.rows.clone())).filter(|rows| rows.shape()[0] == self.rows.len())
    }

    /// The block that starts at this column. If there is one row, later blocks follow it.
    #[inline]
    pub(super) fn block(&self, column: usize) -> &[P::PackedA] {
        match (&self.own, self.source) {
            (None, SourceOfA::Packed(all, rows)) => {
                &all[column / P::BLOCKING.depth * rows + self.rows.start..]
            }
            (own, _) => &own.as_deref().unwrap_or_default()[self.own_start(column)..],
        }
    }

    /// Whether this is a single row whose blocks lie end to end.
    #[inline]
    pub(super) fn is_one_row(&self) -> bool {
        self.rows.len() == 1
            && (self.own.is_some() || matches!(self.source, SourceOfA::Packed(_, 1)))
    }

    /// Packs some of the strip's `rows`, for one slab or for all of a strip that is kept.
    pub(super) fn pack(&mut self, rows: Range<usize>, depth: Range<usize>) {
        let (start, height) = (self.own_start(depth.start) + rows.start, self.rows.len());
        let Some(own) = self.own.as_mut().filter(|_| !depth.is_empty()) else { return };
        let (own, rows) =
            (&mut own[start..], self.rows.start + rows.start..self.rows.start + rows.end);
        match (self.source, self.problem.sources) {
            (SourceOfA::Unpacked(a), None) => a.pack(self.product, [rows, depth], own, height),
            (SourceOfA::Unpacked(a), Some(sources)) => {
                for (index, &row) in sources[rows].iter().enumerate() {
                    a.pack(self.product, [row..row + 1, depth.clone()], &mut own[index..], height);
                }
            }
            (SourceOfA::Packed(all, all_rows), _) => {
                let blocks = depth.start / P::BLOCKING.depth..depth.end.div_ceil(P::BLOCKING.depth);
                for (block, own) in blocks.zip(own.chunks_mut(height)) {
                    for (own, row) in own.iter_mut().zip(rows.clone()) {
                        let packed = &all[block * all_rows + self.problem.source(row)];
                        // The rows are scattered, so each prefetches its own next block.
                        let next = std::ptr::from_ref(packed).wrapping_add(all_rows);
                        prefetch_bytes(next, size_of_val(packed) + LINE);
                        *own = *packed;
                    }
                }
            }
        }
    }

    #[inline]
    fn own_start(&self, column: usize) -> usize {
        let column = if self.is_kept { column } else { column % (2 * self.slab_depth) };
        column / P::BLOCKING.depth * self.rows.len()
    }
}
