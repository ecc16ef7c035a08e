//! Prefetching gathered rows, which are too short and too far apart for the hardware prefetcher.

use tilewise_strided::MatRef;
use tilewise_tile::Region;

/// Runs of rows that are still to be prefetched. A burst of prefetches stalls the core, so they are
/// issued a few rows at a time.
pub(in crate::kernel) struct RunPrefetcher<'a, I> {
    runs: I,
    /// What is left of a run that has been begun.
    begun: Option<MatRef<'a>>,
    rows: usize,
}

impl<'a, I: Iterator<Item = MatRef<'a>>> RunPrefetcher<'a, I> {
    /// `rows` is the total over all the `runs`.
    #[inline]
    pub(super) fn new(runs: I, rows: usize) -> Self {
        Self { runs, begun: None, rows }
    }

    /// Up to half of the rows, for the tiles to prefetch.
    #[inline]
    pub(in crate::kernel) fn take_half(&mut self) -> Option<MatRef<'a>> {
        self.take(self.rows / 2)
    }

    /// Prefetches the fraction `part / whole` of the rows that are left.
    #[inline]
    pub(in crate::kernel) fn prefetch(&mut self, [part, whole]: [usize; 2]) {
        let later = self.rows - self.rows * part / whole;
        while self.rows > later
            && let Some(run) = self.take(self.rows - later)
        {
            Region::of(run).prefetch_rows(run.shape()[0]);
        }
    }

    #[inline]
    fn take(&mut self, most: usize) -> Option<MatRef<'a>> {
        let run = self.begun.take().or_else(|| self.runs.next())?;
        let [rows, dim] = run.shape();
        let count = rows.min(most);
        self.begun = (count < rows).then(|| run.part(count..rows, 0..dim));
        self.rows -= count;
        Some(run.part(0..count, 0..dim))
    }
}
