//! A region of memory that is still to be prefetched, and the order in which its cache lines are
//! taken.

use tilewise_simd::{LINE, prefetch, prefetch_l2};
use tilewise_strided::MatRef;

use super::paced::Pattern;
use crate::shape::{PANEL, UNROLL};

/// Rows of memory to prefetch.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    start: *const u8,
    /// The bytes that are left. With gaps between rows, these count whole lines.
    bytes: usize,
    /// The bytes between rows, or 0 if there are no gaps.
    stride: usize,
    row_bytes: usize,
    /// How many bytes of each of the first rows have been prefetched already.
    column: usize,
}

impl Region {
    /// Rows with gaps between them are prefetched 16 at a time, one for each iteration of a block.
    pub const ROWS: usize = PANEL / UNROLL;
    /// No memory.
    pub const EMPTY: Self =
        Self { start: std::ptr::null(), bytes: 0, stride: 0, row_bytes: 0, column: 0 };

    /// The memory of a matrix, or none if neither its rows nor its columns are contiguous.
    #[inline]
    pub fn of(matrix: MatRef<'_>) -> Self {
        let matrix = if matrix.strides()[1] == 1 { matrix } else { matrix.transposed() };
        if matrix.strides()[1] != 1 {
            return Self::EMPTY;
        }
        let start = matrix.as_ptr();
        let rows = matrix.shape()[0];
        let row_bytes = matrix.shape()[1] * matrix.format().size();
        let stride = matrix.strides()[0].wrapping_mul(matrix.format().size());
        if stride <= row_bytes {
            return Self::span(start, rows * stride);
        }
        let misaligned = start.addr() % LINE;
        let slack = if stride.is_multiple_of(LINE) { misaligned } else { LINE - 1 };
        let row_bytes = (slack + row_bytes).next_multiple_of(LINE);
        let bytes = rows.next_multiple_of(Self::ROWS) * row_bytes;
        Self { start: start.wrapping_sub(misaligned), bytes, stride, row_bytes, column: 0 }
    }

    /// The memory of a slice.
    #[inline(always)]
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self::span(bytes.as_ptr(), bytes.len())
    }

    /// Prefetches the first `rows` of a matrix's region at once, outside any tile.
    #[inline]
    pub fn prefetch_rows(&self, rows: usize) {
        let [rows, row_bytes] =
            if self.has_gaps() { [rows, self.row_bytes] } else { [1, self.bytes] };
        // The inner loop is over rows, because one row has too few cache lines to make a loop
        // worthwhile.
        for offset in (0..row_bytes).step_by(LINE) {
            for row in 0..rows {
                prefetch(self.start.wrapping_add(row.wrapping_mul(self.stride) + offset));
            }
        }
    }

    /// Prefetches at least the first `bytes` into L2, in whole lines or rows, and leaves the rest.
    #[inline(always)]
    pub(super) fn prefetch_start(&mut self, bytes: usize) {
        let [row_bytes, stride] =
            if self.has_gaps() { [self.row_bytes, self.stride] } else { [LINE; 2] };
        let left = self.bytes.saturating_sub(bytes);
        while self.bytes > left {
            (0..row_bytes)
                .step_by(LINE)
                .for_each(|offset| prefetch_l2(self.start.wrapping_add(offset)));
            (self.start, self.bytes) =
                (self.start.wrapping_add(stride), self.bytes.saturating_sub(row_bytes));
        }
    }

    /// A contiguous region.
    #[inline(always)]
    pub(crate) fn span(start: *const u8, bytes: usize) -> Self {
        Self { start, bytes, ..Self::EMPTY }
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub(super) fn has_gaps(&self) -> bool {
        self.stride != 0
    }

    /// As much memory, `distance` bytes further on.
    #[inline]
    pub(crate) fn shifted(self, distance: usize) -> Self {
        Self { start: self.start.wrapping_add(distance), ..self }
    }

    /// Takes `rate` bytes in each stream for each of `depth` rows of B, from a region with no gaps.
    /// With streams `a` and `b`, and the rows of B as digits, memory is prefetched in this order:
    ///
    /// ```text
    /// interleaved:  a0 a1 a2 a3 ... b0 b1 b2 b3 ...    each in a page of its own
    /// otherwise:    a0 b0 a1 b1 a2 b2 a3 b3 ...        together they make up one
    /// ```
    #[inline(always)]
    pub(super) fn take_bytes(
        &mut self,
        rate: usize,
        depth: usize,
        streams: usize,
        interleaves: bool,
    ) -> Pattern {
        let start = self.start;
        let stream_bytes = rate * depth;
        self.start = start.wrapping_add(stream_bytes * streams);
        self.bytes = self.bytes.saturating_sub(stream_bytes * streams);
        if interleaves {
            Pattern::even(start, stream_bytes, rate)
        } else {
            Pattern::even(start, rate, rate * streams)
        }
    }

    /// Takes a rectangle from a region with gaps, at about `rate` bytes for each row of B.
    ///
    /// ```text
    /// One stream: a row for each iteration     Several: a row for each row of B
    ///   | done | a0 a1 a2 a3 |    | gap          | done | a0 b0 |    | gap
    ///   | done | a4 a5 a6 a7 |    | gap          | done | a1 b1 |    | gap
    /// ```
    #[inline(always)]
    pub(super) fn take_rows(&mut self, rate: usize, streams: usize) -> Pattern {
        let start = self.start.wrapping_add(self.column);
        let stride = self.stride;
        if streams == 1 {
            let bytes = (rate * UNROLL).next_multiple_of(LINE).min(LINE * UNROLL);
            let bytes = bytes.min(self.row_bytes - self.column);
            self.mark_done(Self::ROWS, bytes);
            Pattern { start, per_stream: LINE, per_row: bytes / UNROLL, per_iteration: stride }
        } else {
            self.mark_done(PANEL, streams * LINE);
            Pattern::even(start, LINE, stride)
        }
    }

    /// Records that `bytes` more of each of the first `rows` are prefetched, and drops those rows
    /// from the region once they are complete.
    #[inline(always)]
    fn mark_done(&mut self, rows: usize, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(rows * bytes);
        self.column += bytes;
        if self.column >= self.row_bytes {
            self.start = self.start.wrapping_add(self.stride.wrapping_mul(rows));
            self.column = 0;
        }
    }
}
