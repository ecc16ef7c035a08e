//! The states of aligned powers of two of key blocks, and their merging along the kernel's tree.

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
    /// Any one of its key blocks, which is enough to place it in the tree.
    pub(super) key_block: usize,
    /// Every row's maximum, then every row's sum, then the rows of weighted values.
    pub(super) state: Buffer,
}

impl Subtree {
    /// For the caller to fill.
    pub(super) fn new(key_block: usize, rows: &ResultShape) -> Result<Self> {
        Ok(Self { key_block, state: Buffer::zeroed(rows.state_bytes())? })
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

/// The fewest subtrees that make up `key_blocks`.
pub(super) fn cover(mut key_blocks: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let height = key_blocks.len().checked_ilog2()?.min(key_blocks.start.trailing_zeros());
        let first = key_blocks.start;
        key_blocks.start += 1 << height;
        Some(first..key_blocks.start)
    })
}

/// Merges each pair of neighbours whose lowest common subtree lies within `key_blocks`, from the bottom
/// of the tree up. Any other pair has to wait, because one of the two may first have to merge with
/// a key block of another shard.
pub(super) fn fold(subtrees: &mut Vec<Subtree>, key_blocks: Range<usize>, rows: &ResultShape) {
    while let Some((index, _)) = (subtrees.array_windows())
        .map(|[earlier, later]| meeting(earlier.key_block, later.key_block))
        .enumerate()
        .filter(|(_, meeting)| key_blocks.start <= meeting.start && meeting.end <= key_blocks.end)
        .min_by_key(|(_, meeting)| meeting.len())
    {
        let mut later = subtrees.remove(index + 1);
        let sides = [subtrees[index].parts_mut(rows), later.parts_mut(rows)];
        dispatch!(|s| merge(s, sides, rows.value_dim()));
    }
}

/// The least subtree that holds two different key blocks.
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
