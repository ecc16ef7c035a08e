//! Block weights in panels.

use tilewise_dtypes::internal::{element_count, same_len};
use tilewise_dtypes::{BlockFormat, Result};
use tilewise_strided::{Buffer, RawMut};
use tilewise_tile::blocks::{BlockPanel, BlockSpec};
use tilewise_tile::{PANEL, Staging, panel_range};

use crate::blocks::spec_of;
use crate::work::Batches;

#[derive(Debug)]
pub(super) struct PackedBlocks {
    pub(super) spec: &'static BlockSpec,
    pub(super) shape: [usize; 2],
    column_bytes: usize,
    data: Buffer,
}

impl PackedBlocks {
    pub(super) fn new(format: BlockFormat, blocks: &[u8], [k, n]: [usize; 2]) -> Result<Self> {
        let (spec, row_bytes) = (spec_of(format)?, format.size_bytes(k)?);
        same_len("blocks", blocks.len(), element_count("blocks", &[n, row_bytes])?)?;
        let column_bytes = spec.column_bytes(k);
        let mut data = Buffer::on_huge_pages(n * column_bytes)?;
        let shared = RawMut::slice(data.as_mut_slice::<u8>());
        let batches =
            Batches::new(if k == 0 { 0 } else { n.div_ceil(PANEL) }, k.saturating_mul(PANEL));
        batches.run_with_scratch(1, &|staging: &mut [Staging], panels| {
            for columns in panels.map(|panel| panel_range(panel, n)) {
                let rows = blocks[columns.start * row_bytes..columns.end * row_bytes]
                    .chunks_exact(row_bytes);
                // SAFETY: each panel is in one batch, and panels do not overlap.
                let panel = unsafe {
                    shared.line(columns.start * column_bytes, columns.len() * column_bytes)
                };
                spec.pack_panel(k, rows, panel, &mut staging[0]);
            }
        })?;
        Ok(Self { spec, shape: [k, n], column_bytes, data })
    }

    /// The inverse of [`new`](Self::new).
    pub(super) fn unpack(&self, blocks: &mut [u8]) -> Result<()> {
        let ([k, n], row_bytes) = (self.shape, self.spec.file_bytes(self.shape[0]));
        same_len("blocks", blocks.len(), n * row_bytes)?;
        let panel_bytes = PANEL * row_bytes;
        let panels = blocks.chunks_mut(panel_bytes.max(1)).enumerate();
        tilewise_tasks::for_each_of(Batches::new(n, k).workers, panels.len(), panels, &|(
            panel,
            rows,
        )| {
            for (column, row) in rows.chunks_mut(row_bytes).enumerate() {
                self.panel(panel).column_as_blocks(column, row);
            }
        });
        Ok(())
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.data.size()
    }

    #[inline]
    pub(super) fn panel(&self, panel: usize) -> BlockPanel<'_> {
        let [k, n] = self.shape;
        let columns = panel_range(panel, n);
        let bytes = columns.start * self.column_bytes..columns.end * self.column_bytes;
        BlockPanel::new(self.spec, &self.data.as_slice()[bytes], [k, columns.len()])
    }
}
