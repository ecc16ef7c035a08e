//! The operands of a product, checked against each other.

use tilewise_dtypes::internal::Layout;
use tilewise_dtypes::{MAX_RANK, Result, ensure};
use tilewise_strided::{Raw, RawMut};

use super::batch::{Operands, RowOrder, fold_into_rows};
use super::matrix::MatrixB;
use crate::routing::Expert;

/// `c = a * b` for each group of rows. Rows are numbered through all the matrices of a batch.
pub(super) struct Problem<'a> {
    pub(super) b: MatrixB<'a>,
    pub(super) c: RawMut<'a>,
    pub(super) groups: Groups<'a>,
    /// The row of A for each row of C, if those are not the same.
    pub(super) sources: Option<&'a [usize]>,
    /// The columns of C, and of the B that one group meets.
    pub(super) n: usize,
    pub(super) k: usize,
}

/// Sets of adjacent rows that meet the same weights. A plain product is one group.
#[derive(Clone, Copy)]
pub(super) enum Groups<'a> {
    /// A batch of `count` matrices of `rows` rows each. An unpacked B has one matrix for each.
    Matrices { count: usize, rows: usize },
    /// Rows of one matrix. Each expert has its own columns of B.
    Experts(&'a [Expert]),
}

impl<'a> Problem<'a> {
    /// Checks a batch of products, with an A of the shape `a`. A plain B gets the leading axes of `c`.
    #[inline]
    pub(super) fn dense(a: &[usize], mut b: MatrixB<'a>, c: RawMut<'a>) -> Result<Self> {
        let [depth, columns] = last_two("b", b.shape())?;
        let [m, k] = last_two("a", a)?;
        let [rows, n] = last_two("c", c.shape())?;
        ensure!(depth == k, Shape, "a has {k} columns, but b has {depth} rows");
        ensure!(
            [m, columns] == [rows, n],
            Shape,
            "c is {rows} x {n}, but the product is {m} x {columns}"
        );
        if let MatrixB::Plain(view) = &mut b {
            broadcast("b", &mut view.layout, c.shape())?;
        }
        Ok(Self { b, groups: matrices_of(&c), c, sources: None, n, k })
    }

    /// Makes one taller matrix of those that share their B. `a` and `residual` have C's leading axes.
    #[inline]
    pub(super) fn fold_batch(
        &mut self,
        a: Option<&mut Raw<'_>>,
        residual: Option<&mut Raw<'_>>,
        order: RowOrder,
    ) {
        if matches!(self.groups, Groups::Matrices { count: 2.., .. }) && !self.is_empty() {
            let b = if let MatrixB::Plain(b) = &mut self.b { Some(&mut b.layout) } else { None };
            let [a, residual] = [a.map(|a| &mut a.layout), residual.map(|it| &mut it.layout)];
            fold_into_rows(Operands { a, b, residual }, &mut self.c, order);
            self.groups = matrices_of(&self.c);
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.c.layout().count() == 0
    }

    /// The row of A that makes a row of C.
    #[inline]
    pub(super) fn source(&self, row: usize) -> usize {
        self.sources.map_or(row, |sources| sources[row])
    }
}

#[inline]
fn matrices_of(c: &RawMut<'_>) -> Groups<'static> {
    let [ref leading @ .., rows, _] = *c.shape() else { unreachable!("C is a matrix") };
    Groups::Matrices { count: leading.iter().product(), rows }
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
    let rank = shape.len();
    ensure!(rank >= 2, Shape, "{argument} has {rank} axes, but at least 2 are expected");
    Ok([shape[rank - 2], shape[rank - 1]])
}
