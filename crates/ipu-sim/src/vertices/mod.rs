//! The nine vertices of ipu-stack's `attention_pack_f16.cpp` and PopTransformer's
//! `kv_cache_codelet.cpp`, with the originals' work split and access widths.
//!
//! | Original | Here |
//! |---|---|
//! | `AttentionPackQueryF16`, `AttentionPackKeyF16`, `AttentionPackValueF16` | [`PackQuery`], [`PackKey`], [`PackValue`] |
//! | `GetStepBps` | [`SelectSlot`] |
//! | `GetkvCachesInit_half`, `GetkvCachesInit_char` | [`ClearCache`] of `f16` and `u8` |
//! | `GetBpsKvCache_half`, `GetBpsKvCache_char` | [`CommitCache`] of `f16` and `u8` |
//! | `GetBpsKvCacheLastDim_half` | [`ShiftRow`] |
//!
//! Parameters for which an original corrupts data are refused:
//!
//! | Refused | What the original does |
//! |---|---|
//! | For Q and K, a head size that is no multiple of 4 | Zeroes the last columns |
//! | For Q and K, a column offset that is no multiple of 4 | Loads misaligned, and into the next row |
//! | A source start of 1,024 or more | Spills into the destination start |
//! | Rows past the source, or past the block's true height | Reads or writes other panels |
//! | A padded size or block size that is no multiple of 16 | Leaves a panel unwritten |
//! | Zero slots | Divides by zero |
//! | A negative step or size | Matches no cache, or is undefined |
//! | A shift on a row shorter than 4 | Reads before the row, and writes after it |

mod cache;
mod pack;

pub use cache::{ClearCache, CommitCache, SelectSlot, ShiftRow, Turn};
pub use pack::{PackCall, PackKey, PackQuery, PackValue};
