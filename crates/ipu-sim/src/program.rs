//! What to run, and in which order.

use crate::tensor::{Id, Span};
use crate::{ComputeSet, Scalar, Stream, Tensor};

/// Steps that run bulk-synchronously: every tile finishes one before any starts the next.
#[derive(Clone, Debug)]
#[must_use]
pub struct Program(pub(crate) Node);

#[derive(Clone, Debug)]
pub(crate) enum Node {
    Sequence(Vec<Program>),
    Repeat(usize, Box<Program>),
    Copy(String, Vec<Transfer>),
    Execute(ComputeSet),
}

impl Program {
    /// Runs programs one after another.
    pub fn sequence(programs: impl IntoIterator<Item = Self>) -> Self {
        Self(Node::Sequence(programs.into_iter().collect()))
    }

    /// Runs a program `count` times.
    pub fn repeat(count: usize, program: Self) -> Self {
        Self(Node::Repeat(count, Box::new(program)))
    }

    /// One exchange phase, with a name for profiles. All transfers read before any writes.
    pub fn copy(name: &str, transfers: impl IntoIterator<Item = Transfer>) -> Self {
        Self(Node::Copy(name.to_owned(), transfers.into_iter().collect()))
    }

    /// Runs a compute set.
    pub fn execute(set: ComputeSet) -> Self {
        Self(Node::Execute(set))
    }
}

/// One movement of data. Its two ends must be equally long.
#[derive(Clone, Debug)]
#[must_use]
pub struct Transfer(pub(crate) Route);

#[derive(Clone, Debug)]
pub(crate) enum Route {
    Tiles(Span, Vec<Span>),
    FromHost(Id, Span),
    ToHost(Span, Id),
}

impl Transfer {
    /// From one tensor to another, on any tiles.
    pub fn between<T: Scalar>(from: Tensor<T>, to: Tensor<T>) -> Self {
        Self::multicast(from, [to])
    }

    /// From one tensor to many. The sender pays for one.
    pub fn multicast<T: Scalar>(from: Tensor<T>, to: impl IntoIterator<Item = Tensor<T>>) -> Self {
        Self(Route::Tiles(from.span, to.into_iter().map(|tensor| tensor.span).collect()))
    }

    /// Fills a tensor with the next elements that the host has pushed.
    pub fn from_host<T: Scalar>(from: Stream<T>, to: Tensor<T>) -> Self {
        Self(Route::FromHost(from.id, to.span))
    }

    /// Queues a tensor, all of which must have been written, for the host to pull.
    pub fn to_host<T: Scalar>(from: Tensor<T>, to: Stream<T>) -> Self {
        Self(Route::ToHost(from.span, to.id))
    }
}
