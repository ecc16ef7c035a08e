//! The layouts that Graphcore's IPU computes on, for preparing and reading its buffers on a host.
//!
//! The packed layouts follow ipu-stack, and the shift cache follows PopTransformer. They are the
//! transpose of what a CPU wants, so no CPU kernel reads them.
//!
//! ```
//! use tilewise_kv_pack::ipu::{Layout, Shard};
//! use tilewise_kv_pack::{View, f16};
//!
//! // Ten tokens of two heads of size 20, as one shard of 16-column panels.
//! let rows: Vec<f16> = (0..10 * 40_i16).map(|i| f16::from_f32(i.into())).collect();
//! let panels = Layout::panels(10, 40)?;
//! let mut shard = vec![f16::ZERO; panels.packed_len()];
//! panels.pack(View::new(&rows, &[10, 40])?, &mut shard)?;
//!
//! // The second head's keys, in a block of 16 tokens by 32 columns.
//! let keys = Layout::keys([10, 20], [16, 32])?;
//! let mut block = vec![f16::NAN; keys.packed_len()];
//! keys.fill(Shard::new(&shard, 10).column_offset(20), 0, &mut block)?;
//! keys.zero_padding(&mut block)?;
//! assert_eq!(block[keys.index(3, 5).unwrap()], rows[3 * 40 + 25]);
//! # Ok::<(), tilewise_kv_pack::Error>(())
//! ```

mod layout;
mod shift;

pub use layout::{Layout, Shard, channel_to_logical, logical_to_channel};
pub use shift::{SequenceAxis, ShiftCache, ShiftShape};
