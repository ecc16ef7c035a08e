//! Packing Q, K and V. The index arithmetic is independent of `tilewise-kv-pack`, so each checks the other.

use std::ops::Range;

use tilewise_dtypes::f16;
use tilewise_dtypes::internal::element_count;

use crate::fault::require;
use crate::weights::{PANEL, SIDE};
use crate::{Field, Result, Tensor, Value, Vertex, Worker, Workers};

/// The logical row, or column, in each load channel.
const CHANNELS: [usize; SIDE] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
/// The originals keep the source start in ten bits.
const SOURCE_START_LIMIT: usize = 1 << 10;

/// One call of a pack vertex: some rows of a shard go to some rows of a block.
///
/// Filling only part of a block is legal. Calls on one block share words, so each needs a compute
/// set of its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct PackCall {
    source: Tensor<f16>,
    source_height: usize,
    source_rows: Range<usize>,
    column_offset: usize,
    output: Tensor<f16>,
    shape: [usize; 2],
    padded: [usize; 2],
    first_row: usize,
}

impl PackCall {
    /// All of `source`, which is panels of `source_height` rows, goes to the top of `output`.
    ///
    /// The block's true `shape` is `[tokens, head_dim]`, and `padded` is `[block_tokens,
    /// padded_head_dim]`. Queries have no padding rows, and ignore `block_tokens`.
    pub fn new(
        source: Tensor<f16>,
        source_height: usize,
        output: Tensor<f16>,
        shape: [usize; 2],
        padded: [usize; 2],
    ) -> Self {
        Self {
            source,
            source_height,
            source_rows: 0..source_height,
            column_offset: 0,
            output,
            shape,
            padded,
            first_row: 0,
        }
    }

    /// Copies only `source_rows`, to the block's rows from `first_row`.
    pub fn rows(self, source_rows: Range<usize>, first_row: usize) -> Self {
        Self { source_rows, first_row, ..self }
    }

    /// Starts at this column of the source.
    pub fn column_offset(self, column_offset: usize) -> Self {
        Self { column_offset, ..self }
    }

    fn check(&self, wide_loads: bool, padded_rows: bool) -> Result<()> {
        let Self {
            shape: [height, dim],
            padded: [block, padded_dim],
            column_offset,
            source_height,
            first_row,
            ref source_rows,
            ..
        } = *self;
        require!(
            !wide_loads || dim % 4 == 0,
            "the head size {dim} is no multiple of 4, so its last columns would be zeroed"
        );
        require!(
            !wide_loads || column_offset % 4 == 0,
            "the column offset {column_offset} is no multiple of 4, so loads would be misaligned"
        );
        require!(
            padded_dim % SIDE == 0 && padded_dim >= dim,
            "the padded head size {padded_dim} is not a multiple of 16 that holds {dim}"
        );
        require!(
            !padded_rows || (block % SIDE == 0 && block >= height),
            "the block size {block} is not a multiple of 16 that holds {height}"
        );
        require!(
            source_rows.start < SOURCE_START_LIMIT,
            "the source start {} does not fit in its 10 bits",
            source_rows.start
        );
        require!(
            source_rows.start <= source_rows.end && source_rows.end <= source_height,
            "rows {source_rows:?} lie past the source's {source_height}"
        );
        require!(
            first_row.saturating_add(source_rows.len()) <= height,
            "{} rows from {first_row} lie past the block's true height of {height}",
            source_rows.len()
        );
        let source_len = element_count(
            "the source",
            &[source_height, column_offset.saturating_add(dim).div_ceil(SIDE), SIDE],
        )?;
        require!(
            self.source.len() >= source_len,
            "the source has {} elements, but {source_len} are needed",
            self.source.len()
        );
        let output_len =
            element_count("the output", &[if padded_rows { block } else { height }, padded_dim])?;
        require!(
            self.output.len() >= output_len,
            "the output has {} elements, but {output_len} are needed",
            self.output.len()
        );
        Ok(())
    }

    fn copied(&self) -> Range<usize> {
        self.first_row..self.first_row + self.source_rows.len()
    }

    /// `N` columns of a row of the block, from the source; zeros in the padding.
    fn fetch<const N: usize>(
        &self,
        worker: &mut Worker<'_>,
        row: usize,
        column: usize,
    ) -> Result<[Value<f16>; N]> {
        worker.charge(crate::cost::INDEX_ISSUES);
        if column >= self.shape[1] || row >= self.shape[0] {
            return Ok([f16::ZERO.into(); N]);
        }
        let row = row - self.first_row + self.source_rows.start;
        let column = column + self.column_offset;
        worker.load_wide(
            self.source,
            (column >> 4) * SIDE * self.source_height + (row << 4) + (column & 15),
        )
    }

    /// Copies one row, 64 bits at a time, to where `start_of` says that each 16 columns go.
    fn copy_row(
        &self,
        worker: &mut Worker<'_>,
        row: usize,
        start_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        (0..self.padded[1]).step_by(4).try_for_each(|column| {
            let four = self.fetch::<4>(worker, row, column)?;
            worker.store_wide(self.output, start_of(column / SIDE) + column % SIDE, four)
        })
    }

    fn pack_queries(&self, worker: &mut Worker<'_>) -> Result<()> {
        worker.share(self.source_rows.len()).map(|row| row + self.first_row).try_for_each(|row| {
            self.copy_row(worker, row, |group| (group * self.shape[0] + row) * SIDE)
        })
    }

    fn pack_keys(&self, worker: &mut Worker<'_>) -> Result<()> {
        for channel in worker.share(SIDE) {
            for row in (CHANNELS[channel]..self.padded[0])
                .step_by(SIDE)
                .filter(|row| self.copied().contains(row) || *row >= self.shape[0])
            {
                self.copy_row(worker, row, |group| {
                    row / SIDE * SIDE * self.padded[1] + group * PANEL + channel * SIDE
                })?;
            }
        }
        Ok(())
    }

    fn pack_values(&self, worker: &mut Worker<'_>) -> Result<()> {
        for channel in worker.share(SIDE) {
            for column in (CHANNELS[channel]..self.padded[1]).step_by(SIDE) {
                let place = |row: usize| {
                    column / SIDE * SIDE * self.padded[0]
                        + row / SIDE * PANEL
                        + channel * SIDE
                        + row % SIDE
                };
                for (rows, padding) in
                    [(self.copied(), false), (self.shape[0]..self.padded[0], true)]
                        .into_iter()
                        .filter(|(rows, _)| !rows.is_empty())
                {
                    // Two tokens share a word. Where only one is ours, the other is loaded and
                    // stored back, whether or not it has been written yet.
                    for pair in (rows.start & !1..rows.end).step_by(2) {
                        let whole = !padding && rows.start <= pair && pair + 1 < rows.end;
                        let mut word = if whole {
                            [f16::ZERO.into(); 2]
                        } else {
                            worker.load_wide(self.output, place(pair))?
                        };
                        for row in (pair..pair + 2).filter(|row| rows.contains(row)) {
                            [word[row - pair]] = self.fetch(worker, row, column)?;
                        }
                        worker.store_wide(self.output, place(pair), word)?;
                    }
                }
            }
        }
        Ok(())
    }
}

macro_rules! pack_vertices {
    ($($(#[$doc:meta])* $name:ident: $method:ident, wide_loads = $wide:literal, padded_rows = $padded:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(PackCall);

        impl $name {
            /// Checks a call.
            ///
            /// # Errors
            ///
            /// If a buffer is too short, or for the parameters that the [module](super) lists.
            pub fn new(call: PackCall) -> Result<Self> {
                call.check($wide, $padded).map_err(|fault| fault.by(stringify!($name), None))?;
                Ok(Self(call))
            }
        }

        impl Vertex for $name {
            fn name(&self) -> &str {
                stringify!($name)
            }

            fn fields(&self) -> Vec<Field> {
                vec![Field::input("source", self.0.source), Field::in_out("output", self.0.output)]
            }

            fn workers(&self) -> Workers {
                Workers::All
            }

            fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
                self.0.$method(worker)
            }
        }
    )*};
}

pack_vertices! {
    /// Packs queries into panels. Workers take rows in turn, and move 64 bits at a time.
    PackQuery: pack_queries, wide_loads = true, padded_rows = false;
    /// Packs keys into weight panels, and zeroes the padding rows. Workers take load channels in
    /// turn, and move 64 bits at a time.
    PackKey: pack_keys, wide_loads = true, padded_rows = true;
    /// Packs values into weight panels, and zeroes the padding rows. Workers take load channels in
    /// turn, load 16 bits at a time and store 32.
    PackValue: pack_values, wide_loads = false, padded_rows = true;
}
