//! The operands of a product, checked against each other.

use std::ops::Range;

use tilewise_dtypes::internal::{Block, Layout, Raw, RawMut, panel_range};
use tilewise_dtypes::{Element, MAX_RANK, Result, View, ensure};
use tilewise_simd::Format;
use tilewise_simd::tile::PANEL;

use super::PackedMatrix;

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

    /// Some rows of one panel of columns.
    #[inline]
    pub(super) fn block(&self, batch: usize, rows: Range<usize>, panel: usize) -> Block<'a> {
        match self {
            Self::Plain(view) => {
                let whole = matrix(view, batch);
                whole.part(rows, panel_range(panel, whole.shape()[1]))
            }
            Self::Packed(packed) => {
                let whole = packed.panel(panel);
                whole.part(rows, 0..whole.shape()[1])
            }
        }
    }
}

/// `c = a * b` for each matrix of a batch. `a` and a plain `b` have the leading axes of `c`.
pub(super) struct Product<'a> {
    pub(super) a: Raw<'a>,
    pub(super) b: Form<'a>,
    pub(super) c: &'a RawMut<'a>,
    pub(super) batches: usize,
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
}

impl<'a> Product<'a> {
    pub(super) fn new(mut a: Raw<'a>, mut b: Form<'a>, c: &'a RawMut<'a>) -> Result<Self> {
        let ([m, k], [rows, n]) = (last_two("a", a.shape())?, last_two("c", c.shape())?);
        let b_shape = match &b {
            Form::Plain(view) => last_two("b", view.shape())?,
            Form::Packed(packed) => packed.shape(),
        };
        ensure!(b_shape[0] == k, Shape, "a has {k} columns, but b has {} rows", b_shape[0]);
        ensure!(
            [m, b_shape[1]] == [rows, n],
            Shape,
            "c is {rows} x {n}, but the product is {m} x {}",
            b_shape[1]
        );

        let leading = &c.shape()[..c.shape().len() - 2];
        let batched = |argument: &str, layout: &Layout, matrix: [usize; 2]| {
            let mut shape = [0; MAX_RANK];
            shape[..leading.len()].copy_from_slice(leading);
            shape[leading.len()..][..2].copy_from_slice(&matrix);
            layout.broadcast(argument, &shape[..leading.len() + 2])
        };
        if a.shape()[..a.shape().len() - 2] != *leading {
            a.layout = batched("a", &a.layout, [m, k])?;
        }
        if let Form::Plain(view) = &mut b
            && view.shape()[..view.shape().len() - 2] != *leading
        {
            view.layout = batched("b", &view.layout, [k, n])?;
        }
        Ok(Self { a, b, c, batches: leading.iter().product(), m, n, k })
    }

    #[inline]
    pub(super) fn is_integer(&self) -> bool {
        !self.a.format.is_float()
    }

    /// Integers are multiplied two at a time, so their blocks are twice as deep.
    #[inline]
    pub(super) fn block_depth(&self) -> usize {
        if self.is_integer() { 2 * PANEL } else { PANEL }
    }
}

fn last_two(argument: &str, shape: &[usize]) -> Result<[usize; 2]> {
    ensure!(
        shape.len() >= 2,
        Shape,
        "{argument} has {} axes, but at least 2 are expected",
        shape.len()
    );
    Ok([shape[shape.len() - 2], shape[shape.len() - 1]])
}

/// The offset, shape and strides of one matrix of a batch.
#[inline]
pub(super) fn place(layout: &Layout, batch: usize) -> (usize, [usize; 2], [usize; 2]) {
    let (shape, strides, leading) = (layout.shape(), layout.strides(), layout.shape().len() - 2);
    (
        layout.offset_of(leading, batch),
        [shape[leading], shape[leading + 1]],
        [strides[leading], strides[leading + 1]],
    )
}

#[inline]
pub(super) fn matrix<'a>(view: &Raw<'a>, batch: usize) -> Block<'a> {
    let (offset, shape, strides) = place(&view.layout, batch);
    view.block(offset, shape, strides)
}
