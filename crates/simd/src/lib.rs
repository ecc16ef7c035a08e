//! Vector tiers, run-time dispatch and vector maths for the Tilewise crates.
//!
//! **This crate is internal.** It changes in any release so that it can be retuned. Depend on
//! `tilewise-flash-core`, `tilewise-primitives` or `tilewise-reduce` instead.
//!
//! A kernel is written once, generic over [`Simd`], and entered through [`dispatch!`]:
//!
//! ```
//! use tilewise_simd::{Simd, dispatch};
//!
//! #[inline(always)]
//! fn double<S: Simd>(s: S, values: &mut [f32]) {
//!     for chunk in values.chunks_mut(S::LANES) {
//!         s.store(chunk, s.load(chunk) * s.splat(2.0));
//!     }
//! }
//!
//! let mut values = [1.5; 21];
//! dispatch!(|s| double(s, &mut values));
//! assert_eq!(values, [3.0; 21]);
//! ```
//!
//! Everything between `dispatch!` and a vector operation must be `#[inline(always)]`, closures
//! too. Otherwise the tier's target features are lost and each operation becomes a call.

mod lane;
pub mod math;
mod prefetch;
mod tier;
mod tiers;
pub mod tile;
mod vector;

pub use lane::{Bf16, Bits, F16, Format, Lane};
pub use prefetch::{LINE, Lookahead, prefetch};
pub use tier::Tier;
pub use vector::{MAX_LANES, Simd};
