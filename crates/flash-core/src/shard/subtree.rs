//! The states of aligned powers of two of steps, and their merging along the kernel's tree.

use std::ops::Range;

use tilewise_dtypes::internal::element_count;
use tilewise_dtypes::{Result, ViewMut};
use tilewise_simd::{Simd, dispatch, each_vector};
use tilewise_strided::{Buffer, RawMut};

use crate::online::merge_values;
use crate::{OnlineSoftmax, Output};

/// The shape of a result: two or three axes of rows, and then the values' head size.
pub(super) struct ResultShape {
    axes: [usize; 4],
    rank: usize,
}

impl ResultShape {
    /// `shape` has two or three axes.
    pub(super) fn new(shape: &[usize], value_dim: usize) -> Result<Self> {
        let mut axes = [value_dim; 4];
        axes[..shape.len()].copy_from_slice(shape);
        let mut bytes = axes.map(|extent| extent.max(1));
        bytes[shape.len()] = value_dim.saturating_add(2).saturating_mul(size_of::<f32>());
        element_count("a shard's state", &bytes[..=shape.len()])?;
        Ok(Self { axes, rank: shape.len() })
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.axes[..self.rank]
    }

    pub(super) fn value_shape(&self) -> &[usize] {
        &self.axes[..=self.rank]
    }

    pub(super) fn count(&self) -> usize {
        self.shape().iter().product()
    }

    pub(super) fn value_dim(&self) -> usize {
        self.axes[self.rank]
    }

    pub(super) fn state_bytes(&self) -> usize {
        self.count() * (self.value_dim() + 2) * size_of::<f32>()
    }
}

pub(super) struct Subtree {
    /// Any one of its steps, which is enough to place it in the tree.
    pub(super) step: usize,
    /// Every row's maximum, then every row's sum, then the rows of weighted values.
    pub(super) state: Buffer,
}

impl Subtree {
    /// For the caller to fill.
    pub(super) fn new(step: usize, rows: &ResultShape) -> Result<Self> {
        Ok(Self { step, state: Buffer::zeroed(rows.state_bytes())? })
    }

    /// The result over no keys.
    pub(super) fn empty(rows: &ResultShape) -> Result<Self> {
        let mut empty = Self::new(0, rows)?;
        empty.parts_mut(rows)[0].fill(f32::NEG_INFINITY);
        Ok(empty)
    }

    pub(super) fn parts_mut(&mut self, rows: &ResultShape) -> [&mut [f32]; 3] {
        let (maxima, rest) = self.state.as_mut_slice().split_at_mut(rows.count());
        let (sums, values) = rest.split_at_mut(rows.count());
        [maxima, sums, values]
    }

    /// Has the kernel write its unfinished state here.
    pub(super) fn output(&mut self, rows: &ResultShape) -> Result<Output<'_>> {
        let [maxima, sums, values] = self.parts_mut(rows);
        let softmax = [ViewMut::new(maxima, rows.shape())?, ViewMut::new(sums, rows.shape())?];
        let values = Output::new(ViewMut::new(values, rows.value_shape())?);
        Ok(Output { softmax: Some(softmax.map(RawMut::new)), ..values })
    }
}

/// The fewest subtrees that make up `steps`.
pub(super) fn cover(mut steps: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let height = steps.len().checked_ilog2()?.min(steps.start.trailing_zeros());
        let first = steps.start;
        steps.start += 1 << height;
        Some(first..steps.start)
    })
}

/// Merges the neighbours that meet within `steps`, lowest in the tree first. Any other pair must
/// wait, as one of the two may still have to merge with a step that is not here.
pub(super) fn fold(subtrees: &mut Vec<Subtree>, steps: Range<usize>, rows: &ResultShape) {
    while let Some((index, _)) = (subtrees.array_windows())
        .map(|[earlier, later]| meeting(earlier.step, later.step))
        .enumerate()
        .filter(|(_, meeting)| steps.start <= meeting.start && meeting.end <= steps.end)
        .min_by_key(|(_, meeting)| meeting.len())
    {
        let mut later = subtrees.remove(index + 1);
        let sides = [subtrees[index].parts_mut(rows), later.parts_mut(rows)];
        dispatch!(|s| merge(s, sides, rows.value_dim()));
    }
}

/// The least subtree that holds two different steps.
fn meeting(earlier: usize, later: usize) -> Range<usize> {
    let len = 2 << (earlier ^ later).ilog2();
    let first = earlier - earlier % len;
    first..first + len
}

#[inline(always)]
fn merge<S: Simd>(s: S, sides: [[&mut [f32]; 3]; 2], dim: usize) {
    let [[maxima, sums, values], [later_maxima, later_sums, later_values]] = sides;
    for row in 0..maxima.len() {
        let mut softmax = OnlineSoftmax { max: maxima[row], sum: sums[row] };
        let later = OnlineSoftmax { max: later_maxima[row], sum: later_sums[row] };
        let (keep, take) = softmax.merge_on(s, later);
        maxima[row] = softmax.max;
        sums[row] = softmax.sum;
        let ours = &mut values[row * dim..][..dim];
        let theirs = &later_values[row * dim..][..dim];
        each_vector!(S, dim, |lanes| {
            let values = [s.load(&ours[lanes()]), s.load(&theirs[lanes()])];
            s.store(&mut ours[lanes()], merge_values(s, values, [s.splat(keep), s.splat(take)]));
        });
    }
}
