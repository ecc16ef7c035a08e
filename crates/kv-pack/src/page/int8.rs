//! Rows of 8-bit integers, each with one scale.

use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, copy, int8_scale, largest_magnitude};
use tilewise_tile::{PANEL, panel_range};

use super::Stored;

/// As many as are transposed at once, and few enough for the stack.
const TOKENS: usize = 16;

pub(super) fn write(stored: &Stored, record: &mut [u8], first: usize, rows: MatRef<'_>) {
    let [tokens, dim] = rows.shape();
    let mut block = [[0.0; PANEL]; TOKENS];
    for start in (0..tokens).step_by(TOKENS) {
        let count = TOKENS.min(tokens - start);
        let block = &mut block[..count];
        let widen = |panel, block: &mut [[f32; PANEL]]| {
            let part = rows.part(start..start + count, panel_range(panel, dim));
            copy(part, MatMut::rows(block.as_flattened_mut(), part.shape(), PANEL));
            part.shape()[1]
        };

        // As bits, a NaN is larger than any number.
        let mut largest = [0; TOKENS];
        for panel in 0..dim.div_ceil(PANEL) {
            let width = widen(panel, block);
            for (row, largest) in block.iter().zip(&mut largest) {
                *largest = largest_magnitude(&row[..width]).to_bits().max(*largest);
            }
        }
        let scales = largest.map(f32::from_bits).map(int8_scale);
        stored.scales.write(record, first + start, MatRef::rows(&scales, [count, 1], 1));

        for panel in 0..dim.div_ceil(PANEL) {
            let width = widen(panel, block);
            dispatch!(|_s| {
                for (row, scale) in block.iter_mut().zip(scales) {
                    for x in row {
                        *x /= scale;
                    }
                }
            });
            let part = MatRef::rows(block.as_flattened(), [count, width], PANEL);
            stored.elements.write_panel(record, panel, first + start, part);
        }
    }
}

pub(super) fn read(stored: &Stored, record: &[u8], first: usize, mut rows: MatMut<'_>) {
    let [tokens, dim] = rows.as_ref().shape();
    let scales: &[f32] = stored.scales.elements(record);
    for panel in 0..dim.div_ceil(PANEL) {
        let dims = panel_range(panel, dim);
        let integers = stored.elements.panel(record, panel);
        let wide = &mut [0.0_f32; PANEL][..dims.len()];
        for token in 0..tokens {
            copy(integers.part(first + token..first + token + 1, 0..dims.len()), MatMut::row(wide));
            wide.iter_mut().for_each(|x| *x *= scales[first + token]);
            copy(MatRef::row(wide), rows.part(token..token + 1, dims.clone()));
        }
    }
}
