//! The right operand, plain or packed.

use tilewise_dtypes::internal::{Format, error};
use tilewise_dtypes::{Element, ErrorKind, Result, View};
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::panel_range;

use super::blocks::PackedBlocks;
use super::elements::PackedElements;
use super::packed::{PackedMatrix, Packing};

/// The right operand of a product. A [`View`] or a `&`[`PackedMatrix`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a>(pub(super) Weights<'a>);

/// Each kind has a driver of its own.
#[derive(Clone, Copy, Debug)]
pub(super) enum Weights<'a> {
    Elements(Form<'a>),
    Blocks(&'a PackedBlocks),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Form<'a> {
    Plain(Raw<'a>),
    Packed(&'a PackedElements),
}

impl<'a, T: Element> From<View<'a, T>> for Matrix<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(Weights::Elements(Form::Plain(Raw::new(view))))
    }
}

impl<'a> From<&'a PackedMatrix> for Matrix<'a> {
    fn from(packed: &'a PackedMatrix) -> Self {
        Self(match &packed.0 {
            Packing::Elements(packed) => Weights::Elements(Form::Packed(packed)),
            Packing::Blocks(packed) => Weights::Blocks(packed),
        })
    }
}

impl<'a> Weights<'a> {
    /// Refuses block weights, where only the `expected` ones will do.
    pub(super) fn elements(self, expected: &str) -> Result<Form<'a>> {
        match self {
            Self::Elements(form) => Ok(form),
            Self::Blocks(packed) => {
                let message =
                    format_args!("b holds {}, but {expected} are expected", packed.format);
                Err(error(ErrorKind::Parameter, message))
            }
        }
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

    /// The largest magnitude that quantised weights may have.
    pub(super) fn largest_quantized(&self) -> u64 {
        match self {
            Self::Plain(_) => 128,
            Self::Packed(packed) => packed.largest_magnitude,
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
