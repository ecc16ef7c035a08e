//! Products with block weights, as GGUF files hold them.
//!
//! The thirteen formats differ only in the width of their *codes* (ggml's quants), and in how those
//! are scaled. Every weight is `(code - offset) * scale + minimum`, where a *sub-block* of 16 or 32
//! weights shares the scale and the minimum. Weights are repacked without loss, so that each lane
//! of a vector is one column and holds four consecutive codes, a *quad*. Multiplying four
//! activations by a vector of columns is then one broadcast and one dot-product instruction.
//!
//! Depth is cut into *groups* of 32. Eight groups make a *chunk* of 256, the size of a K-quant's
//! super-block, and a panel is stored chunk by chunk. Rounded activations have a scale for each
//! group, or for each chunk.

mod by_chunk;
mod by_group;
mod coding;
mod fields;
mod floats;
mod formats;
mod ggml;
mod ggml_writers;
mod int8;
mod integers;
mod layout;
mod pack;
mod pass;
mod product;
mod quantize;
mod rounding;
mod scales;

pub use formats::BlockSpec;
pub use int8::Int8Quads;
pub use product::{BlockPanel, DequantizedBlocks, IntegerBlocks};
pub use quantize::Quantizer;
pub use rounding::RoundedChunk;

/// The weights of one column in a chunk.
pub const CHUNK: usize = 256;
/// The fewest activations that share a scale.
pub const GROUP: usize = 32;
const GROUPS: usize = CHUNK / GROUP;
/// The quads in a group.
const QUADS: usize = GROUP / 4;

/// One word for each column of a panel.
type WordRow = [i32; crate::PANEL];
/// One number for each column of a panel.
type PanelRow = [f32; crate::PANEL];
