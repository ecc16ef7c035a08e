//! The one error type of the Tilewise crates.

use std::fmt;

/// The result of a call that checks its input.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call. Nothing was written or changed.
///
/// The message names the argument and the sizes. Match on [`kind`](Self::kind), not on the text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A length, rank or extent does not fit the other arguments.
    Shape,
    /// Strides reach outside the data, make an output overlap itself, or do not suit the call.
    Strides,
    /// An index, axis or permutation is out of range.
    Index,
    /// An option has a value that makes no sense, or does not suit the call.
    Parameter,
    /// A size or an integer result would overflow.
    Overflow,
    /// Memory could not be allocated.
    OutOfMemory,
    /// A cache has reached its capacity.
    CacheFull,
    /// A handle was freed, or belongs to another owner.
    StaleHandle,
    /// A key that a windowed sequence has dropped would be needed.
    DroppedKeys,
}

impl Error {
    /// Why the call was refused.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Makes an error. Users cannot, so that its contents can change.
#[cold]
pub fn error(kind: ErrorKind, message: fmt::Arguments<'_>) -> Error {
    Error { kind, message: message.to_string().into() }
}

/// The error for a failed allocation.
pub fn out_of_memory(bytes: usize) -> Error {
    error(ErrorKind::OutOfMemory, format_args!("cannot allocate {bytes} bytes"))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
