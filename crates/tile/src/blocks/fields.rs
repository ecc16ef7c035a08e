//! One column of a chunk, fully unpacked. Every conversion among ggml's blocks, packed panels and
//! floats goes through this form.

use tilewise_dtypes::f16;
use tilewise_simd::dispatch;

use super::coding::{BitField, Coding, eight_times};
use super::formats::Scales;
use super::layout::ChunkLayout;
use super::{BlockSpec, CHUNK, GROUP, QUADS};

impl BlockSpec {
    /// Turns the blocks of at most one chunk into their weights.
    pub fn dequantize(&'static self, blocks: &[u8], out: &mut [f32]) {
        let mut fields = Fields::ZERO;
        (self.read)(blocks, &mut fields);
        fields.dequantize(&ChunkLayout::new(self, out.len()), out);
    }
}

pub(super) struct Fields {
    pub(super) factors: [u16; 16],
    pub(super) multipliers: [u8; 32],
    pub(super) codes: [u8; CHUNK],
}

impl Fields {
    pub(super) const ZERO: Self = Self { factors: [0; _], multipliers: [0; _], codes: [0; _] };

    /// Writes the weights. Each product with a minimum is exact, so fusing it changes nothing.
    pub(super) fn dequantize(mut self, layout: &ChunkLayout, out: &mut [f32]) {
        let codes = layout.spec.codes;
        if let Some(table) = codes.table {
            self.codes.iter_mut().for_each(|code| *code = table[usize::from(*code & 15)]);
        }
        let sub_blocks =
            out[..layout.depth].chunks_mut(codes.sub_block).zip(self.codes.chunks(codes.sub_block));
        dispatch!(|_s| {
            for (sub_block, (out, own_codes)) in sub_blocks.enumerate() {
                let scale = self.coefficient(layout, sub_block, 0);
                // Adding -0 changes no value, not even the sign of a zero.
                let minimum =
                    if codes.has_minimum { self.coefficient(layout, sub_block, 1) } else { -0.0 };
                let sixteens = own_codes.as_chunks::<16>().0;
                for (out, &sixteen) in out.as_chunks_mut::<16>().0.iter_mut().zip(sixteens) {
                    for i in 0..16 {
                        out[i] = (i32::from(sixteen[i]) - codes.offset) as f32 * scale + minimum;
                    }
                }
            }
        });
    }

    /// A sub-block's scale if `side` is 0, and its minimum if it is 1.
    #[inline(always)]
    fn coefficient(&self, layout: &ChunkLayout, sub_block: usize, side: usize) -> f32 {
        let index = sub_block * layout.spec.codes.coefficient_count() + side;
        let factor = |index: usize| f16::from_bits(self.factors[index]).to_f32();
        match layout.spec.scales {
            Scales::F16 => factor(index),
            Scales::Multiples { offset, .. } => {
                factor(side) * (i32::from(self.multipliers[index]) - offset) as f32
            }
            // Half of 2^(exponent - 127), because the table holds doubled values. Exponents 0 and 1
            // give subnormals.
            Scales::Exponents => f32::from_bits(match u32::from(self.factors[index]) {
                exponent @ 0..2 => (exponent + 1) << 21,
                exponent => (exponent - 1) << 23,
            }),
        }
    }

    /// Packs the multipliers and the codes into a column's words, as little-endian bytes.
    pub(super) fn write_words(&self, layout: &ChunkLayout, words: &mut [u8]) {
        let (stream, groups) = words.split_at_mut(4 * layout.multiplier_words());
        if layout.multiplier_bits() > 0 {
            // Eight multipliers fill whole bytes.
            let eights = stream.chunks_exact_mut(layout.multiplier_bits());
            for (bytes, eight) in eights.zip(self.multipliers.as_chunks::<8>().0) {
                let push =
                    |bits: u64, &next: &u8| bits << layout.multiplier_bits() | u64::from(next);
                let bits = eight.iter().rev().fold(0, push);
                bytes.iter_mut().zip(bits.to_le_bytes()).for_each(|(out, byte)| *out = byte);
            }
        }
        (layout.spec.kernels.write_groups)(self, groups);
    }

    pub(super) fn write_groups<C: Coding>(&self, groups: &mut [u8]) {
        let codes = self.codes.as_chunks::<GROUP>().0;
        for (bytes, codes) in groups.chunks_exact_mut(4 * C::CODES.bits).zip(codes) {
            let mut words = [0; QUADS];
            eight_times!(|QUAD| {
                let quad = u32::from_le_bytes(codes.as_chunks().0[QUAD]);
                for part in C::PARTS[QUAD] {
                    words[part.word] |= (quad & part.mask()) >> part.at << part.stored_at;
                }
            });
            bytes.copy_from_slice(&words.map(u32::to_le_bytes).as_flattened()[..bytes.len()]);
        }
    }

    /// The inverse of [`write_words`](Self::write_words).
    pub(super) fn read_words(&mut self, layout: &ChunkLayout, words: &[u8]) {
        let (stream, groups) = words.split_at(4 * layout.multiplier_words());
        let width = layout.multiplier_bits();
        let count = if width == 0 { 0 } else { layout.coefficients(layout.depth) };
        for (index, multiplier) in self.multipliers[..count].iter_mut().enumerate() {
            let byte = index * width / 8;
            let two = u16::from_le_bytes([stream[byte], words[byte + 1]]);
            *multiplier = (two >> (index * width % 8) & ((1 << width) - 1)) as u8;
        }
        let parts: [_; QUADS] = std::array::from_fn(|quad| layout.spec.codes.parts(quad));
        let codes = self.codes.as_chunks_mut::<GROUP>().0;
        for (words, codes) in groups.chunks_exact(4 * layout.spec.codes.bits).zip(codes) {
            let bits = |part: BitField| {
                let word = u32::from_le_bytes(words.as_chunks().0[part.word]);
                word >> part.stored_at << part.at & part.mask()
            };
            for (quad, [high, low]) in codes.as_chunks_mut().0.iter_mut().zip(parts) {
                *quad = (bits(high) | bits(low)).to_le_bytes();
            }
        }
    }
}
