//! Fetching what the next product reads, from the inner loop of this one.
//!
//! A core holds only about ten misses at once, so a burst of prefetches stalls it as loads do. The
//! loop has a fixed number of them for each row of B, and only their addresses set the pace: a line
//! that is asked for again costs next to nothing. Nothing here affects a result.

mod cursors;
mod habit;
mod lookahead;
pub(crate) mod policy;
mod region;
#[cfg(feature = "integers")]
mod stream;

pub(crate) use cursors::NextTile;
pub use habit::Fetching;
pub use lookahead::Lookahead;
pub(crate) use policy::Policy;
pub use region::Region;
#[cfg(feature = "integers")]
pub(crate) use stream::Stream;
