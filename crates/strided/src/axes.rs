//! Walking several tensors of one shape in the order of memory.

use std::cmp::Reverse;

use tilewise_dtypes::MAX_RANK;

/// An axis, with its strides in up to three tensors.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The number of indices.
    pub extent: usize,
    /// The first decides the order of axes.
    pub strides: [usize; 3],
}

impl Axis {
    /// An axis that changes nothing.
    pub const UNIT: Self = Self { extent: 1, strides: [1, 0, 0] };
}

/// Sorts from the innermost outwards, drops axes of extent 1, and merges neighbours that form one
/// axis. Returns the axes, padded with [`Axis::UNIT`], and how many are left.
#[inline]
pub fn merge_axes(axes: &mut [Axis]) -> ([Axis; MAX_RANK], usize) {
    axes.sort_unstable_by_key(|axis| (axis.strides[0] == 0, axis.strides[0], Reverse(axis.extent)));
    let mut merged = [Axis::UNIT; MAX_RANK];
    let mut len = 0;
    for &axis in axes.iter().filter(|axis| axis.extent != 1) {
        match merged[..len].last_mut() {
            Some(inner)
                if inner.strides.map(|stride| stride.wrapping_mul(inner.extent))
                    == axis.strides =>
            {
                inner.extent *= axis.extent;
            }
            _ => (merged[len], len) = (axis, len + 1),
        }
    }
    (merged, len)
}
