//! Stands in for `huge_pages` where they cannot be asked for.

use std::ptr::NonNull;

pub(crate) enum Allocation {}

impl Allocation {
    pub(crate) fn new(_len: usize) -> Option<Self> {
        None
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        match *self {}
    }
}
