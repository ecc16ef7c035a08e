//! The two loops over one tile of outputs: along rows, and down columns.
//!
//! Each large array has a function of its own, so that no call has more than 32 KiB of them on
//! the stack.

use std::mem::MaybeUninit;
use std::ops::Range;

use tilewise_dtypes::Element;
use tilewise_dtypes::internal::bytes;
use tilewise_strided::{MatMut, MatRef, Placement, copy};
use tilewise_tile::Fetching;

use crate::accumulators::{Accumulator, Indices, Rows, SIDE_BY_SIDE};
use crate::plan::{Plan, ROW_CHUNK, STREAM_ROWS, TOTALS_BYTES};

/// An input of up to this size may lie in the second-level cache.
const CACHED_BYTES: usize = 2 << 20;
/// In a larger input, rows of this many elements repay fetching ahead.
const DISTANT_ROW: usize = 1024;
/// An input of this size is taken to come from memory, where reading side by side pays.
const UNCACHED_BYTES: usize = 16 << 20;

/// Takes the position of some outputs within their tile, and their totals.
pub(crate) type Emit<'a, T> = &'a dyn Fn(usize, &[T]);

pub(crate) fn tile_totals<A: Accumulator>(
    plan: &Plan,
    data: &[A::Input],
    tile: usize,
    chunks: Range<usize>,
    emit: Emit<'_, A::Total>,
) {
    let ([start, ..], outputs) = plan.tile(tile);
    let across = plan.kept.inner().strides[0];
    let [along, step, _] = plan.reduced.inner().strides;
    let tile = Tile::<A> { plan, data, start, outputs, across, along, step, chunks, emit };
    match (plan.streaming, if plan.streaming { across == 1 } else { along == 1 }) {
        (false, true) if tile.suits_side_by_side() => tile.along_rows_side_by_side(),
        (false, true) => tile.along_rows(None),
        (false, false) => with_buffer(&|buffer| tile.along_rows(Some(buffer))),
        (true, false) => {
            with_buffer(&|buffer| tile.down_columns::<{ ROW_CHUNK / STREAM_ROWS }>(Some(buffer)))
        }
        (true, true) => {
            if const { size_of::<A::Total>() <= 4 } {
                tile.down_columns::<{ TOTALS_BYTES / 4 }>(None)
            } else if const { size_of::<A::Total>() <= 8 } {
                tile.down_columns::<{ TOTALS_BYTES / 8 }>(None)
            } else {
                tile.down_columns::<{ TOTALS_BYTES / 16 }>(None)
            }
        }
    }
}

struct Tile<'a, A: Accumulator> {
    plan: &'a Plan,
    data: &'a [A::Input],
    start: usize,
    outputs: usize,
    /// The strides between outputs, between the elements of one, and between their indices.
    across: usize,
    along: usize,
    step: usize,
    chunks: Range<usize>,
    emit: Emit<'a, A::Total>,
}

impl<A: Accumulator> Tile<'_, A> {
    /// Takes `WIDTH` columns at a time through all the rows.
    #[inline(never)]
    fn down_columns<const WIDTH: usize>(&self, mut buffer: Option<&mut [A::Input]>) {
        let Self { plan, data, start, outputs, across, along, step, .. } = *self;
        // Filling all the room would show in a small reduction.
        let mut room = [const { MaybeUninit::uninit() }; WIDTH];
        for first_output in (0..outputs).step_by(WIDTH) {
            let totals = &mut room[..WIDTH.min(outputs - first_output)];
            totals.fill(MaybeUninit::new(A::IDENTITY));
            // SAFETY: every element was just written.
            let totals = unsafe { totals.assume_init_mut() };
            for (offset, first, count) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let from = &data[start + first_output * across + offset..];
                let rows = gathered(from, [count, totals.len()], [along, across], &mut buffer);
                A::columns(rows, Indices { first, step }, totals);
            }
            (self.emit)(first_output, totals);
        }
    }

    /// Rows that are one chunk each go to the kernel together. Longer ones are read one at a time,
    /// so that memory is read in order.
    #[inline(never)]
    fn along_rows(&self, mut buffer: Option<&mut [A::Input]>) {
        const BATCH: usize = 64;
        let Self { plan, data, start, outputs, across, along, step, .. } = *self;
        let distant = buffer.is_none() && size_of_val(data) > CACHED_BYTES;
        let batch = if buffer.is_none() && self.chunks.len() == 1 { BATCH } else { 1 };
        let mut totals = [A::IDENTITY; BATCH];
        for first_output in (0..outputs).step_by(batch) {
            let totals = &mut totals[..batch.min(outputs - first_output)];
            totals.fill(A::IDENTITY);
            for (offset, first, len) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let from = &data[start + first_output * across + offset..];
                let rows = gathered(from, [totals.len(), len], [across, along], &mut buffer);
                let kernel = if distant && len >= DISTANT_ROW { A::distant_rows } else { A::rows };
                kernel(rows, len, Indices { first, step }, totals);
            }
            (self.emit)(first_output, totals);
        }
    }

    fn suits_side_by_side(&self) -> bool {
        size_of_val(self.data) >= UNCACHED_BYTES
            && self.outputs > 1
            && self.plan.reduced.inner().extent >= DISTANT_ROW
            && Fetching::best().gains_from_streams()
    }

    /// Cuts the rows into a few runs, and reads one row of each side by side.
    #[inline(never)]
    fn along_rows_side_by_side(&self) {
        let Self { plan, data, start, outputs, across, step, .. } = *self;
        let run = outputs.div_ceil(SIDE_BY_SIDE);
        for first_output in 0..run {
            let count = (outputs - first_output).div_ceil(run);
            let totals = &mut [A::IDENTITY; SIDE_BY_SIDE][..count];
            for (offset, first, len) in self.chunks.clone().map(|chunk| plan.chunk(chunk)) {
                let data = &data[start + first_output * across + offset..];
                let rows = Rows { data, stride: run * across, count };
                A::rows_side_by_side(rows, len, Indices { first, step }, totals);
            }
            for (index, &total) in totals.iter().enumerate() {
                (self.emit)(first_output + index * run, &[total]);
            }
        }
    }
}

/// Lends `job` room in which to gather strided data.
#[inline(never)]
fn with_buffer<T: Element>(job: &dyn Fn(&mut [T])) {
    job(&mut [T::default(); ROW_CHUNK]);
}

/// A matrix with contiguous rows: where it lies, or copied if there is a buffer.
#[inline]
fn gathered<'a, T: Element>(
    data: &'a [T],
    shape @ [count, len]: [usize; 2],
    strides: [usize; 2],
    buffer: &'a mut Option<&mut [T]>,
) -> Rows<'a, T> {
    let Some(buffer) = buffer else { return Rows { data, stride: strides[0], count } };
    copy(
        MatRef::new(bytes(data), T::FORMAT, Placement { offset: 0, shape, strides }),
        MatMut::rows(buffer, shape, len),
    );
    Rows { data: buffer, stride: len, count }
}
