//! Treating the matrices of a batch that share their B as one taller matrix.
//!
//! A decode batch usually comes as `[32, 1, k]`. As 32 products it would read the weights 32 times,
//! and as one product of `[32, k]` it reads them once. A row's bits are the same either way.

use tilewise_dtypes::internal::{Layout, parts};
use tilewise_dtypes::{MAX_RANK, View};
use tilewise_strided::RawMut;

/// Whether the rows of a batch may be taken in another order.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowOrder {
    Any,
    /// Something is indexed by a row's place in the batch, such as its scale.
    Fixed,
}

/// The operands that have a layout, besides C. All have been broadcast to C's leading axes.
pub(super) struct Operands<'l> {
    pub(super) a: Option<&'l mut Layout>,
    pub(super) b: Option<&'l mut Layout>,
    pub(super) residual: Option<&'l mut Layout>,
}

/// An axis that counts rows or matrices, with its strides in A, B, the residual and C.
#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    strides: [usize; 4],
}

const B: usize = 1;
const UNIT: Axis = Axis { extent: 1, strides: [0; 4] };

/// Makes the matrices of a C that is not empty as few and as tall as the strides allow.
pub(super) fn fold_into_rows(mut operands: Operands<'_>, c: &mut RawMut<'_>, order: RowOrder) {
    // Packing can gather the rows of A from several matrices. So if A is the only operand whose
    // rows are unevenly spaced, as the last token of each sequence is, it keeps its own axes and
    // the others are still folded.
    let is_even = |layout: &Layout| {
        let rows = layout.axes().rev().skip(1).filter(|&(extent, _)| extent > 1);
        rows.clone()
            .zip(rows.skip(1))
            .all(|((extent, stride), (_, outer))| stride.wrapping_mul(extent) == outer)
    };
    let others = [Some(c.layout()), operands.residual.as_deref()];
    if operands.b.is_none() && others.into_iter().flatten().all(is_even) {
        operands.a.take_if(|a| !is_even(a));
    }
    fold(operands, c, order);
}

/// Merges the axes whose strides allow it, and makes the longest that shares a B the axis of rows.
fn fold(Operands { a, b, residual }: Operands<'_>, c: &mut RawMut<'_>, order: RowOrder) {
    let mut of_c = *c.layout();
    let mut layouts = [a, b, residual, Some(&mut of_c)];
    let row_axis = c.shape().len() - 2;

    let mut axes = [UNIT; MAX_RANK];
    let mut len = 0;
    for (index, &extent) in c.shape()[..=row_axis].iter().enumerate() {
        let mut strides =
            layouts.each_ref().map(|it| it.as_ref().map_or(0, |it| it.strides()[index]));
        if index == row_axis {
            strides[B] = 0;
        }
        match axes[..len].last_mut() {
            _ if extent == 1 => {}
            Some(outer) if outer.strides == strides.map(|stride| stride.wrapping_mul(extent)) => {
                *outer = Axis { extent: outer.extent * extent, strides };
            }
            _ => (axes[len], len) = (Axis { extent, strides }, len + 1),
        }
    }
    let first = if order == RowOrder::Fixed { len.saturating_sub(1) } else { 0 };
    let sharing = (first..len).filter(|&index| axes[index].strides[B] == 0);
    let Some(rows) = sharing.max_by_key(|&index| axes[index].extent) else { return };
    axes[rows..len].rotate_left(1);

    for (operand, layout) in layouts.iter_mut().enumerate() {
        let Some(layout) = layout else { continue };
        let mut shape = axes.map(|axis| axis.extent);
        let mut strides = axes.map(|axis| axis.strides[operand]);
        // B keeps its own rows, and every operand keeps its columns.
        let own = if operand == B { 2 } else { 1 };
        shape[len + 1 - own..=len].copy_from_slice(&layout.shape()[row_axis + 2 - own..]);
        strides[len + 1 - own..=len].copy_from_slice(&layout.strides()[row_axis + 2 - own..]);
        let any_size = View::strided(&[(); usize::MAX], &shape[..=len], &strides[..=len]);
        **layout = parts(&any_size.expect("it has the elements of a view")).1;
    }
    // SAFETY: merging and reordering axes reaches each of C's elements once, as before.
    unsafe { c.set_layout(of_c) };
}

#[cfg(test)]
mod tests {
    use tilewise_dtypes::ViewMut;

    use super::*;

    const PACKED: [usize; 2] = [99, 99];

    /// C's shape after folding, for a contiguous C and an A and a B with these leading strides.
    fn folded(rows: [usize; 3], a: [usize; 3], b: [usize; 2], order: RowOrder) -> Vec<usize> {
        let is_packed = b == PACKED;
        let shape = [rows[0], rows[1], rows[2], 1];
        let layout = |strides| parts(&View::strided(&[(); 9999], &shape, strides).unwrap()).1;
        let [a, b] = [[a[0], a[1], a[2], 1], [b[0], b[1], 1, 1]];
        let [mut a, mut b] = [layout(&a), layout(&b)];
        let mut out = vec![0.0_f32; shape.iter().product()];
        let mut c = RawMut::new(ViewMut::new(&mut out, &shape).unwrap());
        let operands =
            Operands { a: Some(&mut a), b: (!is_packed).then_some(&mut b), residual: None };
        fold_into_rows(operands, &mut c, order);
        c.shape().to_vec()
    }

    #[test]
    fn rows_that_share_their_weights_become_one_matrix() {
        use RowOrder::{Any, Fixed};
        assert_eq!(folded([1, 32, 1], [0, 77, 5], [0, 0], Fixed), [32, 1]);
        assert_eq!(folded([2, 4, 3], [12, 3, 1], [0, 0], Fixed), [24, 1]);
        assert_eq!(folded([2, 4, 3], [12, 3, 1], [9, 0], Any), [2, 12, 1]);
        assert_eq!(folded([2, 4, 3], [12, 3, 1], [9, 1], Any), [2, 4, 3, 1]);
        assert_eq!(folded([1, 32, 2], [0, 9, 1], [0, 0], Any), [2, 32, 1]);
        assert_eq!(folded([1, 32, 2], [0, 9, 1], [0, 0], Fixed), [32, 2, 1]);
        assert_eq!(folded([1, 32, 2], [0, 9, 1], PACKED, Any), [64, 1]);
    }
}
