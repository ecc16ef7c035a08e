//! Views whose float type is known only at run time.

use std::{fmt, slice};

use crate::element::Viewed;
use crate::format::Format;
use crate::layout::Layout;
use crate::{AnyElement, AnyFloat, Result, View, ViewMut, ensure};

/// One of the [`Float`](crate::Float) types, as a value. `Display` gives its name in GGUF and safetensors files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FloatType {
    /// `f32`.
    F32,
    /// [`f16`](struct@crate::f16).
    F16,
    /// [`bf16`](crate::bf16).
    Bf16,
}

impl FloatType {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        self.format().size()
    }

    #[inline]
    pub(crate) const fn format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
        }
    }

    #[inline]
    const fn of(format: Format) -> Self {
        match format {
            Format::F16 => Self::F16,
            Format::Bf16 => Self::Bf16,
            _ => Self::F32,
        }
    }

    fn layout_over(self, bytes: &[u8], shape: &[usize], strides: &[usize]) -> Result<Layout> {
        let layout = Layout::strided(shape, strides, bytes.len() / self.size())?;
        ensure!(
            layout.count() == 0 || bytes.as_ptr().addr().is_multiple_of(self.size()),
            Strides,
            "bytes is not aligned to its elements of {} bytes",
            self.size()
        );
        Ok(layout)
    }
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["F32", "F16", "BF16"][*self as usize])
    }
}

/// Stands for the element type of a [`DynView`] or a [`DynViewMut`]. It has no values.
// Such a view holds its bytes as a slice of these.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Dynamic(u8);

// SAFETY: it is one byte, of any value.
unsafe impl Viewed for Dynamic {
    const STATIC_FORMAT: Option<Format> = None;
}
impl AnyElement for Dynamic {}
impl AnyFloat for Dynamic {}

/// A [`View`] of floats whose type is known only at run time. Every function that takes a view of
/// any float type takes one, so a caller needs no `match` on the type.
///
/// ```
/// use tilewise_dtypes::{DynView, FloatType, View, bf16};
///
/// let narrow = [bf16::ONE; 6];
/// let views: [DynView<'_>; 2] =
///     [View::new(&narrow, &[2, 3])?.erased(), View::new(&[1.0_f32; 6], &[2, 3])?.erased()];
/// assert_eq!(views[0].transposed().shape(), [3, 2]);
/// assert_eq!(views.map(|view| view.float_type()), [FloatType::Bf16, FloatType::F32]);
/// # Ok::<(), tilewise_dtypes::Error>(())
/// ```
pub type DynView<'a> = View<'a, Dynamic>;

/// A [`ViewMut`] of floats whose type is known only at run time.
pub type DynViewMut<'a> = ViewMut<'a, Dynamic>;

impl<'a> DynView<'a> {
    /// Views `bytes` as floats of some type. Strides count elements.
    ///
    /// # Errors
    ///
    /// As [`View::strided`], and if `bytes` is not aligned to the elements.
    pub fn from_bytes(
        float_type: FloatType,
        bytes: &'a [u8],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Ok(Self::of_bytes(float_type, bytes, float_type.layout_over(bytes, shape, strides)?))
    }

    /// The type of the elements.
    pub fn float_type(&self) -> FloatType {
        self.float_type.unwrap_or(FloatType::F32)
    }

    #[inline]
    fn of_bytes(float_type: FloatType, bytes: &'a [u8], layout: Layout) -> Self {
        // SAFETY: `Dynamic` is a transparent `u8`.
        let data = unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) };
        Self { data, layout, float_type: Some(float_type) }
    }
}

impl<'a> DynViewMut<'a> {
    /// Views `bytes` as floats of some type. Strides count elements.
    ///
    /// # Errors
    ///
    /// As [`ViewMut::strided`], and if `bytes` is not aligned to the elements.
    pub fn from_bytes(
        float_type: FloatType,
        bytes: &'a mut [u8],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = float_type.layout_over(bytes, shape, strides)?;
        layout.check_disjoint()?;
        Ok(Self::of_bytes(float_type, bytes, layout))
    }

    /// The type of the elements.
    pub fn float_type(&self) -> FloatType {
        self.as_view().float_type()
    }

    #[inline]
    fn of_bytes(float_type: FloatType, bytes: &'a mut [u8], layout: Layout) -> Self {
        // SAFETY: `Dynamic` is a transparent `u8`.
        let data = unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) };
        Self { data, layout, float_type: Some(float_type) }
    }
}

impl<'a, T: AnyFloat> View<'a, T> {
    /// The same view, with its element type as a run-time value.
    pub fn erased(self) -> DynView<'a> {
        let (bytes, format, layout) = untyped(self);
        DynView::of_bytes(FloatType::of(format), bytes, layout)
    }
}

impl<'a, T: AnyFloat> ViewMut<'a, T> {
    /// The same view, with its element type as a run-time value.
    pub fn erased(self) -> DynViewMut<'a> {
        let (bytes, format, layout) = untyped_mut(self);
        DynViewMut::of_bytes(FloatType::of(format), bytes, layout)
    }
}

/// The bytes, the element type and the layout of any view.
#[inline]
pub fn untyped<'a, T: AnyElement>(view: View<'a, T>) -> (&'a [u8], Format, Layout) {
    let View { data, layout, float_type } = view;
    // SAFETY: a `AnyElement` type has no padding.
    let bytes = unsafe { slice::from_raw_parts(data.as_ptr().cast(), size_of_val(data)) };
    (bytes, format_of::<T>(float_type), layout)
}

/// The bytes, the element type and the layout of any view.
#[inline]
pub fn untyped_mut<'a, T: AnyElement>(view: ViewMut<'a, T>) -> (&'a mut [u8], Format, Layout) {
    let ViewMut { data, layout, float_type } = view;
    // SAFETY: a `AnyElement` type has no padding, and accepts any bits.
    let bytes = unsafe { slice::from_raw_parts_mut(data.as_mut_ptr().cast(), size_of_val(data)) };
    (bytes, format_of::<T>(float_type), layout)
}

/// A dynamic view lacks a type only if it was made from an empty slice.
#[inline]
fn format_of<T: AnyElement>(float_type: Option<FloatType>) -> Format {
    T::STATIC_FORMAT.or(float_type.map(FloatType::format)).unwrap_or(Format::F32)
}
