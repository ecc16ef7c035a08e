//! Software prefetching, which never affects a result. There are two schemes.
//!
//! | Scheme | The address comes from | Used by |
//! |---|---|---|
//! | [`Prefetch`] | The driver, which names the [`Region`] that it reads next | Floats, pairs and nibbles |
//! | `Stream` | A fixed distance ahead, in memory that is read in order | Block weights |
//!
//! A core has only about ten L1 misses in flight, so a burst of prefetches stalls it as loads do. Both
//! schemes therefore put a fixed number in each iteration of the inner loop, and set the rate by how
//! fast the address moves. Prefetching a line again costs next to nothing.

mod paced;
pub(crate) mod policy;
mod region;
#[cfg(feature = "integers")]
mod stream;

pub(crate) use paced::NextTile;
pub use paced::Prefetch;
pub(crate) use policy::Policy;
pub use region::Region;
#[cfg(feature = "integers")]
pub(crate) use stream::Stream;
