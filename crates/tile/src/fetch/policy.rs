//! What a tile's loop fetches, by where its operands are.

/// The constants of one situation. The table below has them all.
pub(crate) trait Policy {
    /// How many of an iteration's four rows of B fetch ahead. A fetch takes a load port, as B does.
    const FETCHING_ROWS: usize;
    /// Whether a fetch takes as many lines as the loop reads, rather than one.
    const KEEPS_PACE: bool;
    /// Whether each tile fetches the next one's rows of A and C.
    const FETCHES_NEXT_TILE: bool;
    /// Whether A and C have strides of their own.
    const STRIDES_VARY: bool;
}

macro_rules! policies {
    ($($(#[$doc:meta])* $name:ident: $rows:literal, $pace:literal, $next:literal, $vary:literal;)*) => {$(
        $(#[$doc])*
        pub(crate) enum $name {}

        impl Policy for $name {
            const FETCHING_ROWS: usize = $rows;
            const KEEPS_PACE: bool = $pace;
            const FETCHES_NEXT_TILE: bool = $next;
            const STRIDES_VARY: bool = $vary;
        }
    )*};
}

policies! {
    //        rows  pace   next   strides
    /// B comes from memory as fast as the loop reads it.
    Streamed: 4,    true,  false, false;
    /// B is in cache, and is read many times.
    Cached:   4,    false, false, false;
    /// The same, with more rows of A and C than fit beside B in the first-level cache.
    Tall:     2,    false, true,  false;
    /// The whole product is in cache, with A and C where the caller has them.
    Small:    0,    false, false, true;
}
