//! Every refusal becomes a `ValueError`.

use pyo3::PyErr;
use pyo3::exceptions::PyValueError;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Lets `?` take both Python's errors and the kernels'.
pub(crate) struct Error(PyErr);

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self(PyValueError::new_err(message))
    }
}

impl From<tilewise_flash_core::Error> for Error {
    fn from(error: tilewise_flash_core::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::error::Error::new(format!($($message)+)))
    };
}
pub(crate) use refuse;
