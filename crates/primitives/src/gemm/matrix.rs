//! The right operand, plain or packed.

use std::fmt;

use tilewise_dtypes::{AnyElement, Result, View, ensure};
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::blocks::BlockPanel;
use tilewise_tile::{Panel, WeightKind, panel_range};

use super::packed::{PackedMatrix, Packing};
use super::packed_blocks::PackedBlocks;
use super::packed_elements::PackedElements;

/// The right operand of a product. A [`View`] or a `&`[`PackedMatrix`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a>(pub(super) MatrixB<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum MatrixB<'a> {
    Plain(Raw<'a>),
    Elements(&'a PackedElements),
    Blocks(&'a PackedBlocks),
}

impl<'a, T: AnyElement> From<View<'a, T>> for Matrix<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(MatrixB::Plain(Raw::new(view)))
    }
}

impl<'a> From<&'a PackedMatrix> for Matrix<'a> {
    fn from(packed: &'a PackedMatrix) -> Self {
        Self(packed.as_b())
    }
}

impl PackedMatrix {
    pub(super) fn as_b(&self) -> MatrixB<'_> {
        match &self.0 {
            Packing::Elements(packed) => MatrixB::Elements(packed),
            Packing::Blocks(packed) => MatrixB::Blocks(packed),
        }
    }
}

impl<'a> MatrixB<'a> {
    #[inline]
    pub(super) fn kind(&self) -> WeightKind {
        match self {
            Self::Plain(view) => WeightKind::Elements(view.format),
            Self::Elements(packed) => WeightKind::Elements(packed.format),
            Self::Blocks(packed) => WeightKind::Blocks(packed.spec.format.block_len()),
        }
    }

    /// A packed matrix has two axes.
    #[inline]
    pub(super) fn shape(&self) -> &[usize] {
        match self {
            Self::Plain(view) => view.shape(),
            Self::Elements(packed) => &packed.shape,
            Self::Blocks(packed) => &packed.shape,
        }
    }

    /// A scale for each column, if the matrix is quantised to `i8`.
    #[inline]
    pub(super) fn scales(&self) -> Option<&'a [f32]> {
        if let Self::Elements(packed) = self { packed.scales.as_deref() } else { None }
    }

    #[inline]
    pub(super) fn is_packed(&self) -> bool {
        !matches!(self, Self::Plain(_))
    }

    /// Whether each block has to be transposed before it is multiplied.
    pub(super) fn is_transposed(&self) -> bool {
        matches!(self, Self::Plain(view) if view.layout.strides().last() != Some(&1))
    }

    /// Refuses integers that stand for no floats.
    #[inline]
    pub(super) fn check_is_real(&self) -> Result<()> {
        let is_integer = matches!(self.kind(), WeightKind::Elements(format) if !format.is_float());
        ensure!(
            !is_integer || self.scales().is_some(),
            Parameter,
            "b holds {self}, but floats or quantised weights are expected"
        );
        Ok(())
    }
}

/// The name of the element type or the block format.
impl fmt::Display for MatrixB<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(Raw { format, .. }) | Self::Elements(PackedElements { format, .. }) => {
                f.write_str(format.name())
            }
            Self::Blocks(packed) => packed.spec.format.fmt(f),
        }
    }
}

/// A panel in the form that some micro-kernels take.
pub(super) trait PanelOfB<'a>: Panel {
    /// One panel of one matrix of a batch. Panics unless the kernel was chosen for `b`.
    fn of(b: &MatrixB<'a>, matrix: usize, panel: usize) -> Self;
}

impl<'a> PanelOfB<'a> for MatRef<'a> {
    #[inline]
    fn of(b: &MatrixB<'a>, matrix: usize, panel: usize) -> Self {
        match b {
            MatrixB::Plain(view) => {
                let whole = view.matrix(Placement::matrix_of(&view.layout, matrix));
                let [k, n] = whole.shape();
                whole.part(0..k, panel_range(panel, n))
            }
            MatrixB::Elements(packed) => packed.panel(panel),
            MatrixB::Blocks(_) => unreachable!("the kernel was chosen for elements"),
        }
    }
}

impl<'a> PanelOfB<'a> for BlockPanel<'a> {
    #[inline]
    fn of(b: &MatrixB<'a>, _: usize, panel: usize) -> Self {
        let MatrixB::Blocks(packed) = b else { unreachable!("the kernel was chosen for blocks") };
        packed.panel(panel)
    }
}
