//! Shapes and strides.

use std::array::from_fn;
use std::ops::Range;

use crate::checks::element_count;
use crate::{Result, ensure};

/// The most axes that a view can have.
pub const MAX_RANK: usize = 8;

/// A shape with strides in elements. Its element count and its span both fit in `usize`.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    #[inline]
    pub(crate) fn line(len: usize) -> Self {
        let mut layout = Self { rank: 1, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[0] = len;
        layout.strides[0] = 1;
        layout
    }

    // Inlined, a shape of known rank becomes a few stores, and no layout is copied on the way.
    #[inline]
    pub(crate) fn row_major(shape: &[usize], len: usize) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        let count = layout.count();
        ensure!(count == len, Shape, "data has {len} elements, but shape {shape:?} has {count}");
        let mut stride = 1;
        for axis in (0..shape.len()).rev() {
            layout.strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Ok(layout)
    }

    pub(crate) fn strided(shape: &[usize], strides: &[usize], len: usize) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        ensure!(
            strides.len() == shape.len(),
            Shape,
            "strides has {} axes, but shape has {}",
            strides.len(),
            shape.len()
        );
        layout.strides[..shape.len()].copy_from_slice(strides);
        if layout.count() > 0 {
            let span = layout.axes().fold(1, |span: u128, (extent, stride)| {
                span + (extent as u128 - 1) * stride as u128
            });
            ensure!(
                span <= len as u128,
                Strides,
                "data has {len} elements, but shape {shape:?} with strides {strides:?} spans {span}"
            );
        } else {
            // Nothing bounds an empty view's strides, and no offset may come of them.
            layout.strides = [0; MAX_RANK];
        }
        Ok(layout)
    }

    #[inline]
    fn with_shape(shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, Shape, "shape has {rank} axes, but the limit is {MAX_RANK}");
        let shape: [usize; MAX_RANK] = from_fn(|axis| shape.get(axis).copied().unwrap_or(1));
        // Leaving out the zeros makes every partial product safe as well.
        element_count("shape", &shape.map(|extent| extent.max(1))[..rank])?;
        Ok(Self { rank, shape, strides: [0; MAX_RANK] })
    }

    /// Passes if each stride clears everything that the smaller strides reach.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        let mut axes = [(0, 0); MAX_RANK];
        for (axis, (extent, stride)) in axes.iter_mut().zip(self.axes()) {
            *axis = (stride, extent);
        }
        axes.sort_unstable();
        let mut span = 1;
        for (stride, extent) in
            axes.into_iter().filter(|&(_, extent)| extent > 1 && self.count() > 0)
        {
            ensure!(
                stride >= span,
                Strides,
                "an output of shape {:?} with strides {:?} overlaps itself",
                self.shape(),
                self.strides()
            );
            span += (extent - 1) * stride;
        }
        Ok(())
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The stride of each axis.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The extent and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The offset of the `flat`th index, in row-major order, of the first `leading` axes.
    #[inline]
    pub fn offset_of(&self, leading: usize, mut flat: usize) -> usize {
        let mut offset = 0;
        for axis in (1..leading).rev() {
            offset += flat % self.shape[axis] * self.strides[axis];
            flat /= self.shape[axis];
        }
        offset + flat * self.strides[0]
    }

    /// The offset of `index`, if it is in range.
    pub(crate) fn offset(&self, index: &[usize]) -> Option<usize> {
        let inside = index.len() == self.rank
            && index.iter().zip(self.shape()).all(|(i, extent)| i < extent);
        inside.then(|| index.iter().zip(self.strides()).map(|(i, stride)| i * stride).sum())
    }

    #[inline]
    pub(crate) fn permuted(&self, order: &[usize]) -> Result<Self> {
        let valid = order.len() == self.rank && (0..self.rank).all(|axis| order.contains(&axis));
        ensure!(valid, Index, "order {order:?} is not a permutation of {} axes", self.rank);
        let mut layout = *self;
        for (to, &from) in order.iter().enumerate() {
            layout.shape[to] = self.shape[from];
            layout.strides[to] = self.strides[from];
        }
        Ok(layout)
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        let [count, new_count] = [self.count(), layout.count()];
        ensure!(
            count == new_count,
            Shape,
            "the view has {count} elements, but shape {shape:?} has {new_count}"
        );
        if count == 0 {
            return Ok(layout);
        }
        // From the innermost, each new axis takes its extent out of a run of evenly spaced elements.
        let mut old_axes = self.axes().rev().filter(|&(extent, _)| extent > 1);
        let (mut run, mut stride) = (1_usize, 1_usize);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            while !run.is_multiple_of(extent)
                && let Some((old_extent, old_stride)) = old_axes.next()
            {
                if run == 1 {
                    stride = old_stride;
                }
                ensure!(
                    stride.checked_mul(run) == Some(old_stride),
                    Strides,
                    "a view of shape {:?} with strides {:?} needs a copy to get shape {shape:?}",
                    self.shape(),
                    self.strides()
                );
                run *= old_extent;
            }
            layout.strides[axis] = stride;
            (run, stride) = (run / extent, stride.saturating_mul(extent));
        }
        Ok(layout)
    }

    #[inline]
    pub(crate) fn transposed(mut self) -> Self {
        if self.rank >= 2 {
            self.shape.swap(self.rank - 2, self.rank - 1);
            self.strides.swap(self.rank - 2, self.rank - 1);
        }
        self
    }

    /// The narrowed layout, and the offset of its first element.
    pub(crate) fn narrowed(mut self, axis: usize, range: Range<usize>) -> Result<(Self, usize)> {
        ensure!(axis < self.rank, Index, "axis is {axis}, but the view has {} axes", self.rank);
        let extent = self.shape[axis];
        ensure!(
            range.start <= range.end && range.end <= extent,
            Index,
            "range is {range:?}, but axis {axis} has extent {extent}"
        );
        self.shape[axis] = range.len();
        Ok((self, if self.count() == 0 { 0 } else { range.start * self.strides[axis] }))
    }

    pub(crate) fn without_axis(mut self, axis: usize) -> Self {
        self.shape.copy_within(axis + 1.., axis);
        self.strides.copy_within(axis + 1.., axis);
        self.shape[MAX_RANK - 1] = 1;
        self.rank -= 1;
        self
    }

    /// Repeats axes of extent 1, and adds leading ones, as NumPy does.
    ///
    /// # Errors
    ///
    /// If the shapes do not broadcast; the message calls the view `argument`.
    pub fn broadcast(&self, argument: &str, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        let fits = self.rank <= shape.len()
            && self
                .shape()
                .iter()
                .rev()
                .zip(shape.iter().rev())
                .all(|(from, to)| from == to || *from == 1);
        ensure!(
            fits,
            Shape,
            "{argument} has shape {:?}, which does not broadcast to {shape:?}",
            self.shape()
        );
        for (to, (extent, stride)) in
            layout.strides[shape.len() - self.rank..].iter_mut().zip(self.axes())
        {
            *to = if extent == 1 { 0 } else { stride };
        }
        Ok(layout)
    }
}
