//! Turning errors and panics into a status and a message.

use std::cell::RefCell;
use std::ffi::c_char;
use std::fmt::{self, Display};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tilewise_primitives::{Error, ErrorKind};

/// The outcome of a call. Unless it is `TILEWISE_OK` or `TILEWISE_INTERNAL_ERROR`, nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    /// The call succeeded.
    TilewiseOk = 0,
    /// A pointer is null, or a type, shape, size, index or option is wrong.
    TilewiseInvalidArgument = 1,
    /// Memory could not be allocated.
    TilewiseOutOfMemory = 2,
    /// A cache has reached its capacity.
    TilewiseCacheFull = 3,
    /// A size overflows, or a value is too large for a cache's storage.
    TilewiseOverflow = 4,
    /// A bug in Tilewise. The output may be partly written.
    TilewiseInternalError = 5,
}

/// A failed call, whose message has been left in `MESSAGE`.
pub(crate) struct Failure(Status);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// The bytes that are kept of a message. They are not on the heap, which may be what has run out.
const MESSAGE_BYTES: usize = 511;

thread_local! {
    static MESSAGE: RefCell<[u8; MESSAGE_BYTES + 1]> = const { RefCell::new([0; _]) };
}

impl Failure {
    fn new(status: Status, message: impl Display) -> Self {
        MESSAGE.with_borrow_mut(|buffer| {
            buffer.fill(0);
            // The only error is that the message is too long, and it is then cut short.
            let _ = write!(&mut buffer[..MESSAGE_BYTES], "{message}");
        });
        Self(status)
    }

    pub(crate) fn invalid(message: fmt::Arguments<'_>) -> Self {
        Self::new(Status::TilewiseInvalidArgument, message)
    }

    /// Names the argument that an error is about.
    pub(crate) fn about(argument: &str) -> impl Fn(Error) -> Self {
        move |error| Self::new(status_of(&error), format_args!("{argument}: {error}"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(status_of(&error), error)
    }
}

impl From<std::collections::TryReserveError> for Failure {
    fn from(error: std::collections::TryReserveError) -> Self {
        Self::new(Status::TilewiseOutOfMemory, error)
    }
}

fn status_of(error: &Error) -> Status {
    match error.kind() {
        ErrorKind::OutOfMemory => Status::TilewiseOutOfMemory,
        ErrorKind::CacheFull => Status::TilewiseCacheFull,
        ErrorKind::Overflow => Status::TilewiseOverflow,
        _ => Status::TilewiseInvalidArgument,
    }
}

/// Returns an invalid-argument failure with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::status::Failure::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Runs the body of an exported function. No panic leaves it.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Failure::new(Status::TilewiseInternalError, text.unwrap_or("a panic")))
    });
    outcome.map_or_else(|Failure(status)| status, |()| Status::TilewiseOk)
}

/// The message of this thread's last failed call, or "" if none has failed. The next failure overwrites it.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_last_error() -> *const c_char {
    MESSAGE.with(|buffer| buffer.as_ptr().cast())
}
