//! Saying where an error arose.

use std::{fmt, io};

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{Error, ErrorKind, Result};

/// Puts `place` before the message of an error. In a file, a bad shape or size is a bad format.
pub(crate) fn within<T>(place: fmt::Arguments<'_>, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|cause| {
        let is_of_format = matches!(cause.kind(), ErrorKind::Shape | ErrorKind::Overflow);
        let kind = if is_of_format { ErrorKind::Format } else { cause.kind() };
        error(kind, format_args!("{place}: {cause}"))
    })
}

pub(crate) fn malformed(message: fmt::Arguments<'_>) -> Error {
    error(ErrorKind::Format, message)
}

pub(crate) fn from_io(cause: io::Error) -> Error {
    error(ErrorKind::Io, format_args!("{cause}"))
}
