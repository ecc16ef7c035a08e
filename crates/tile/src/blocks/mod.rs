//! Products with block weights, as GGUF files hold them.
//!
//! Thirteen formats are a few bit widths of *codes*, and ways to scale them. Every weight is
//! `(code - offset) * scale + minimum`, where a *span* of 16 or 32 weights shares the last two.
//! Weights are repacked without loss, with columns along the lanes and four consecutive codes, a
//! *quad*, in each lane. A multiplication is then a broadcast and one dot product.
//!
//! Depth is cut into *groups* of 32, which is what one scale of rounded activations covers, and
//! eight groups make a *chunk*. A panel is its chunks, one after another.

mod coding;
mod fields;
mod floats;
mod formats;
mod ggml;
mod integers;
mod layout;
mod pack;
mod pass;
mod product;
mod quantize;
mod rounding;
mod scales;

pub use formats::BlockSpec;
pub use product::{BlockPanel, DequantizedBlocks, IntegerBlocks};
pub use quantize::Quantizer;
pub use rounding::RoundedChunk;

/// The weights of one column in a chunk.
pub const CHUNK: usize = 256;
/// The activations that share a scale.
pub const GROUP: usize = 32;
const GROUPS: usize = CHUNK / GROUP;
/// The quads in a group.
const QUADS: usize = GROUP / 4;

/// One word for each column of a panel.
type Plane = [i32; crate::PANEL];
/// One number for each column of a panel.
type PanelRow = [f32; crate::PANEL];
