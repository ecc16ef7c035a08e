#![doc = include_str!("../README.md")]

#[cfg(feature = "integers")]
pub mod blocks;
mod choice;
pub mod floats;
mod loops;
#[cfg(feature = "attention")]
pub mod nibbles;
pub mod pairs;
mod prefetch;
mod product;
#[cfg(feature = "attention")]
pub mod rotation;
mod shape;

pub use choice::{Activations, Choice, WeightKind, choose};
pub use prefetch::{Prefetch, Region};
pub use product::{Operands, PacksInPlace, Panel, Product, RowSlot, Staging};
pub use shape::{Blocking, COLUMN_GROUP, Extent, PANEL, packed_panel, panel_range};
