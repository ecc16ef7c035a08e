//! Borrowed tensors.

use std::fmt;
use std::ops::Range;

use crate::layout::Layout;
use crate::{FloatType, Result};

/// A borrowed tensor: a slice with a shape and strides, checked when built.
///
/// Strides count elements. They may be zero, which repeats data, but not negative.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) layout: Layout,
    /// Set if `data` is the bytes of floats of this type.
    pub(crate) float_type: Option<FloatType>,
}

/// A borrowed tensor that can be written. No two of its indices share an element.
pub struct ViewMut<'a, T> {
    pub(crate) data: &'a mut [T],
    pub(crate) layout: Layout,
    /// Set if `data` is the bytes of floats of this type.
    pub(crate) float_type: Option<FloatType>,
}

/// The methods that read the same for both kinds of view.
macro_rules! shared_methods {
    ($view:ident, $($borrow:tt)+) => {
        impl<'a, T> $view<'a, T> {
            /// Views all of `data` in row-major order.
            ///
            /// # Errors
            ///
            /// Unless `shape` has exactly `data.len()` elements, and at most 8 axes.
            #[inline]
            pub fn new(data: $($borrow)+ [T], shape: &[usize]) -> Result<Self> {
                Ok(Self { layout: Layout::row_major(shape, data.len())?, data, float_type: None })
            }

            /// The extent of each axis.
            pub fn shape(&self) -> &[usize] {
                self.layout.shape()
            }

            /// The elements between neighbours along each axis.
            pub fn strides(&self) -> &[usize] {
                self.layout.strides()
            }

            /// Reorders the axes: axis `i` of the result is axis `order[i]` of `self`.
            ///
            /// # Errors
            ///
            /// Unless `order` names each axis once.
            #[inline]
            pub fn permuted(self, order: &[usize]) -> Result<Self> {
                Ok(Self { layout: self.layout.permuted(order)?, ..self })
            }

            /// Gives the same elements, in row-major order, another shape. Nothing is copied.
            ///
            /// # Errors
            ///
            /// If the number of elements differs, or if axes would have to merge that are not evenly
            /// spaced, as after a transpose.
            #[doc(alias = "reshape")]
            pub fn reshaped(self, shape: &[usize]) -> Result<Self> {
                Ok(Self { layout: self.layout.reshaped(shape)?, ..self })
            }

            /// Swaps the last two axes, if there are two.
            #[must_use]
            pub fn transposed(self) -> Self {
                Self { layout: self.layout.transposed(), ..self }
            }

            /// Keeps `range` of one axis.
            ///
            /// # Errors
            ///
            /// If the axis or the range is out of bounds.
            pub fn narrowed(self, axis: usize, range: Range<usize>) -> Result<Self> {
                let (layout, offset) = self.layout.narrowed(axis, range)?;
                let data: $($borrow)+ [T] = self.data;
                let data = Skip::skip(data, offset * self.float_type.map_or(1, FloatType::size));
                Ok(Self { layout, data, float_type: self.float_type })
            }

            /// Keeps one index of an axis, and drops the axis.
            ///
            /// # Errors
            ///
            /// If the axis or the index is out of bounds.
            pub fn selected(self, axis: usize, index: usize) -> Result<Self> {
                let one = self.narrowed(axis, index..index.wrapping_add(1))?;
                Ok(Self { layout: one.layout.without_axis(axis), ..one })
            }
        }

        impl<'a, T> From<$($borrow)+ [T]> for $view<'a, T> {
            /// Views a slice as one axis.
            fn from(data: $($borrow)+ [T]) -> Self {
                Self { layout: Layout::line(data.len()), data, float_type: None }
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut fields = f.debug_struct(stringify!($view));
                fields.field("shape", &self.shape()).field("strides", &self.strides()).finish_non_exhaustive()
            }
        }
    };
}

shared_methods!(View, &'a);
shared_methods!(ViewMut, &'a mut);

impl<'a, T> View<'a, T> {
    /// Views `data` with the given strides. The first element is `data[0]`.
    ///
    /// # Errors
    ///
    /// If the view would reach outside `data`, or has more than 8 axes.
    pub fn strided(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self { layout: Layout::strided(shape, strides, data.len())?, data, float_type: None })
    }

    /// Repeats axes of extent 1, and adds leading axes, to reach `shape`, as NumPy does.
    ///
    /// # Errors
    ///
    /// If another extent differs.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.broadcast("the view", shape)?, ..self })
    }

    /// The element at `index`, if that is in range and the view is no [`DynView`](crate::DynView).
    pub fn get(&self, index: &[usize]) -> Option<&'a T> {
        self.layout
            .offset(index)
            .filter(|_| self.float_type.is_none())
            .map(|offset| &self.data[offset])
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// Views `data` with the given strides. The first element is `data[0]`.
    ///
    /// # Errors
    ///
    /// As [`View::strided`], and unless each stride clears all that the smaller strides reach.
    pub fn strided(data: &'a mut [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        let layout = Layout::strided(shape, strides, data.len())?;
        layout.check_disjoint()?;
        Ok(Self { data, layout, float_type: None })
    }

    /// Lends the view for reading.
    pub fn as_view(&self) -> View<'_, T> {
        View { data: self.data, layout: self.layout, float_type: self.float_type }
    }

    /// Lends the view to a call that takes one by value.
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut { data: self.data, layout: self.layout, float_type: self.float_type }
    }
}

/// Drops the front of either kind of slice.
trait Skip {
    fn skip(self, count: usize) -> Self;
}

impl<T> Skip for &[T] {
    fn skip(self, count: usize) -> Self {
        &self[count..]
    }
}

impl<T> Skip for &mut [T] {
    fn skip(self, count: usize) -> Self {
        &mut self[count..]
    }
}

/// The slice and the layout of a view.
#[inline]
pub fn parts<'a, T>(view: &View<'a, T>) -> (&'a [T], Layout) {
    (view.data, view.layout)
}

/// The slice and the layout of a view.
#[inline]
pub fn parts_mut<T>(view: ViewMut<'_, T>) -> (&mut [T], Layout) {
    (view.data, view.layout)
}
