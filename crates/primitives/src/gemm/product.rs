//! The operands of a product, checked against each other.

use std::ops::Range;

use tilewise_dtypes::internal::Layout;
use tilewise_dtypes::{MAX_RANK, Result, ensure};
use tilewise_strided::{MatRef, Placement, Raw, RawMut};

use super::batch::{Operands, RowOrder, fold_into_rows};
use super::matrix::Form;

/// `c = a * b` for each matrix of a batch. `a` and a plain `b` have the leading axes of `c`.
pub(super) struct Product<'a> {
    pub(super) a: Raw<'a>,
    pub(super) b: Form<'a>,
    pub(super) c: RawMut<'a>,
    pub(super) batches: usize,
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
}

impl<'a> Product<'a> {
    pub(super) fn new(mut a: Raw<'a>, mut b: Form<'a>, c: RawMut<'a>) -> Result<Self> {
        let b_shape = match &b {
            Form::Plain(view) => last_two("b", view.shape())?,
            Form::Packed(packed) => packed.shape,
        };
        let [m, n, k] = sizes(a.shape(), b_shape, c.shape())?;
        broadcast("a", &mut a.layout, c.shape())?;
        if let Form::Plain(view) = &mut b {
            broadcast("b", &mut view.layout, c.shape())?;
        }
        let batches = c.shape()[..c.shape().len() - 2].iter().product();
        Ok(Self { a, b, c, batches, m, n, k })
    }

    /// Makes one taller matrix of those that share their B. The `residual` has the shape of C.
    #[inline]
    pub(super) fn fold_batch(&mut self, residual: Option<&mut Raw<'_>>, order: RowOrder) {
        let b = if let Form::Plain(b) = &mut self.b { Some(&mut b.layout) } else { None };
        let residual = residual.map(|residual| &mut residual.layout);
        fold_into_rows(Operands { a: Some(&mut self.a.layout), b, residual }, &mut self.c, order);
        let [ref leading @ .., m, _] = *self.c.shape() else { unreachable!("C is a matrix") };
        self.batches = leading.iter().product();
        self.m = m;
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.c.layout().count() == 0
    }

    #[inline]
    pub(super) fn strip_of_a(&self, batch: usize, rows: &Range<usize>) -> MatRef<'a> {
        self.a.matrix(Placement::matrix_of(&self.a.layout, batch)).part(rows.clone(), 0..self.k)
    }
}

/// The `[m, n, k]` of operands with these shapes, if their matrices fit.
#[inline]
pub(super) fn sizes(a: &[usize], [depth, columns]: [usize; 2], c: &[usize]) -> Result<[usize; 3]> {
    let [m, k] = last_two("a", a)?;
    let [rows, n] = last_two("c", c)?;
    ensure!(depth == k, Shape, "a has {k} columns, but b has {depth} rows");
    ensure!(
        [m, columns] == [rows, n],
        Shape,
        "c is {rows} x {n}, but the product is {m} x {columns}"
    );
    Ok([m, n, k])
}

/// Gives an operand the leading axes of `c`. Both have at least two axes.
#[inline]
pub(super) fn broadcast(argument: &str, layout: &mut Layout, c: &[usize]) -> Result<()> {
    let leading = &c[..c.len() - 2];
    let (own, matrix) = layout.shape().split_at(layout.shape().len() - 2);
    if own != leading {
        let mut shape = [0; MAX_RANK];
        shape[..leading.len()].copy_from_slice(leading);
        shape[leading.len()..c.len()].copy_from_slice(matrix);
        *layout = layout.broadcast(argument, &shape[..c.len()])?;
    }
    Ok(())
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
