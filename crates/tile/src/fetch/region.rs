//! Memory that is still to be fetched, and the order in which passes take it.

use tilewise_simd::LINE;
use tilewise_strided::MatRef;

use super::Fetching;
use super::cursors::Route;
use crate::shape::{PANEL, UNROLL};

/// Rows of memory to fetch.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    start: *const u8,
    /// The bytes that are left. With gaps between rows, these count whole lines.
    bytes: usize,
    /// The bytes between rows, or 0 if there are no gaps.
    stride: usize,
    row_bytes: usize,
    /// The bytes that are done in each of the first rows.
    column: usize,
}

impl Region {
    /// Rows with gaps between them are fetched this many at a time.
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

    /// So many bytes with no gaps.
    #[inline(always)]
    pub(crate) fn span(start: *const u8, bytes: usize) -> Self {
        Self { start, bytes, ..Self::EMPTY }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub(super) fn has_gaps(&self) -> bool {
        self.stride != 0
    }

    /// As much memory, `lead` bytes further on.
    #[inline]
    pub(crate) fn shifted(self, lead: usize) -> Self {
        Self { start: self.start.wrapping_add(lead), ..self }
    }

    /// Takes `pace` bytes in each stream for each of `depth` rows of B, from a region with no gaps.
    /// With streams `a` and `b`, and the rows of B as digits, memory is fetched in this order:
    ///
    /// ```text
    /// Streams:      a0 a1 a2 a3 ... b0 b1 b2 b3 ...    each in a page of its own
    /// Far, Near:    a0 b0 a1 b1 a2 b2 a3 b3 ...        together they make up one
    /// ```
    #[inline(always)]
    pub(super) fn take_bytes(
        &mut self,
        pace: usize,
        depth: usize,
        streams: usize,
        fetching: Fetching,
    ) -> Route {
        let start = self.start;
        let stream_bytes = pace * depth;
        self.start = start.wrapping_add(stream_bytes * streams);
        self.bytes = self.bytes.saturating_sub(stream_bytes * streams);
        match fetching {
            Fetching::Streams => Route::even(start, stream_bytes, pace),
            Fetching::Far | Fetching::Near => Route::even(start, pace, pace * streams),
        }
    }

    /// Takes a rectangle from a region with gaps, at about `pace` bytes for each row of B.
    ///
    /// ```text
    /// One stream: a row for each iteration     Several: a row for each row of B
    ///   | done | a0 a1 a2 a3 |    | gap          | done | a0 b0 |    | gap
    ///   | done | a4 a5 a6 a7 |    | gap          | done | a1 b1 |    | gap
    /// ```
    #[inline(always)]
    pub(super) fn take_rows(&mut self, pace: usize, streams: usize) -> Route {
        let start = self.start.wrapping_add(self.column);
        let stride = self.stride;
        if streams == 1 {
            let bytes = (pace * UNROLL).next_multiple_of(LINE).min(LINE * UNROLL);
            let bytes = bytes.min(self.row_bytes - self.column);
            self.mark_done(Self::ROWS, bytes);
            Route { start, per_stream: LINE, per_row: bytes / UNROLL, per_iteration: stride }
        } else {
            self.mark_done(PANEL, streams * LINE);
            Route::even(start, LINE, stride)
        }
    }

    /// Notes `bytes` more of each of the first `rows`, and drops those rows once they are whole.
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
