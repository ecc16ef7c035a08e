//! Code that runs on a tile.

use crate::tensor::Span;
use crate::{Result, Scalar, Tensor, Worker};

/// A piece of code with its fields, as in Poplar. The crate's root has a walk-through.
pub trait Vertex: Send + Sync + 'static {
    /// The name in faults.
    fn name(&self) -> &str;

    /// Every tensor that the vertex touches. Each must lie wholly on the vertex's tile.
    fn fields(&self) -> Vec<Field>;

    /// Whether one worker runs it, which is the default, or all of them.
    fn workers(&self) -> Workers {
        Workers::One
    }

    /// Runs once for each of its workers.
    ///
    /// # Errors
    ///
    /// Pass on the worker's faults with `?`.
    fn compute(&self, worker: &mut Worker<'_>) -> Result<()>;
}

/// How many of a tile's workers run a vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Workers {
    /// One, beside the tile's other such vertices: Poplar's `Vertex`.
    One,
    /// All, each with its own [`Worker::index`]: Poplar's `MultiVertex`.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Input,
    Output,
    InOut,
}

/// A named tensor, and what a vertex may do with it.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub(crate) name: &'static str,
    pub(crate) span: Span,
    pub(crate) access: Access,
}

impl Field {
    /// A field that is only read.
    pub fn input<T: Scalar>(name: &'static str, tensor: Tensor<T>) -> Self {
        Self { name, span: tensor.span, access: Access::Input }
    }

    /// A field whose earlier contents are lost: whatever the vertex does not write is undefined.
    pub fn output<T: Scalar>(name: &'static str, tensor: Tensor<T>) -> Self {
        Self { name, span: tensor.span, access: Access::Output }
    }

    /// A field that is read and written, or written only in part.
    pub fn in_out<T: Scalar>(name: &'static str, tensor: Tensor<T>) -> Self {
        Self { name, span: tensor.span, access: Access::InOut }
    }
}
