//! Going to and from the rotated basis of 4-bit storage.

use tilewise_tile::nibbles::MAX_DIM;
use tilewise_tile::{PANEL, panel_range};

/// Applies `rotate` to each row of a `[rows, dim]` matrix that is laid out in panels.
#[inline(never)]
pub(super) fn each_row(panels: &mut [f32], [rows, dim]: [usize; 2], rotate: fn(&mut [f32])) {
    let panels: &mut [[f32; PANEL]] = panels.as_chunks_mut().0;
    let mut whole = [0.0; MAX_DIM];
    for row in 0..rows {
        for panel in 0..dim.div_ceil(PANEL) {
            let dims = panel_range(panel, dim);
            whole[dims.clone()].copy_from_slice(&panels[panel * rows + row][..dims.len()]);
        }
        rotate(&mut whole[..dim]);
        for panel in 0..dim.div_ceil(PANEL) {
            let dims = panel_range(panel, dim);
            panels[panel * rows + row][..dims.len()].copy_from_slice(&whole[dims]);
        }
    }
}
