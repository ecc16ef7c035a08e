//! The constants of the cycle model, in tile cycles unless they count issues. A worker issues one
//! instruction in each round of all the workers.

/// Starting a vertex. With [`AMP_PANEL`], it is fitted to the 317 to 332 cycles that one AMP vertex
/// takes on hardware besides its rows, in tessellate-ipu's "IPU Peak Flops" notebook.
pub(crate) const VERTEX_LAUNCH: u64 = 58;
/// Loading a weight panel, and filling and draining the pipeline. From ipu-stack's planner.
pub(crate) const AMP_PANEL: u64 = 266;
/// An AMP instruction takes four inputs, so a row of 16 takes four issues.
pub(crate) const AMP_ROW_ISSUES: u64 = 4;
/// A store narrower than a word is a load, a merge and a store.
pub(crate) const SUB_WORD_STORE_ISSUES: u64 = 3;

/// A chip-wide sync. No measurement on a Mk2 is published; this is an estimate.
pub(crate) const COMPUTE_SYNC: u64 = 150;
/// The sync and latency of an exchange phase. From ipu-stack's planner.
pub(crate) const EXCHANGE_SYNC: u64 = 600;
/// What a tile sends, and what it receives, in a cycle.
pub(crate) const EXCHANGE_BYTES: usize = 4;
/// A copy within a tile: a call, from ipu-stack's planner, and then 64 bits a cycle.
pub(crate) const LOCAL_COPY_CALL: u64 = 288;
pub(crate) const LOCAL_COPY_BYTES: usize = 8;

/// How many times its ideal issues the softmax and the merge take. This is the one constant that is
/// fitted to a whole attention: ipu-stack's, on a C600, with batch 1 and head size 64.
pub(crate) const SOFTMAX_SLOWDOWN: f64 = 1.81;
