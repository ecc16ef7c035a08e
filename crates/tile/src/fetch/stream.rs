//! Fetching memory that is read in order from end to end, as block weights are.

use tilewise_simd::prefetch;

use super::Fetching;

/// The memory that is fetched next, and each tile's part of it.
#[derive(Debug)]
pub(crate) struct Stream {
    next: *const u8,
    tile_bytes: usize,
}

impl Stream {
    /// Fetches as much as `chunk`, further on, in the course of so many `tiles`.
    #[inline]
    pub(crate) fn beyond(chunk: &[u8], tiles: usize) -> Self {
        // The first of several tiles needs all of a chunk.
        let lead = if tiles == 1 { Fetching::best().lead() } else { chunk.len() };
        let tile_bytes = (chunk.len() as u32).div_ceil(tiles as u32) as usize;
        Self { next: chunk.as_ptr().wrapping_add(lead), tile_bytes }
    }

    /// One tile's part, in so many `fetches`.
    #[inline(always)]
    pub(crate) fn take(&mut self, fetches: usize) -> Paced {
        let part = Paced { next: self.next, pace: self.tile_bytes.div_ceil(fetches) };
        self.next = self.next.wrapping_add(self.tile_bytes);
        part
    }
}

pub(crate) struct Paced {
    next: *const u8,
    pace: usize,
}

impl Paced {
    #[inline(always)]
    pub(crate) fn fetch(&mut self, count: usize) {
        for _ in 0..count {
            prefetch(self.next);
            self.next = self.next.wrapping_add(self.pace);
        }
    }
}
