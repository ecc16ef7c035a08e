//! The constants of the cycle model, in tile cycles unless they count issues. A worker issues one
//! instruction in each round of all the workers. Each constant names its source, or says that it
//! is assumed.

/// Starting a vertex. With [`AMP_PANEL`], it is fitted to the 317 to 332 cycles that one AMP vertex
/// takes on hardware besides its rows, in tessellate-ipu's "IPU Peak Flops" notebook.
pub(crate) const VERTEX_LAUNCH: u64 = 58;
/// Loading a weight panel, and filling and draining the pipeline. From ipu-stack's planner.
pub(crate) const AMP_PANEL: u64 = 266;
/// An AMP instruction takes four inputs, so a row of 16 takes four issues. That follows from
/// the peak in the same notebook.
pub(crate) const AMP_ROW_ISSUES: u64 = 4;
/// A load or a store of up to 64 bits is one issue. Second-hand, from Graphcore's ISA manual.
pub(crate) const ACCESS_ISSUES: u64 = 1;
/// A store narrower than a word is a load, a merge and a store, as in PopLibs.
pub(crate) const SUB_WORD_STORE_ISSUES: u64 = 3;
/// Forming an address from a row and a column. Assumed.
pub(crate) const INDEX_ISSUES: u64 = 3;
/// Arithmetic on two `f32`, an exponential of two, and one exponential or division. These are
/// second-hand, from Jia et al. (arXiv:1912.03413), and [`SOFTMAX_SLOWDOWN`] makes up for their error.
pub(crate) const PAIR_ISSUES: u64 = 1;
pub(crate) const PAIR_EXP_ISSUES: u64 = 2;
pub(crate) const EXP_OR_DIVIDE_ISSUES: u64 = 3;

/// A chip-wide sync. Assumed: no measurement on a Mk2 is published.
pub(crate) const COMPUTE_SYNC: u64 = 150;
/// The sync and latency of an exchange phase. From ipu-stack's planner.
pub(crate) const EXCHANGE_SYNC: u64 = 600;
/// What a tile sends, and what it receives, in a cycle. From ipu-stack's planner.
pub(crate) const EXCHANGE_BYTES: usize = 4;
/// A copy within a tile: a call, from ipu-stack's planner, and then 64 bits a cycle.
pub(crate) const LOCAL_COPY_CALL: u64 = 288;
pub(crate) const LOCAL_COPY_BYTES: usize = 8;

/// How many times its ideal issues the softmax and the merge take. This is the one constant that is
/// fitted to a whole attention: ipu-stack's, on a C600, with batch 1 and head size 64.
pub(crate) const SOFTMAX_SLOWDOWN: f64 = 1.81;
