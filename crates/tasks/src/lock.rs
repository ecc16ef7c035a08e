//! A lock that never allocates. On macOS, the first use of a `std::sync::Mutex` does.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{fmt, hint, thread};

/// Some microseconds' worth. The thread then offers its core to any other that needs it.
const SPINS_BETWEEN_YIELDS: usize = 256;

/// A spin lock, for data that is held briefly or that nobody waits for. A panic does not poison it.
#[derive(Default)]
pub struct SpinLock<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `try_lock` lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

/// Holds a [`SpinLock`] until it is dropped.
#[derive(Debug)]
pub struct SpinGuard<'a, T> {
    is_held: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
}

impl<T> SpinLock<T> {
    /// A lock that is not held.
    pub const fn new(value: T) -> Self {
        Self { is_held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// `None` if the lock is held.
    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let Self { is_held, value } = self;
        (!is_held.swap(true, Acquire)).then(|| SpinGuard { is_held, value })
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            spin_until(|| !self.is_held.load(Relaxed));
        }
    }

    /// The value, which needs no lock once nothing else can reach it.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T> fmt::Debug for SpinLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpinLock").field("is_held", &self.is_held).finish_non_exhaustive()
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `try_lock` makes one guard at a time, and the reference borrows that guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `try_lock` makes one guard at a time, and the reference borrows that guard.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    fn drop(&mut self) {
        self.is_held.store(false, Release);
    }
}

/// Says whether the condition came to hold in a short while.
pub(crate) fn spin_until(holds: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BETWEEN_YIELDS {
        if holds() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}
