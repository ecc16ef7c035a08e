//! A cache's sequences, by numbers that are never used twice.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use tilewise_dtypes::internal::{error, out_of_memory};
use tilewise_dtypes::{Error, ErrorKind, Result};

/// Sequences of type `T`. A handle that is not among them gives [`ErrorKind::StaleHandle`].
#[derive(Debug)]
pub struct Handles<T>(HashMap<u64, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

/// One counter for all caches, so that a handle means nothing in another. Nor does a zero.
static SERIAL: AtomicU64 = AtomicU64::new(1);

impl<T> Handles<T> {
    /// Adds what `make` returns. Once that has succeeded, nothing fails.
    pub fn insert<H: From<u64>>(&mut self, make: impl FnOnce(&Self) -> Result<T>) -> Result<H> {
        let bytes = (self.0.len() + 1) * size_of::<T>();
        self.0.try_reserve(1).map_err(|_| out_of_memory(bytes))?;
        let sequence = make(self)?;
        let number = SERIAL.fetch_add(1, Ordering::Relaxed);
        self.0.insert(number, sequence);
        Ok(number.into())
    }

    /// Takes a sequence out.
    pub fn remove(&mut self, handle: impl Into<u64>) -> Result<T> {
        self.0.remove(&handle.into()).ok_or_else(stale)
    }

    /// Borrows a sequence.
    pub fn get(&self, handle: impl Into<u64>) -> Result<&T> {
        self.0.get(&handle.into()).ok_or_else(stale)
    }

    /// Borrows a sequence mutably.
    pub fn get_mut(&mut self, handle: impl Into<u64>) -> Result<&mut T> {
        self.0.get_mut(&handle.into()).ok_or_else(stale)
    }
}

fn stale() -> Error {
    error(
        ErrorKind::StaleHandle,
        format_args!("the sequence was freed, or belongs to another cache"),
    )
}
