//! Handles to variables.

use std::marker::PhantomData;
use std::ops::Range;

use crate::fault::require;
use crate::{Result, Scalar};

/// A run of one variable's elements. It is a cheap handle, valid only with its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor<T> {
    pub(crate) span: Span,
    element: PhantomData<T>,
}

/// A tensor without its type, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) variable: Id,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

/// The index of something that a graph owns, with that graph's serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id {
    pub(crate) graph: u64,
    pub(crate) index: usize,
}

impl Span {
    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }
}

impl<T: Scalar> Tensor<T> {
    pub(crate) fn new(span: Span) -> Self {
        Self { span, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the elements.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        require!(
            range.start <= range.end && range.end <= self.len(),
            "range is {range:?}, but the tensor has {} elements",
            self.len()
        );
        let byte = |element: usize| self.span.start + element * size_of::<T>();
        Ok(Self::new(Span { start: byte(range.start), end: byte(range.end), ..self.span }))
    }
}
