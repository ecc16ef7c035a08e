//! How a pass's sums reach C.

use std::ops::Range;
use std::slice;

use tilewise_simd::Simd;

use crate::kernel::Sum;

/// The part of C that one pass computes.
#[derive(Clone, Copy)]
pub(super) struct Output<C> {
    pub(super) start: *mut C,
    pub(super) stride: usize,
    pub(super) accumulate: bool,
}

impl<C: Sum> Output<C> {
    /// Writes some `rows` of the sums, or adds them to what is there.
    ///
    /// # Safety
    ///
    /// C has those rows from the start, of `VECTORS` vectors each.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        s: S,
        mut sums: [[C::Vector<S>; VECTORS]; ROWS],
        rows: Range<usize>,
    ) {
        // SAFETY: the caller vouches for the row.
        let row_of_c = |row: usize| unsafe {
            slice::from_raw_parts_mut(self.start.add(row * self.stride), VECTORS * S::LANES)
        };
        if self.accumulate {
            for row in rows.clone() {
                for vector in 0..VECTORS {
                    let earlier = C::load(s, &row_of_c(row)[vector * S::LANES..]);
                    sums[row][vector] = sums[row][vector] + earlier;
                }
            }
        }
        for row in rows {
            for vector in 0..VECTORS {
                C::store(s, &mut row_of_c(row)[vector * S::LANES..], sums[row][vector]);
            }
        }
    }
}
