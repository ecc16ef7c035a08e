//! Weights of one element type, in panels.

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Format, element_count, reserve};
use tilewise_strided::{
    Buffer, MatMut, MatRef, Placement, Raw, RawMut, copy, quantize_row, with_element,
};
use tilewise_tile::{COLUMN_GROUP, PANEL, packed_panel, panel_range};

use super::overflow::largest_magnitude;
use crate::copy::matrix_shape;
use crate::work::{Batches, pieces};

#[derive(Debug)]
pub(super) struct PackedElements {
    data: Buffer,
    pub(super) shape: [usize; 2],
    pub(super) format: Format,
    pub(super) scales: Option<Vec<f32>>,
    /// Known for `i16`, whose products can overflow at any depth, and for `i8` with scales.
    pub(super) largest_magnitude: u64,
}

impl PackedElements {
    fn zeroed(b: &Raw<'_>, format: Format) -> Result<Self> {
        let [k, n] = matrix_shape("b", b.shape())?;
        let bytes = element_count("b", &[k, n.next_multiple_of(COLUMN_GROUP), format.size()])?;
        let data = Buffer::on_huge_pages(bytes)?;
        Ok(Self { data, shape: [k, n], format, scales: None, largest_magnitude: 0 })
    }

    pub(super) fn pack(b: &Raw<'_>) -> Result<Self> {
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

    pub(super) fn quantize(b: &Raw<'_>) -> Result<Self> {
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
        Ok(Self { scales: Some(scales), largest_magnitude: 127, ..packed })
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
                    let packed = unsafe { shared.matrix(packed_panel(shape, panel)) };
                    fill(scratch, panel * PANEL, columns, packed);
                }
            })
    }

    /// Makes bytes quantised weights.
    pub(super) fn set_scales(&mut self, scales: Vec<f32>) {
        self.largest_magnitude = if self.data.as_slice().contains(&i8::MIN) { 128 } else { 127 };
        self.scales = Some(scales);
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.data.size() + self.scales.as_deref().map_or(0, size_of_val)
    }

    /// Widens and scales one column.
    pub(super) fn column(&self, column: usize, out: &mut [f32]) {
        let within = column % PANEL;
        let stored = self.panel(column / PANEL).part(0..out.len(), within..within + 1);
        copy(stored.transposed(), MatMut::row(out));
        if let Some(scales) = &self.scales {
            out.iter_mut().for_each(|x| *x *= scales[column]);
        }
    }

    /// One panel, with its padding columns.
    #[inline]
    pub(super) fn panel(&self, panel: usize) -> MatRef<'_> {
        MatRef::new(self.data.as_slice(), self.format, packed_panel(self.shape, panel))
    }
}
