#![doc = include_str!("../README.md")]

mod axes;
mod buffer;
mod checksum;
mod copy;
mod formats;
mod handles;
#[cfg_attr(
    any(miri, not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))),
    path = "no_huge_pages.rs"
)]
mod huge_pages;
mod matrix;
mod order;
mod quantize;
mod raw;
mod scratch;
mod sections;
mod slots;

pub use axes::{Axis, merge_axes};
pub use buffer::Buffer;
pub use checksum::xxh64;
pub use copy::{copy, widened};
pub use handles::Handles;
pub use matrix::{MatMut, MatRef, Placement};
pub use order::Ordered;
pub use quantize::{int8_scale, largest_magnitude, quantize_row};
pub use raw::{Raw, RawMut};
pub use scratch::Scratch;
pub use sections::{FileKind, Sections};
pub use slots::Slots;
