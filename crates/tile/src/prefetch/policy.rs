//! What a tile's loop prefetches, which depends on where its operands are.

/// Compile-time options of the tile's inner loop. Each policy is a separate copy of the loop.
pub(crate) trait Policy {
    /// The inner loop takes four rows of B in an iteration. This many of them are accompanied by a
    /// prefetch. Prefetches compete with loads for the load ports.
    const PREFETCHING_ROWS: usize = 4;
    /// Whether such a row prefetches as many cache lines as it loads. If not, it prefetches one.
    const KEEPS_PACE: bool = false;
    /// Whether each tile prefetches the next one's rows of A and C.
    const PREFETCHES_NEXT_TILE: bool = false;
    /// Whether A and C have strides of their own.
    const STRIDES_VARY: bool = false;
    /// Whether every block is a whole panel wide, so that no narrow pass is compiled.
    const IS_FULL_WIDTH: bool = false;
}

/// B comes from memory as fast as the loop reads it.
pub(crate) enum Streamed<const IS_FULL_WIDTH: bool = false> {}

impl<const IS_FULL_WIDTH: bool> Policy for Streamed<IS_FULL_WIDTH> {
    const KEEPS_PACE: bool = true;
    const IS_FULL_WIDTH: bool = IS_FULL_WIDTH;
}

/// B is in L1, and is read many times.
pub(crate) enum Cached<const IS_FULL_WIDTH: bool = false> {}

impl<const IS_FULL_WIDTH: bool> Policy for Cached<IS_FULL_WIDTH> {
    const IS_FULL_WIDTH: bool = IS_FULL_WIDTH;
}

/// B is in L1, but the rows of A and C do not fit beside it, so they are prefetched from L2.
pub(crate) enum Tall {}

impl Policy for Tall {
    const PREFETCHING_ROWS: usize = 2;
    const PREFETCHES_NEXT_TILE: bool = true;
}

/// The whole product is in cache, and A and C are read and written in place, at their own strides.
pub(crate) enum Small {}

impl Policy for Small {
    const PREFETCHING_ROWS: usize = 0;
    const STRIDES_VARY: bool = true;
}
