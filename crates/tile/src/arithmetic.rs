//! What a GEMM driver asks of a kind of product.

use tilewise_dtypes::Element;
use tilewise_strided::MatRef;

use crate::Lookahead;

/// How the operands of one kind of product are packed and multiplied.
pub trait Arithmetic {
    /// An element of packed A.
    type A: Element;
    /// An element of C, before any epilogue.
    type Sum: Element;
    /// The rows of B in a block, and so the elements in a packed row of A.
    const DEPTH: usize;

    /// Packs up to [`DEPTH`](Self::DEPTH) columns of A.
    fn pack(a: MatRef<'_>, packed: &mut [Self::A]);

    /// Multiplies the packed rows `a` by one block, into rows of [`PANEL`](crate::PANEL) sums.
    /// `staging` is twice [`STAGING`](crate::STAGING).
    fn multiply(
        a: &[Self::A],
        b: MatRef<'_>,
        sums: &mut [Self::Sum],
        accumulate: bool,
        staging: &mut [f32],
        ahead: &mut Lookahead,
    );

    /// Multiplies one packed row by a panel of any depth, if there is a faster way than block by
    /// block, and says whether it did. The bits are the same.
    fn multiply_row(
        _a: &[Self::A],
        _b: MatRef<'_>,
        _sums: &mut [Self::Sum],
        _staging: &mut [f32],
    ) -> bool {
        false
    }
}
