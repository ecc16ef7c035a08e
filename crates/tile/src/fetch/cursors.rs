//! The prefetches in the inner loop of one pass.

use std::marker::PhantomData;
use std::ops::Range;

use tilewise_simd::{LINE, prefetch};

use super::Policy;
use crate::shape::{PANEL, UNROLL};

/// The address that is fetched first, and the bytes by which it moves on.
pub(super) struct Route {
    pub(super) start: *const u8,
    pub(super) per_stream: usize,
    /// For each row of B within an iteration.
    pub(super) per_row: usize,
    pub(super) per_iteration: usize,
}

impl Route {
    /// A route whose iterations follow on from each other.
    #[inline(always)]
    pub(super) fn even(start: *const u8, per_stream: usize, per_row: usize) -> Self {
        Self { start, per_stream, per_row, per_iteration: per_row.wrapping_mul(UNROLL) }
    }
}

/// Fetches one pass's part of a [`Lookahead`](super::Lookahead).
pub(crate) struct NextBlock<P> {
    route: Route,
    streams: usize,
    policy: PhantomData<P>,
}

impl<P: Policy> NextBlock<P> {
    #[inline(always)]
    pub(super) fn new(route: Route, streams: usize) -> Self {
        Self { route, streams, policy: PhantomData }
    }

    /// Fetches for the iteration's `row`th row of B, if the policy has it fetch.
    #[inline(always)]
    pub(crate) fn fetch(&self, row: usize) {
        if row * P::FETCHING_ROWS % UNROLL < P::FETCHING_ROWS {
            let first = self.route.start.wrapping_add(row.wrapping_mul(self.route.per_row));
            for stream in 0..self.streams {
                prefetch(first.wrapping_add(stream * self.route.per_stream));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.route.start = self.route.start.wrapping_add(self.route.per_iteration);
    }
}

/// Fetches one pass's part of the next tile's rows of A and C, which are [`PANEL`] words apart.
pub(crate) struct NextTile<P> {
    starts: [*const u32; 2],
    /// The words that are behind, and that each iteration covers.
    done: usize,
    per_iteration: usize,
    policy: PhantomData<P>,
}

impl<P: Policy> NextTile<P> {
    #[inline(always)]
    pub(crate) fn new(starts: [*const u32; 2], rows: usize, columns: Range<usize>) -> Self {
        let per_iteration = rows * (columns.end - columns.start) * UNROLL / PANEL;
        Self { starts, done: rows * (PANEL + columns.start), per_iteration, policy: PhantomData }
    }

    /// Rows of B alternate between A and C. The later two are idle if an iteration is within a line.
    #[inline(always)]
    pub(crate) fn fetch(&self, row: usize) {
        if P::FETCHES_NEXT_TILE && (row < 2 || self.per_iteration * size_of::<u32>() > LINE) {
            let offset = self.done + row / 2 * self.per_iteration / 2;
            prefetch(self.starts[row % 2].wrapping_add(offset));
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.done += self.per_iteration;
    }
}
