//! Block weights in panels.

use tilewise_dtypes::internal::{element_count, same_len};
use tilewise_dtypes::{BlockFormat, Result};
use tilewise_strided::{Buffer, RawMut};
use tilewise_tile::blocks::{BlockPanel, SCRATCH, column_bytes, pack_panel};
use tilewise_tile::{PANEL, panel_range};

use crate::blocks::size_bytes;
use crate::work::Batches;

#[derive(Debug)]
pub(crate) struct PackedBlocks {
    pub(crate) format: BlockFormat,
    pub(crate) shape: [usize; 2],
    column_bytes: usize,
    data: Buffer,
}

impl PackedBlocks {
    pub(crate) fn new(format: BlockFormat, blocks: &[u8], [k, n]: [usize; 2]) -> Result<Self> {
        let row_bytes = size_bytes(format, k)?;
        same_len("blocks", blocks.len(), element_count("blocks", &[n, row_bytes])?)?;
        let column_bytes = column_bytes(format, k);
        let mut data = Buffer::on_huge_pages(n * column_bytes)?;
        let shared = RawMut::slice(data.as_mut_slice::<u8>());
        let panels = if k == 0 { 0 } else { n.div_ceil(PANEL) };
        Batches::new(panels, k.saturating_mul(PANEL)).run_with_scratch(
            SCRATCH,
            &|scratch, panels| {
                for columns in panels.map(|panel| panel_range(panel, n)) {
                    let rows = &blocks[columns.start * row_bytes..columns.end * row_bytes];
                    // SAFETY: each panel is in one batch, and panels do not overlap.
                    let panel = unsafe {
                        shared.line(columns.start * column_bytes, columns.len() * column_bytes)
                    };
                    pack_panel(format, k, rows, panel, scratch);
                }
            },
        )?;
        Ok(Self { format, shape: [k, n], column_bytes, data })
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.data.size()
    }

    #[inline]
    pub(crate) fn panel(&self, panel: usize) -> BlockPanel<'_> {
        let [k, n] = self.shape;
        let columns = panel_range(panel, n);
        let bytes = columns.start * self.column_bytes..columns.end * self.column_bytes;
        BlockPanel {
            format: self.format,
            shape: [k, columns.len()],
            bytes: &self.data.as_slice()[bytes],
        }
    }
}
