//! Which of a key block's keys each row sees, as one bit a key.
//!
//! Ranges, masks and biases all end up here, so one rule skips hidden blocks, trims edge blocks
//! and hides scores.

use std::ops::Range;

use tilewise_simd::{Simd, dispatch, prefetch_bytes};
use tilewise_strided::{MatMut, Placement, Raw, copy};
use tilewise_tile::PANEL;

use super::rows::StripRows;
use crate::Row;
use crate::schedule::{BLOCK_PAGES, KEY_BLOCK};

/// One word for each page of a key block.
pub(super) type KeyBits = [u64; BLOCK_PAGES];

/// Fills `visible` for the key block that starts at `first_key`.
pub(super) fn find(rows: &StripRows<'_>, first_key: usize, visible: &mut [KeyBits]) {
    let mut last = (0..0, [0; BLOCK_PAGES]);
    for (bits, row) in visible.iter_mut().zip(rows.iter()) {
        let within = row.keys.start.saturating_sub(first_key)
            ..KEY_BLOCK.min(row.keys.end.saturating_sub(first_key));
        if within != last.0 {
            let below = |key: usize, page: usize| low_bits(key.saturating_sub(page * PANEL));
            last = (
                within.clone(),
                std::array::from_fn(|page| below(within.end, page) & !below(within.start, page)),
            );
        }
        *bits = last.1;
    }
    let keys = first_key..rows.segment.keys.len().min(first_key + KEY_BLOCK);
    if let Some((keep, layout)) = &rows.job.scoring.mask {
        let stride = layout.strides()[3];
        restrict(rows, layout.strides(), visible, |_, offset| {
            let row = &keep[offset + first_key * stride..];
            prefetch_key_block(row.as_ptr().wrapping_add(KEY_BLOCK).cast(), 1);
            kept(row, stride, keys.len())
        });
    }
    if let Some(bias) = &rows.job.scoring.bias {
        let mut buffer = [0.0; KEY_BLOCK];
        restrict(rows, bias.layout.strides(), visible, |row, _| {
            let values = bias_row(rows, bias, row, first_key, &mut buffer);
            dispatch!(|s| above_negative_infinity(s, values))
        });
    }
}

/// The keys from the first set bit to the last.
#[inline]
pub(super) fn extent(bits: u64) -> Range<usize> {
    bits.trailing_zeros() as usize..PANEL - bits.leading_zeros() as usize
}

/// A row's bias for the key block that starts at `first_key`. Entries past the last key are unspecified.
#[inline]
pub(super) fn bias_row<'a>(
    rows: &StripRows<'_>,
    bias: &Raw<'a>,
    row: &Row,
    first_key: usize,
    buffer: &'a mut [f32; KEY_BLOCK],
) -> &'a [f32; KEY_BLOCK] {
    let strides = bias.layout.strides();
    let count = KEY_BLOCK.min(rows.segment.keys.len() - first_key);
    let block = bias.matrix(Placement {
        offset: rows.mask_offset(row, strides) + first_key * strides[3],
        shape: [1, count],
        strides: [0, strides[3]],
    });
    if let Some(whole) = block.as_row(0).and_then(|values: &[f32]| values.try_into().ok()) {
        return whole;
    }
    copy(block, MatMut::row(&mut buffer[..count]));
    buffer
}

/// Prefetches a row's bias for the key block that starts at `first_key`. There are too many rows,
/// too far apart, for the hardware prefetcher.
#[inline]
pub(super) fn prefetch_bias(rows: &StripRows<'_>, bias: &Raw<'_>, row: &Row, first_key: usize) {
    let strides = bias.layout.strides();
    let size = bias.format.size();
    if strides[3] == 1 && first_key < row.keys.end {
        let start =
            bias.bytes.as_ptr().wrapping_add((rows.mask_offset(row, strides) + first_key) * size);
        prefetch_key_block(start, size);
    }
}

#[inline]
fn prefetch_key_block(start: *const u8, element_size: usize) {
    prefetch_bytes(start, KEY_BLOCK * element_size);
}

/// Clears the bits that `allowed` does not set. Rows that share a mask's entries share the work.
fn restrict(
    rows: &StripRows<'_>,
    strides: &[usize],
    visible: &mut [KeyBits],
    mut allowed: impl FnMut(&Row, usize) -> KeyBits,
) {
    let mut last = None;
    for (bits, row) in visible.iter_mut().zip(rows.iter()).filter(|(bits, _)| **bits != [0; _]) {
        let offset = rows.mask_offset(row, strides);
        let mask = match last {
            Some((same, mask)) if same == offset => mask,
            _ => allowed(row, offset),
        };
        last = Some((offset, mask));
        *bits = std::array::from_fn(|page| bits[page] & mask[page]);
    }
}

fn low_bits(count: usize) -> u64 {
    if count >= PANEL { u64::MAX } else { (1 << count) - 1 }
}

fn kept(keep: &[bool], stride: usize, count: usize) -> KeyBits {
    let mut bits = [0; BLOCK_PAGES];
    let mut done = 0;
    if stride == 0 {
        return [if keep[0] { u64::MAX } else { 0 }; _];
    }
    if stride == 1 {
        for eight in keep[..count].as_chunks::<8>().0 {
            // The multiplication gathers the low bit of each byte into the top byte.
            let gathered =
                u64::from_le_bytes(eight.map(u8::from)).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            bits[done / PANEL] |= gathered << (done % PANEL);
            done += 8;
        }
    }
    for key in done..count {
        bits[key / PANEL] |= u64::from(keep[key * stride]) << (key % PANEL);
    }
    bits
}

#[inline(always)]
fn above_negative_infinity<S: Simd>(s: S, bias: &[f32; KEY_BLOCK]) -> KeyBits {
    let mut bits = [u64::MAX; BLOCK_PAGES];
    for page in 0..BLOCK_PAGES {
        for lane in (0..PANEL).step_by(S::LANES) {
            let hidden = s.eq(s.load(&bias[page * PANEL + lane..]), s.splat(f32::NEG_INFINITY));
            bits[page] ^= u64::from(s.mask_to_bits(hidden)) << lane;
        }
    }
    bits
}
