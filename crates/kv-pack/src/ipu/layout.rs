//! Panels, and the packed forms of Q, K and V.

use std::ops::Range;

use tilewise_dtypes::internal::{element_count, parts, parts_mut, same_len, same_shape};
use tilewise_dtypes::{Element, Result, View, ViewMut, ensure};

/// The columns in a panel, and the channels of the AMP unit.
const SIDE: usize = 16;

/// The logical index that a load channel of the AMP unit holds. Each group of 16 is permuted alike.
pub const fn channel_to_logical(channel: usize) -> usize {
    (channel & !0b1110) | ((channel & 0b0010) << 2) | ((channel & 0b1100) >> 1)
}

/// The inverse of [`channel_to_logical`], which has order three and so is not its own inverse.
pub const fn logical_to_channel(logical: usize) -> usize {
    channel_to_logical(channel_to_logical(logical))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Order {
    Panels,
    Keys,
    Values,
}

/// Where each element of a `[rows, columns]` matrix lies in a padded, packed buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    order: Order,
    shape: [usize; 2],
    padded: [usize; 2],
}

/// Some rows of a buffer in the [`Layout::panels`] layout, from some column on.
#[derive(Clone, Debug)]
#[must_use]
pub struct Shard<'a, T> {
    data: &'a [T],
    height: usize,
    rows: Range<usize>,
    column_offset: usize,
}

impl<'a, T> Shard<'a, T> {
    /// All of a shard that is `height` rows high.
    pub fn new(data: &'a [T], height: usize) -> Self {
        Self { data, height, rows: 0..height, column_offset: 0 }
    }

    /// Takes only these rows.
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { rows, ..self }
    }

    /// Starts at this column, where the head starts. Any column will do.
    pub fn column_offset(self, column_offset: usize) -> Self {
        Self { column_offset, ..self }
    }
}

impl Layout {
    /// Panels of 16 columns, one after another, each holding every row.
    ///
    /// # Errors
    ///
    /// If the size overflows.
    pub fn panels(rows: usize, columns: usize) -> Result<Self> {
        Self::queries([rows, columns], element_count("columns", &[columns.div_ceil(SIDE), SIDE])?)
    }

    /// Queries of `shape` `[tokens, head_dim]`: panels, padded to `padded_head_dim` columns.
    ///
    /// # Errors
    ///
    /// Unless the padded size is a multiple of 16 that holds the head.
    pub fn queries(shape: [usize; 2], padded_head_dim: usize) -> Result<Self> {
        Self::new(Order::Panels, shape, [shape[0], padded_head_dim])
    }

    /// Keys of `shape` `[tokens, head_dim]` in a block of `padded` `[block_tokens, padded_head_dim]`:
    /// 16 x 16 weight panels, with a token in each load channel.
    ///
    /// # Errors
    ///
    /// Unless both padded sizes are multiples of 16 that hold `shape`.
    pub fn keys(shape: [usize; 2], padded: [usize; 2]) -> Result<Self> {
        Self::new(Order::Keys, shape, padded)
    }

    /// Values: like [`keys`](Self::keys), with a column in each load channel.
    ///
    /// # Errors
    ///
    /// Unless both padded sizes are multiples of 16 that hold `shape`.
    pub fn values(shape: [usize; 2], padded: [usize; 2]) -> Result<Self> {
        Self::new(Order::Values, shape, padded)
    }

    fn new(order: Order, shape: [usize; 2], padded: [usize; 2]) -> Result<Self> {
        let whole = padded[1].is_multiple_of(SIDE)
            && (order == Order::Panels || padded[0].is_multiple_of(SIDE));
        ensure!(whole, Shape, "the padded shape {padded:?} is not made of whole panels of {SIDE}");
        ensure!(
            shape[0] <= padded[0] && shape[1] <= padded[1],
            Shape,
            "shape {shape:?} does not fit in the padded shape {padded:?}"
        );
        element_count("the padded shape", &padded)?;
        Ok(Self { order, shape, padded })
    }

    /// The elements in a packed buffer.
    pub fn packed_len(&self) -> usize {
        self.padded[0] * self.padded[1]
    }

    /// Where an element lies, if it is within the padded shape.
    pub fn index(&self, row: usize, column: usize) -> Option<usize> {
        (row < self.padded[0] && column < self.padded[1]).then(|| self.packed_index(row, column))
    }

    fn packed_index(&self, row: usize, column: usize) -> usize {
        match self.order {
            Order::Panels => in_panels(self.padded[0], row, column),
            Order::Keys => in_weights(self.padded[1], row, column),
            Order::Values => in_weights(self.padded[0], column, row),
        }
    }

    /// Writes all of `out` from a plain matrix, padding included.
    ///
    /// # Errors
    ///
    /// If `matrix` or `out` has the wrong size.
    pub fn pack<T: Element>(&self, matrix: View<'_, T>, out: &mut [T]) -> Result<()> {
        same_shape("matrix", matrix.shape(), &self.shape)?;
        same_len("out", out.len(), self.packed_len())?;
        let data = parts(&matrix).0;
        let strides = matrix.strides();
        self.write_rows(0..self.shape[0], out, |row, column| {
            data[row * strides[0] + column * strides[1]]
        });
        self.zero_padding(out)
    }

    /// Reads a packed buffer back into a plain matrix.
    ///
    /// # Errors
    ///
    /// If `packed` or `out` has the wrong size.
    pub fn unpack<T: Element>(&self, packed: &[T], out: ViewMut<'_, T>) -> Result<()> {
        same_len("packed", packed.len(), self.packed_len())?;
        same_shape("out", out.shape(), &self.shape)?;
        let (data, layout) = parts_mut(out);
        for element in 0..layout.count() {
            data[layout.offset_of(2, element)] =
                packed[self.packed_index(element / self.shape[1], element % self.shape[1])];
        }
        Ok(())
    }

    /// Copies a shard's rows into the block from `first_row`, and zeroes their padding columns.
    /// Other rows are left alone, so a block can be filled from several shards.
    ///
    /// # Errors
    ///
    /// If rows or columns lie outside the shard, or rows lie past the block's true height.
    pub fn fill<T: Element>(
        &self,
        shard: Shard<'_, T>,
        first_row: usize,
        block: &mut [T],
    ) -> Result<()> {
        let Shard { data, height, rows, column_offset } = shard;
        same_len("block", block.len(), self.packed_len())?;
        ensure!(
            rows.start <= rows.end && rows.end <= height,
            Index,
            "rows {rows:?} are asked for, but the shard has {height}"
        );
        let target = first_row..first_row.saturating_add(rows.len());
        ensure!(
            target.end <= self.shape[0],
            Index,
            "rows {target:?} would be filled, but the block has {}",
            self.shape[0]
        );
        let columns = column_offset.saturating_add(self.shape[1]);
        let needed = element_count("the shard", &[height, columns.div_ceil(SIDE), SIDE])?;
        ensure!(
            data.len() >= needed,
            Shape,
            "the shard has {} elements, but {height} rows of {columns} columns take {needed}",
            data.len()
        );
        self.write_rows(target, block, |row, column| {
            data[in_panels(height, rows.start + row - first_row, column_offset + column)]
        });
        Ok(())
    }

    /// Zeroes the rows past the block's true height. A stale NaN there would survive a zero weight.
    ///
    /// # Errors
    ///
    /// If `block` has the wrong length.
    pub fn zero_padding<T: Element>(&self, block: &mut [T]) -> Result<()> {
        same_len("block", block.len(), self.packed_len())?;
        self.write_rows(self.shape[0]..self.padded[0], block, |_, _| T::default());
        Ok(())
    }

    fn write_rows<T: Element>(
        &self,
        rows: Range<usize>,
        block: &mut [T],
        value: impl Fn(usize, usize) -> T,
    ) {
        for row in rows.take(block.len()) {
            for column in 0..self.padded[1] {
                block[self.packed_index(row, column)] =
                    if column < self.shape[1] { value(row, column) } else { T::default() };
            }
        }
    }
}

fn in_panels(height: usize, row: usize, column: usize) -> usize {
    (column / SIDE * height + row) * SIDE + column % SIDE
}

/// The right operand of a product: panels by output group, then by inner group.
fn in_weights(inner_len: usize, output: usize, inner: usize) -> usize {
    output / SIDE * SIDE * inner_len + in_panels(SIDE, logical_to_channel(output % SIDE), inner)
}
