//! Asking for memory before it is needed.

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Starts loading the line at `address` into the nearest cache. Any address is allowed.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    // Stable Rust has no prefetch for other targets.
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Like [`prefetch`], but stops at the second level, so that a resident panel is not evicted.
#[inline(always)]
pub(crate) fn prefetch_outer(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Memory that the next block of work reads, fetched a share at a time while this block computes.
///
/// A core holds only about ten misses at once, so a burst of prefetches stalls it like loads do.
#[derive(Clone, Copy, Debug)]
pub struct Lookahead {
    next: *const u8,
    runs: usize,
    run_bytes: usize,
    stride: usize,
    runs_per_turn: usize,
}

impl Lookahead {
    /// Nothing to fetch.
    pub const NONE: Self =
        Self { next: std::ptr::null(), runs: 0, run_bytes: 0, stride: 0, runs_per_turn: 0 };

    /// `runs` stretches of `run_bytes`, `stride` bytes apart, to be fetched over `turns` turns.
    #[inline]
    pub fn new(
        start: *const u8,
        runs: usize,
        run_bytes: usize,
        stride: usize,
        turns: usize,
    ) -> Self {
        // A 32-bit division is three times as fast, and the figure is only a hint.
        let runs_per_turn =
            if turns <= 1 { runs } else { (runs as u32).div_ceil((turns as u32).max(1)) as usize };
        Self { next: start, runs, run_bytes, stride, runs_per_turn }
    }

    /// Takes one turn's share, for an inner loop to fetch as it goes, if it is contiguous.
    /// Otherwise the share is fetched here.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<(*const u8, usize)> {
        if self.stride != self.run_bytes {
            self.fetch();
            return None;
        }
        let (start, runs) = self.advance();
        (runs > 0).then_some((start, runs * self.run_bytes))
    }

    /// Fetches one turn's share.
    #[inline(always)]
    pub fn fetch(&mut self) {
        let (mut run, mut runs) = self.advance();
        while runs > 0 {
            let (mut line, end) =
                (run.wrapping_sub(run.addr() % LINE), run.wrapping_add(self.run_bytes));
            loop {
                prefetch_outer(line);
                line = line.wrapping_add(LINE);
                if line >= end {
                    break;
                }
            }
            (run, runs) = (run.wrapping_add(self.stride), runs - 1);
        }
    }

    #[inline(always)]
    fn advance(&mut self) -> (*const u8, usize) {
        let (start, runs) = (self.next, self.runs.min(self.runs_per_turn));
        self.next = start.wrapping_add(runs.wrapping_mul(self.stride));
        self.runs -= runs;
        (start, runs)
    }
}
