//! Rows of 8-bit integers, each with one scale.
//!
//! A few large channels, such as those of Qwen2's key bias, would set the scale for a whole row and
//! leave the others few levels. So each panel of a key is Hadamard-rotated first, which spreads a
//! channel over 64 and makes it 8 times smaller. Attention rotates its queries likewise.

use std::ops::Range;

use tilewise_simd::{Simd, dispatch};
use tilewise_strided::{MatMut, MatRef, copy, int8_scale};
use tilewise_tile::rotation::{in_panel, rotate_rows, unrotate};
use tilewise_tile::{PANEL, panel_range};

use super::KvPlanes;

/// The tokens that are transposed at once.
const TOKENS: usize = 16;
/// The panels that are held as floats, 16 KiB of stack. Those of a longer row are prepared twice:
/// to find the scale, and to be rounded.
const HELD_PANELS: usize = 4;

type PanelRow = [f32; PANEL];

/// Stores `rows`, of which the elements in `rotated` are rotated.
pub(super) fn write(
    stored: &KvPlanes,
    record: &mut [u8],
    first: usize,
    rows: MatRef<'_>,
    rotated: Range<usize>,
) {
    // For one token, zeroing scratch for sixteen would take longer than the write itself.
    if rows.shape()[0] == 1 {
        write_through(stored, record, first, rows, rotated, &mut [[0.0; _]; HELD_PANELS]);
    } else {
        write_through(stored, record, first, rows, rotated, &mut [[0.0; _]; HELD_PANELS * TOKENS]);
    }
}

fn write_through(
    stored: &KvPlanes,
    record: &mut [u8],
    first: usize,
    rows: MatRef<'_>,
    rotated: Range<usize>,
    scratch: &mut [PanelRow],
) {
    let [tokens, dim] = rows.shape();
    let panels = dim.div_ceil(PANEL);
    for start in (0..tokens).step_by(TOKENS) {
        let count = TOKENS.min(tokens - start);
        let place = |panel: usize| panel % HELD_PANELS * count..(panel % HELD_PANELS + 1) * count;
        let prepare = |panel, block: &mut [PanelRow]| {
            let part = rows.part(start..start + count, panel_range(panel, dim));
            copy(part, MatMut::rows(block.as_flattened_mut(), part.shape(), PANEL));
            if part.shape()[1] < PANEL {
                block.iter_mut().for_each(|row| row[part.shape()[1]..].fill(0.0));
            }
            rotate_rows(block, in_panel(&rotated, panel));
        };

        let mut largest = [0; TOKENS];
        for panel in 0..panels {
            let block = &mut scratch[place(panel)];
            prepare(panel, block);
            dispatch!(|_s| {
                // As bits, a NaN is larger than any number.
                for (row, largest) in block.iter().zip(&mut largest) {
                    *largest = row.iter().fold(*largest, |bits, x| bits.max(x.abs().to_bits()));
                }
            });
        }
        let scales = &mut [0.0; TOKENS][..count];
        scales.iter_mut().zip(largest).for_each(|(x, bits)| *x = int8_scale(f32::from_bits(bits)));
        stored.scales.write(record, first + start, MatRef::rows(scales, [count, 1], 1));

        for panel in 0..panels {
            let block = &mut scratch[place(panel)];
            if panels > HELD_PANELS {
                prepare(panel, block);
            }
            dispatch!(|s| divide(s, block, scales));
            let width = panel_range(panel, dim).len();
            let part = MatRef::rows(block.as_flattened(), [count, width], PANEL);
            stored.elements.write_panel(record, panel, first + start, part);
        }
    }
}

#[inline(always)]
fn divide<S: Simd>(s: S, block: &mut [PanelRow], scales: &[f32]) {
    for (row, &scale) in block.iter_mut().zip(scales) {
        for lanes in row.chunks_exact_mut(S::LANES) {
            s.store_whole(lanes, s.load_whole(lanes) / s.splat(scale));
        }
    }
}

/// The inverse of [`write()`].
pub(super) fn read(
    stored: &KvPlanes,
    record: &[u8],
    first: usize,
    mut rows: MatMut<'_>,
    rotated: Range<usize>,
) {
    let [tokens, dim] = rows.as_ref().shape();
    let scales: &[f32] = stored.scales.elements(record);
    for panel in 0..dim.div_ceil(PANEL) {
        let dims = panel_range(panel, dim);
        let integers = stored.elements.panel(record, panel);
        let wide = &mut [0.0_f32; PANEL][..dims.len()];
        for token in 0..tokens {
            copy(integers.part(first + token..first + token + 1, 0..dims.len()), MatMut::row(wide));
            wide.iter_mut().for_each(|x| *x *= scales[first + token]);
            unrotate(&mut wide[in_panel(&rotated, panel)]);
            copy(MatRef::row(wide), rows.part(token..token + 1, dims.clone()));
        }
    }
}
