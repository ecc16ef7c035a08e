//! What a tile's loop prefetches, which depends on where its operands are.

/// The constants of one situation.
pub(crate) trait Policy {
    /// How many of an iteration's four rows of B come with prefetches, which compete for load ports.
    const PREFETCHING_ROWS: usize = 4;
    /// Whether each prefetches as many lines as the loop reads, rather than one.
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

/// The same, with more rows of A and C than fit beside B in L1.
pub(crate) enum Tall {}

impl Policy for Tall {
    const PREFETCHING_ROWS: usize = 2;
    const PREFETCHES_NEXT_TILE: bool = true;
}

/// The whole product is in cache, with A and C where the caller has them.
pub(crate) enum Small {}

impl Policy for Small {
    const PREFETCHING_ROWS: usize = 0;
    const STRIDES_VARY: bool = true;
}
