//! The operands of a product, checked against each other.

use std::ops::Range;

use tilewise_dtypes::internal::Layout;
use tilewise_dtypes::{MAX_RANK, Result, ensure};
use tilewise_strided::{MatRef, Placement, Raw, RawMut};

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
        let [m, k] = last_two("a", a.shape())?;
        let [rows, n] = last_two("c", c.shape())?;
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
        let batches = leading.iter().product();
        Ok(Self { a, b, c, batches, m, n, k })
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

fn last_two(argument: &str, shape: &[usize]) -> Result<[usize; 2]> {
    ensure!(
        shape.len() >= 2,
        Shape,
        "{argument} has {} axes, but at least 2 are expected",
        shape.len()
    );
    Ok([shape[shape.len() - 2], shape[shape.len() - 1]])
}
