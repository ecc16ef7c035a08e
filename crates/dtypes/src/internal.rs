//! What the other Tilewise crates need from the types. **Internal**, and not offered to users.
//!
//! A program holds one version of this crate beside several of the others, so nothing here may
//! change or go, and nothing here may name a type of another Tilewise crate.

pub use crate::checks::{element_count, reserve, same_len, same_shape};
pub use crate::dynamic::{untyped, untyped_mut};
pub use crate::element::{bytes, bytes_mut, cast, cast_mut};
pub use crate::error::{error, out_of_memory};
pub use crate::format::Format;
pub use crate::layout::Layout;
pub use crate::view::{parts, parts_mut};
