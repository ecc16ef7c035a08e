//! The Hadamard rotation, which spreads a row's few large elements over all of it.
//!
//! A row whose length is not a power of two is rotated in two pieces that overlap: the longest
//! power of two at its start, and then at its end. Some signs change in between, or the second
//! rotation would undo much of the first.

use std::ops::Range;

use tilewise_simd::{MAX_LANES, Simd, dispatch};

use crate::PANEL;

/// Rotates `row`. Lengths and dot products are kept.
pub fn rotate(row: &mut [f32]) {
    let (len, rest) = pieces(row);
    hadamard(&mut row[..len]);
    if rest > 0 {
        flip_signs(&mut row[rest..]);
        hadamard(&mut row[rest..]);
    }
}

/// The inverse of [`rotate`].
pub fn unrotate(row: &mut [f32]) {
    let (len, rest) = pieces(row);
    if rest > 0 {
        hadamard(&mut row[rest..]);
        flip_signs(&mut row[rest..]);
    }
    hadamard(&mut row[..len]);
}

/// Rotates some `elements` of each row of a panel.
pub fn rotate_rows(rows: &mut [[f32; PANEL]], elements: Range<usize>) {
    if elements.len() == PANEL {
        // With a constant length, a row stays in registers from its load to its store.
        dispatch!(|s| for row in rows {
            hadamard_of_vectors(s, row);
        });
    } else if !elements.is_empty() {
        rows.iter_mut().for_each(|row| rotate(&mut row[elements.clone()]));
    }
}

/// Those of a head's `elements` that lie in one panel, counted from the panel's first.
#[inline]
pub fn in_panel(elements: &Range<usize>, panel: usize) -> Range<usize> {
    let local = |element: usize| element.saturating_sub(panel * PANEL).min(PANEL);
    local(elements.start)..local(elements.end)
}

/// The length of a piece, and what one leaves of the row.
fn pieces(row: &[f32]) -> (usize, usize) {
    let len = row.len().checked_ilog2().map_or(0, |power| 1 << power);
    (len, row.len() - len)
}

/// By the Rudin-Shapiro sequence, which is far from every row of a Hadamard matrix.
fn flip_signs(values: &mut [f32]) {
    dispatch!(|_s| {
        for (x, index) in values.iter_mut().zip(0_u32..) {
            *x = f32::from_bits(x.to_bits() ^ (index & index >> 1).count_ones() << 31);
        }
    });
}

/// Its own inverse.
fn hadamard(values: &mut [f32]) {
    if values.len() >= MAX_LANES {
        return dispatch!(|s| hadamard_of_vectors(s, values));
    }
    let factor = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|x| *x *= factor);
    for level in 0..values.len().checked_ilog2().unwrap_or(0) {
        butterflies(values, 1 << level);
    }
}

/// The length is a power of two, and at least one vector.
#[inline(always)]
fn hadamard_of_vectors<S: Simd>(s: S, values: &mut [f32]) {
    let factor = s.splat((values.len() as f32).sqrt().recip());
    for vector in values.chunks_exact_mut(S::LANES) {
        let mut x = s.load_whole(vector) * factor;
        // Bit `i` of each mask is set if lane `i` is the upper one of its butterfly.
        for (distance, upper) in [(1, 0xAAAA), (2, 0xCCCC), (4, 0xF0F0), (8, 0xFF00)] {
            if distance < S::LANES {
                let signs = s.select(s.bits_to_mask(upper), s.splat(-1.0), s.splat(1.0));
                x = s.mul_add(x, signs, s.swap_lanes(x, distance));
            }
        }
        s.store_whole(vector, x);
    }
    for level in S::LANES.ilog2()..values.len().ilog2() {
        for both in values.chunks_exact_mut(2 << level) {
            let (low, high) = both.split_at_mut(1 << level);
            for (low, high) in low.chunks_exact_mut(S::LANES).zip(high.chunks_exact_mut(S::LANES)) {
                let (a, b) = (s.load_whole(low), s.load_whole(high));
                s.store_whole(low, a + b);
                s.store_whole(high, a - b);
            }
        }
    }
}

fn butterflies(values: &mut [f32], distance: usize) {
    for both in values.chunks_exact_mut(2 * distance) {
        let (low, high) = both.split_at_mut(distance);
        for index in 0..distance {
            (low[index], high[index]) = (low[index] + high[index], low[index] - high[index]);
        }
    }
}
