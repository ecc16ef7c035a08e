//! Copies, conversions, transposes and gathers.

use tilewise_dtypes::internal::{Layout, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Element, Float, MAX_RANK, Result, View, ViewMut, ensure};
use tilewise_strided::{Axis, Placement, Raw, RawMut, merge_axes};

use crate::rows::{read_row, write_row};
use crate::work::{Batches, GRAIN};

/// The side of a block that is transposed at once. Its input and its output take 16 KiB each, so
/// both fit in L1.
const SIDE: usize = 64;

/// Copies between two views of one shape, with any strides.
///
/// # Errors
///
/// If the shapes differ.
pub fn copy<T: Element>(x: View<'_, T>, out: ViewMut<'_, T>) -> Result<()> {
    copy_raw(&Raw::new(x), RawMut::new(out))
}

/// Copies `x` so that axis `i` of `out` is axis `order[i]` of `x`, as NumPy's `transpose` does.
///
/// # Errors
///
/// If `order` is not a permutation of the axes, or `out` does not have the permuted shape.
pub fn transpose<T: Element>(x: View<'_, T>, order: &[usize], out: ViewMut<'_, T>) -> Result<()> {
    copy(x.permuted(order)?, out)
}

/// Converts among the float types, rounding to nearest even and keeping NaN.
///
/// # Errors
///
/// If the lengths differ.
pub fn convert<T: Float, U: Float>(x: &[T], out: &mut [U]) -> Result<()> {
    same_len("out", out.len(), x.len())?;
    copy_raw(&Raw::new(x.into()), RawMut::slice(out))
}

/// Copies row `ids[i]` of `table` to row `i` of `out`, converting: an embedding lookup.
///
/// # Errors
///
/// If an id is out of range, or `out` is not `[ids.len(), table's columns]`.
pub fn gather_rows<T: AnyFloat, U: AnyFloat>(
    table: View<'_, T>,
    ids: &[u32],
    out: ViewMut<'_, U>,
) -> Result<()> {
    gather_raw(&Raw::new(table), ids, RawMut::new(out))
}

fn gather_raw(table: &Raw<'_>, ids: &[u32], out: RawMut<'_>) -> Result<()> {
    let [rows, columns] = matrix_shape("table", table.shape())?;
    same_shape("out", out.shape(), &[ids.len(), columns])?;
    check_ids("ids", ids, rows)?;
    Batches::new(ids.len(), columns).run(&|batch| {
        for row in batch {
            // SAFETY: each row is in one batch, and the view does not overlap itself.
            tilewise_strided::copy(read_row(table, ids[row] as usize), unsafe {
                write_row(&out, row)
            });
        }
    });
    Ok(())
}

pub(crate) fn matrix_shape(argument: &str, shape: &[usize]) -> Result<[usize; 2]> {
    ensure!(shape.len() == 2, Shape, "{argument} has {} axes, but 2 are expected", shape.len());
    Ok([shape[0], shape[1]])
}

pub(crate) fn check_ids(argument: &str, ids: &[u32], limit: usize) -> Result<()> {
    for (i, &id) in ids.iter().enumerate() {
        ensure!(
            (id as usize) < limit,
            Index,
            "{argument}[{i}] is {id}, but there are only {limit} to choose from"
        );
    }
    Ok(())
}

/// An axis, with its strides in the input and the output.
#[derive(Clone, Copy)]
struct CopyAxis {
    extent: usize,
    from: usize,
    to: usize,
}

/// The axes from the output's innermost outwards, with neighbours merged, padded with axes of extent 1.
fn copy_axes(x: &Raw<'_>, out: &Layout) -> [CopyAxis; MAX_RANK] {
    let mut axes = [Axis::UNIT; MAX_RANK];
    for (axis, ((extent, from), (_, to))) in axes.iter_mut().zip(x.layout.axes().zip(out.axes())) {
        *axis = Axis { extent, strides: [to, from, 0] };
    }
    merge_axes(&mut axes).0.map(|Axis { extent, strides: [to, from, _] }| CopyAxis {
        extent,
        from,
        to,
    })
}

pub(crate) fn copy_raw(x: &Raw<'_>, out: RawMut<'_>) -> Result<()> {
    same_shape("out", out.shape(), x.shape())?;
    if x.layout.count() == 0 {
        return Ok(());
    }
    // Blocks span the output's innermost axis and the input's, so both sides use whole cache lines.
    let mut axes = copy_axes(x, out.layout());
    let transposed = (1..MAX_RANK)
        .find(|&axis| axes[0].from > 1 && axes[axis].from == 1 && axes[axis].extent > 1);
    axes.swap(1, transposed.unwrap_or(1));
    let [columns, rows, outer @ ..] = axes;
    let width = columns.extent.min(if transposed.is_some() { SIDE } else { GRAIN / 2 });
    let height = rows.extent.min((SIDE * SIDE / width).max(1));
    let across = columns.extent.div_ceil(width);
    let down = rows.extent.div_ceil(height);

    let blocks = across * down * outer.iter().map(|axis| axis.extent).product::<usize>();
    Batches::new(blocks, width * height).run(&|batch| {
        for block in batch {
            let column = block % across * width;
            let row = block / across % down * height;
            let mut rest = block / across / down;
            let mut from = row * rows.from + column * columns.from;
            let mut to = row * rows.to + column * columns.to;
            for axis in outer.iter().filter(|axis| axis.extent > 1) {
                from += rest % axis.extent * axis.from;
                to += rest % axis.extent * axis.to;
                rest /= axis.extent;
            }
            let shape = [height.min(rows.extent - row), width.min(columns.extent - column)];
            // SAFETY: the blocks partition the indices, and the view does not overlap itself.
            tilewise_strided::copy(
                x.matrix(Placement { offset: from, shape, strides: [rows.from, columns.from] }),
                unsafe {
                    out.matrix(Placement { offset: to, shape, strides: [rows.to, columns.to] })
                },
            );
        }
    });
    Ok(())
}
