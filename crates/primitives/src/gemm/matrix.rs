//! The right operand, plain or packed.

use tilewise_dtypes::internal::Format;
use tilewise_dtypes::{Element, View};
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::panel_range;

use super::packed::PackedMatrix;

/// The right operand of a product. A [`View`] or a `&`[`PackedMatrix`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a>(pub(super) Form<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Form<'a> {
    Plain(Raw<'a>),
    Packed(&'a PackedMatrix),
}

impl<'a, T: Element> From<View<'a, T>> for Matrix<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(Form::Plain(Raw::new(view)))
    }
}

impl<'a> From<&'a PackedMatrix> for Matrix<'a> {
    fn from(packed: &'a PackedMatrix) -> Self {
        Self(Form::Packed(packed))
    }
}

impl<'a> Form<'a> {
    pub(super) fn format(&self) -> Format {
        match self {
            Self::Plain(view) => view.format,
            Self::Packed(packed) => packed.format,
        }
    }

    /// A scale for each column, if the matrix is quantised.
    pub(super) fn scales(&self) -> Option<&'a [f32]> {
        match self {
            Self::Plain(_) => None,
            Self::Packed(packed) => packed.scales.as_deref(),
        }
    }

    /// Whether blocks can be multiplied where they lie.
    pub(super) fn has_contiguous_rows(&self) -> bool {
        match self {
            Self::Plain(view) => view.layout.strides().last() == Some(&1),
            Self::Packed(_) => true,
        }
    }

    /// One panel of one matrix of the batch.
    #[inline]
    pub(super) fn panel(&self, batch: usize, panel: usize) -> MatRef<'a> {
        match self {
            Self::Plain(view) => {
                let whole = view.matrix(Placement::matrix_of(&view.layout, batch));
                let [k, n] = whole.shape();
                whole.part(0..k, panel_range(panel, n))
            }
            Self::Packed(packed) => packed.panel(panel),
        }
    }
}
