#![doc = include_str!("../README.md")]

mod bf16_dots;
mod dots;
mod group;
mod lane;
mod lanewise;
pub mod math;
mod prefetch;
mod tier;
mod tiers;
mod vector;

pub use bf16_dots::{Bf16Dots, Bf16Twin, Bf16Unit};
pub use dots::{Dots, Extended, Ints, Twin};
pub use group::{GROUP, Group, Grouped};
pub use lane::{Bf16, Bits, F16, Lane, convert, lanes_of, lanes_of_mut};
pub use lanewise::Lanewise;
pub use prefetch::{LINE, prefetch, prefetch_beyond, prefetch_far};
pub use tier::Tier;
pub use vector::{MAX_LANES, Simd};
