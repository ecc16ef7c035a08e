#![doc = include_str!("../README.md")]

#[macro_use]
mod dispatch;

pub mod amx;
mod bf16_dots;
mod cpu;
mod dots;
mod group;
mod lane;
mod lanewise;
pub mod math;
mod prefetch;
mod tier;
mod tiers;
mod vector;

pub use bf16_dots::{Bf16Dots, Bf16Emulation, Bf16Unit};
pub use cpu::{Core, Cpu};
pub use dispatch::{Features, Token};
pub use dots::{Dots, Emulation, Extended, Ints};
pub use group::{GROUP, Group, Grouped};
pub use lane::{Bf16, Bits, F16, Lane, convert, lanes_of, lanes_of_mut};
pub use lanewise::Lanewise;
pub use prefetch::{LINE, prefetch, prefetch_ahead, prefetch_bytes, prefetch_l2};
pub use tier::Tier;
pub use vector::{MAX_LANES, Simd};
