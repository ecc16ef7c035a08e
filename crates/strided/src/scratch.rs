//! Dividing untyped memory into typed slices.

use bytemuck::{Pod, cast_slice_mut};
use tilewise_simd::LINE;

/// Memory that starts on a cache line, from which slices are taken in turn. They hold whatever the
/// last user left there.
#[derive(Debug)]
pub struct Scratch<'a>(pub &'a mut [u8]);

impl<'a> Scratch<'a> {
    /// The bytes that [`take`](Self::take) uses for `count` items, which are whole cache lines. It
    /// saturates at a size that cannot be allocated, and of which a few can still be added.
    #[inline]
    pub const fn bytes_for<T>(count: usize) -> usize {
        const TOO_LARGE: usize = usize::MAX / 8;
        let bytes = count.saturating_mul(size_of::<T>());
        (if bytes < TOO_LARGE { bytes } else { TOO_LARGE }).next_multiple_of(LINE)
    }

    /// Panics if too little is left.
    #[inline]
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes =
            self.0.split_off_mut(..Self::bytes_for::<T>(count)).expect("scratch is too small");
        cast_slice_mut(&mut bytes[..count * size_of::<T>()])
    }
}
