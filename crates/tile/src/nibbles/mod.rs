//! Four-bit keys and values: their quantisation, and products with them.
//!
//! A 32-bit word holds eight signed nibbles along the depth, the first in its lowest bits. A vector
//! of words is then eight rows of B, and needs no shuffle.

mod kernel;
mod quantize;

pub use kernel::{NibbleBlock, Nibbles};
pub use quantize::{best_scale, dequantize, quantize};

/// The nibbles in a word.
pub const PER_WORD: usize = 8;
/// The depth that one scale of a block covers.
pub const PER_SCALE: usize = 32;
/// The longest row, so that it can be rotated on the stack.
pub const MAX_DIM: usize = 1024;
