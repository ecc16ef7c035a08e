//! The one error type of the Tilewise crates.

use std::fmt::{self, Write};

/// The result of a call that checks its input.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call. Nothing was written or changed.
///
/// The message names the argument and the sizes. Match on [`kind`](Self::kind), not on the text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Message,
}

/// Making an error never aborts, however little memory is left.
#[derive(Clone, PartialEq, Eq)]
enum Message {
    Text(Box<str>),
    CannotAllocate(usize),
    Lost,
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
    /// A size or an integer result would overflow, or a value is too large for a cache's storage.
    Overflow,
    /// Memory could not be allocated.
    OutOfMemory,
    /// A cache has reached its capacity.
    CacheFull,
    /// A handle was freed, or belongs to another owner.
    StaleHandle,
    /// A key that a windowed sequence has dropped would be needed.
    DroppedKeys,
    /// A reader or a writer failed.
    Io,
    /// Saved data is cut short, damaged, or not in a format that this release knows.
    Format,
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
    let mut length = Length(0);
    let mut text = String::new();
    let is_written = length.write_fmt(message).is_ok()
        && text.try_reserve_exact(length.0).is_ok()
        && text.write_fmt(message).is_ok();
    Error { kind, message: if is_written { Message::Text(text.into()) } else { Message::Lost } }
}

/// Counts the bytes that are written to it.
struct Length(usize);

impl Write for Length {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len();
        Ok(())
    }
}

/// The error for a failed allocation.
pub fn out_of_memory(bytes: usize) -> Error {
    Error { kind: ErrorKind::OutOfMemory, message: Message::CannotAllocate(bytes) }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.message)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::CannotAllocate(bytes) => write!(f, "cannot allocate {bytes} bytes"),
            Self::Lost => f.write_str("a call was refused, and no memory is left to say why"),
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl std::error::Error for Error {}
