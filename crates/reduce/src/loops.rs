//! The two loops over one tile of outputs: along rows, and down columns.
//!
//! Each large array has a function of its own, so that no call has more than 32 KiB of them on
//! the stack.

use std::mem::MaybeUninit;
use std::ops::Range;

use tilewise_dtypes::internal::bytes_mut;
use tilewise_simd::{Cpu, LINE};
use tilewise_strided::{MatMut, MatRef, Placement, copy};

use crate::accumulators::{Access, INTERLEAVED_ROWS, Indices, Operation, Rows};
use crate::plan::{LoopPlan, ROW_CHUNK, STREAM_ROWS, TOTALS_BYTES};

/// An input of up to this size may lie in L2.
const CACHED_BYTES: usize = 2 << 20;
/// In a larger input, software prefetching pays for rows of at least this many elements.
const WORTH_PREFETCHING: usize = 1024;
/// An input of this size is assumed to come from memory, where reading several rows at once pays.
const UNCACHED_BYTES: usize = 16 << 20;

/// From this many rows, aligned loads save more than the two extra calls cost.
const ALIGN_FROM_ROWS: usize = 128;

/// Takes the position of some outputs within their tile, and their totals.
pub(crate) type Emit<'a, T> = &'a dyn Fn(usize, &[T]);

pub(crate) fn tile_totals<T: Copy>(
    operation: &Operation<T>,
    plan: &LoopPlan,
    data: &[u8],
    tile: usize,
    chunks: Range<usize>,
    emit: Emit<'_, T>,
) {
    let ([start, ..], outputs) = plan.tile(tile);
    let across = plan.kept.inner().strides[0];
    let [along, index_stride, _] = plan.reduced.inner().strides;
    let tile = OutputTile {
        operation,
        plan,
        data,
        start,
        outputs,
        across,
        along,
        index_stride,
        chunks,
        emit,
    };
    match (plan.streaming, plan.is_in_place()) {
        (false, true) if tile.suits_interleaving() => tile.along_rows_interleaved(),
        (false, true) => tile.along_rows(None),
        (false, false) => with_buffer(&|buffer| tile.along_rows(Some(buffer))),
        (true, false) => {
            with_buffer(&|buffer| tile.down_columns::<{ ROW_CHUNK / STREAM_ROWS }>(Some(buffer)))
        }
        (true, true) => {
            if const { size_of::<T>() <= 4 } {
                tile.down_columns::<{ TOTALS_BYTES / 4 }>(None)
            } else if const { size_of::<T>() <= 8 } {
                tile.down_columns::<{ TOTALS_BYTES / 8 }>(None)
            } else {
                tile.down_columns::<{ TOTALS_BYTES / 16 }>(None)
            }
        }
    }
}

struct OutputTile<'a, T> {
    operation: &'a Operation<T>,
    plan: &'a LoopPlan,
    data: &'a [u8],
    start: usize,
    outputs: usize,
    /// The strides between outputs, between the elements of one, and between their indices.
    across: usize,
    along: usize,
    index_stride: usize,
    chunks: Range<usize>,
    emit: Emit<'a, T>,
}

impl<T: Copy> OutputTile<'_, T> {
    /// Takes `WIDTH` columns at a time through all the rows.
    #[inline(never)]
    fn down_columns<const WIDTH: usize>(&self, mut buffer: Option<&mut [u8]>) {
        let Self { plan, start, outputs, across, along, index_stride, .. } = *self;
        // Initialising all 32 KiB would be a noticeable part of a small reduction.
        let mut scratch = [const { MaybeUninit::uninit() }; WIDTH];
        for first_output in (0..outputs).step_by(WIDTH) {
            let totals = &mut scratch[..WIDTH.min(outputs - first_output)];
            totals.fill(MaybeUninit::new(self.operation.identity));
            // SAFETY: every element was just written.
            let totals = unsafe { totals.assume_init_mut() };
            for (offset, first, count) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let from = self.bytes_from(start + first_output * across + offset);
                let rows = self.gathered(from, [count, totals.len()], [along, across], &mut buffer);
                self.add_columns(rows, Indices { first, index_stride }, totals);
            }
            (self.emit)(first_output, totals);
        }
    }

    /// Rows without gaps can be cut anew at any column, which only rotates the columns. An exact
    /// reduction cuts them at a cache line, so that no load straddles two.
    #[inline]
    fn add_columns(&self, rows: Rows<'_, u8>, indices: Indices, totals: &mut [T]) {
        let Operation { format, is_exact, columns, .. } = *self.operation;
        let (row_bytes, head_bytes) =
            (totals.len() * format.size(), rows.data.as_ptr().addr().wrapping_neg() % LINE);
        let can_align = is_exact && rows.stride == totals.len() && row_bytes.is_multiple_of(LINE);
        if !can_align || head_bytes == 0 || rows.count < ALIGN_FROM_ROWS {
            return columns(rows, indices, totals);
        }
        let (data, count, head) =
            (&rows.data[head_bytes..], rows.count - 1, head_bytes / format.size());
        columns(Rows::one(rows.data), indices, &mut totals[..head]);
        columns(Rows::one(&data[count * row_bytes..]), indices, &mut totals[head..]);
        totals.rotate_left(head);
        columns(Rows { data, count, ..rows }, indices, totals);
        totals.rotate_right(head);
    }

    /// Rows that are one chunk each go to the kernel together. Longer ones are read one at a time,
    /// so that memory is read in order.
    #[inline(never)]
    fn along_rows(&self, mut buffer: Option<&mut [u8]>) {
        const BATCH: usize = 64;
        let Self { plan, data, start, outputs, across, along, index_stride, .. } = *self;
        let is_uncached = buffer.is_none() && size_of_val(data) > CACHED_BYTES;
        let batch = if buffer.is_none() && self.chunks.len() == 1 { BATCH } else { 1 };
        let mut totals = [self.operation.identity; BATCH];
        for first_output in (0..outputs).step_by(batch) {
            let totals = &mut totals[..batch.min(outputs - first_output)];
            totals.fill(self.operation.identity);
            for (offset, first, len) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let from = self.bytes_from(start + first_output * across + offset);
                let rows = self.gathered(from, [totals.len(), len], [across, along], &mut buffer);
                let is_prefetched = is_uncached && len >= WORTH_PREFETCHING;
                let access = if is_prefetched { Access::Prefetched } else { Access::Sequential };
                (self.operation.rows)(
                    Rows { access, ..rows },
                    len,
                    Indices { first, index_stride },
                    totals,
                );
            }
            (self.emit)(first_output, totals);
        }
    }

    fn suits_interleaving(&self) -> bool {
        size_of_val(self.data) >= UNCACHED_BYTES
            && self.outputs > 1
            && self.plan.reduced.inner().extent >= WORTH_PREFETCHING
            && Cpu::current().core.prefers_several_streams()
    }

    /// Cuts the rows into four runs, and reads one row of each run at a time, interleaved. That
    /// keeps four memory streams open.
    #[inline(never)]
    fn along_rows_interleaved(&self) {
        let Self { plan, start, outputs, across, index_stride, .. } = *self;
        let run = outputs.div_ceil(INTERLEAVED_ROWS);
        for first_output in 0..run {
            let count = (outputs - first_output).div_ceil(run);
            let totals = &mut [self.operation.identity; INTERLEAVED_ROWS][..count];
            for (offset, first, len) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let data = self.bytes_from(start + first_output * across + offset);
                let rows = Rows { data, stride: run * across, count, access: Access::Interleaved };
                (self.operation.rows)(rows, len, Indices { first, index_stride }, totals);
            }
            for (index, &total) in totals.iter().enumerate() {
                (self.emit)(first_output + index * run, &[total]);
            }
        }
    }

    #[inline]
    fn bytes_from(&self, element: usize) -> &[u8] {
        &self.data[element * self.operation.format.size()..]
    }

    /// A matrix with contiguous rows: in place, or copied if there is a buffer.
    #[inline]
    fn gathered<'a>(
        &self,
        data: &'a [u8],
        shape: [usize; 2],
        strides: [usize; 2],
        buffer: &'a mut Option<&mut [u8]>,
    ) -> Rows<'a, u8> {
        let (format, [count, len], access) = (self.operation.format, shape, Access::Sequential);
        let Some(buffer) = buffer else { return Rows { data, stride: strides[0], count, access } };
        let placement = |strides| Placement { offset: 0, shape, strides };
        let to = MatMut::new(buffer, format, placement([len, 1]));
        copy(MatRef::new(data, format, placement(strides)), to);
        Rows { data: buffer, stride: len, count, access }
    }
}

/// Lends `job` memory in which to gather a chunk of any type.
#[inline(never)]
fn with_buffer(job: &dyn Fn(&mut [u8])) {
    job(bytes_mut(&mut [0_i32; ROW_CHUNK]));
}
