//! Finishing sums that stay integers.

use tilewise_dtypes::internal::cast_mut;
use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, copy};
use tilewise_tile::PANEL;

use super::Epilogue;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct IntegerEpilogue<'a> {
    pub(crate) accumulate: bool,
    pub(crate) compensation: Option<&'a [i32]>,
}

impl Epilogue<i32> for IntegerEpilogue<'_> {
    fn finish_block(
        &self,
        sums: &mut [i32],
        c: MatMut<'_>,
        _batch: usize,
        [_, column]: [usize; 2],
        staging: &mut [f32],
    ) {
        let shape = c.as_ref().shape();
        if self.accumulate {
            let earlier: &mut [i32] = cast_mut(staging);
            copy(c.as_ref(), MatMut::rows(earlier, shape, PANEL));
            add_wrapping(sums, earlier);
        }
        if let Some(compensation) = self.compensation {
            sums.chunks_exact_mut(PANEL).for_each(|row| add_wrapping(row, &compensation[column..]));
        }
        copy(MatRef::rows(sums, shape, PANEL), c);
    }
}

fn add_wrapping(sums: &mut [i32], other: &[i32]) {
    dispatch!(|_s| {
        for (sum, x) in sums.iter_mut().zip(other) {
            *sum = sum.wrapping_add(*x);
        }
    });
}
