//! Weights that are packed once.

use tilewise_dtypes::internal::{Format, element_count, reserve, same_shape};
use tilewise_dtypes::{Element, Float, Result, View, ViewMut, ensure};
use tilewise_strided::{
    Buffer, MatMut, MatRef, Placement, Raw, RawMut, copy, quantize_row, with_element,
};
use tilewise_tile::{COLUMN_GROUP, PANEL, panel_range};

use super::overflow::largest_magnitude;
use crate::copy::{check_ids, matrix_shape};
use crate::work::{Batches, pieces};

/// A `[k, n]` matrix in the order that the kernels read it: panels of 64 columns, one after another.
///
/// It keeps its element type, so narrow weights stay narrow. For a linear layer's `[n, k]` weights,
/// pass the [`transposed`](View::transposed) view.
#[derive(Debug)]
pub struct PackedMatrix {
    data: Buffer,
    shape: [usize; 2],
    pub(super) format: Format,
    pub(super) scales: Option<Vec<f32>>,
    /// Known for `i16` alone, whose products can overflow at any depth.
    pub(super) largest_magnitude: u64,
}

impl PackedMatrix {
    /// Packs `b`.
    ///
    /// # Errors
    ///
    /// Unless `b` has two axes, or if memory runs out.
    pub fn new<T: Element>(b: View<'_, T>) -> Result<Self> {
        Self::pack(&Raw::new(b))
    }

    /// Packs `b` as `i8` with a scale for each column, as [`quantize_rows`](crate::quantize_rows)
    /// does for rows.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn quantized<T: Float>(b: View<'_, T>) -> Result<Self> {
        Self::quantize(&Raw::new(b))
    }

    fn zeroed(b: &Raw<'_>, format: Format) -> Result<Self> {
        let [k, n] = matrix_shape("b", b.shape())?;
        let bytes = element_count("b", &[k, n.next_multiple_of(COLUMN_GROUP), format.size()])?;
        let mut data = Buffer::zeroed(bytes)?;
        data.prefer_huge_pages();
        Ok(Self { data, shape: [k, n], format, scales: None, largest_magnitude: 0 })
    }

    fn pack(b: &Raw<'_>) -> Result<Self> {
        let mut packed = Self::zeroed(b, b.format)?;
        packed.largest_magnitude = largest_magnitude(b)?;
        packed.fill_panels(b, 0, &|_, _, columns, mut panel| {
            for rows in pieces(0..columns.shape()[0], PANEL) {
                copy(
                    columns.part(rows.clone(), 0..columns.shape()[1]),
                    panel.part(rows, 0..columns.shape()[1]),
                );
            }
        })?;
        Ok(packed)
    }

    fn quantize(b: &Raw<'_>) -> Result<Self> {
        let mut packed = Self::zeroed(b, Format::I8)?;
        let [k, n] = packed.shape;
        let mut scales = Vec::new();
        reserve(&mut scales, n)?;
        scales.resize(n, 1.0);
        let shared = RawMut::slice(&mut scales);
        packed.fill_panels(b, k, &|scratch, first, columns, mut panel| {
            for column in 0..columns.shape()[1] {
                copy(
                    columns.part(0..k, column..column + 1).transposed(),
                    MatMut::row(&mut scratch[..k]),
                );
                let scale = quantize_row(
                    &mut scratch[..k],
                    panel.part(0..k, column..column + 1).transposed(),
                );
                // SAFETY: each column is in one panel, which is filled once.
                unsafe { shared.line(first + column, 1)[0] = scale };
            }
        })?;
        Ok(Self { scales: Some(scales), ..packed })
    }

    /// Calls `fill` with scratch, a panel's first column, its columns of `b`, and the panel.
    #[expect(clippy::type_complexity, reason = "used in this file alone")]
    fn fill_panels(
        &mut self,
        b: &Raw<'_>,
        scratch: usize,
        fill: &(dyn Fn(&mut [f32], usize, MatRef<'_>, MatMut<'_>) + Sync),
    ) -> Result<()> {
        let shape @ [k, n] = self.shape;
        let format = self.format;
        let whole = b.matrix(Placement::matrix_of(&b.layout, 0));
        let shared = with_element!(format, |T| RawMut::slice(self.data.as_mut_slice::<T>()));
        Batches::new(if k == 0 { 0 } else { n.div_ceil(PANEL) }, k.saturating_mul(PANEL))
            .run_with_scratch(scratch, &|scratch, panels| {
                for panel in panels {
                    let columns = whole.part(0..k, panel_range(panel, n));
                    // SAFETY: each panel is in one batch, and panels do not overlap.
                    let packed = unsafe { shared.matrix(panel_placement(shape, panel)) };
                    fill(scratch, panel * PANEL, columns, packed);
                }
            })
    }

    /// The rows `k` and the columns `n`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The memory that the elements and scales take.
    pub fn size_bytes(&self) -> usize {
        self.data.size() + self.scales.as_deref().map_or(0, size_of_val)
    }

    /// Copies column `ids[i]` to row `i` of `out`, so that a tied embedding is held only once.
    ///
    /// # Errors
    ///
    /// If an id is out of range, `out` is not `[ids.len(), k]`, or the matrix holds plain integers.
    pub fn gather_columns<T: Float>(&self, ids: &[u32], out: ViewMut<'_, T>) -> Result<()> {
        self.gather_raw(ids, RawMut::new(out))
    }

    fn gather_raw(&self, ids: &[u32], out: RawMut<'_>) -> Result<()> {
        let [k, n] = self.shape;
        check_float_weights(self.format, self.scales.as_deref())?;
        same_shape("out", out.shape(), &[ids.len(), k])?;
        check_ids("ids", ids, n)?;
        Batches::new(ids.len(), k).run_with_scratch(k, &|scratch, rows| {
            for row in rows {
                let id = ids[row] as usize;
                let wide = &mut scratch[..k];
                copy(
                    self.panel(id / PANEL).part(0..k, id % PANEL..id % PANEL + 1).transposed(),
                    MatMut::row(wide),
                );
                if let Some(scales) = &self.scales {
                    wide.iter_mut().for_each(|x| *x *= scales[id]);
                }
                // SAFETY: each row is in one batch, and the view does not overlap itself.
                copy(MatRef::row(wide), unsafe { crate::rows::write_row(&out, row) });
            }
        })
    }

    /// One panel, with its padding columns.
    #[inline]
    pub(super) fn panel(&self, panel: usize) -> MatRef<'_> {
        MatRef::new(self.data.as_slice(), self.format, panel_placement(self.shape, panel))
    }
}

#[inline]
fn panel_placement([k, n]: [usize; 2], panel: usize) -> Placement {
    let width = panel_range(panel, n).len().next_multiple_of(COLUMN_GROUP);
    Placement { offset: panel * PANEL * k, shape: [k, width], strides: [width, 1] }
}

pub(super) fn check_float_weights(format: Format, scales: Option<&[f32]>) -> Result<()> {
    ensure!(
        format.is_float() || scales.is_some(),
        Parameter,
        "b holds {}, but floats or quantised weights are expected",
        format.name()
    );
    Ok(())
}
