//! Where keys and values lie within a page.
//!
//! A page holds 64 tokens for every head of some layers. Each head's record has four [`Plane`]s, of
//! which some may be empty: keys, values, key scales and value scales. The layout is the same on
//! every tier, and attention reads a record from front to back.
//!
//! A *packed token* is one token's share of each plane, end to end. Tokens are saved and moved in
//! that form, which loses no bit and does not depend on the page.

mod int4;
mod int8;
mod plane;

use std::ops::Range;

use plane::{Order, Plane};
use tilewise_dtypes::internal::{Format, element_count};
use tilewise_dtypes::{Result, bf16, ensure, f16};
use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, Placement, largest_magnitude};
use tilewise_tile::nibbles::{self, MAX_DIM, PER_SCALE, PER_WORD};
use tilewise_tile::{PANEL, panel_range};

use crate::layers::LayerSlot;
use crate::{CacheConfig, Storage};

/// The tokens in a page.
pub const PAGE_TOKENS: usize = PANEL;

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvKind {
    /// The keys.
    Keys,
    /// The values.
    Values,
}

/// How an int8 cache holds the keys of one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum KeyBasis {
    #[default]
    Rotated,
    /// As a saved sequence of version 1 has them. Rotating them would round them a second time.
    Plain,
}

/// Where the keys, or the values, of a record are.
#[derive(Clone, Copy, Debug)]
struct KvPlanes {
    elements: Plane,
    scales: Plane,
}

impl KvPlanes {
    /// Whether the scales change along a row, and so belong to the product, not to the softmax.
    #[inline]
    fn has_scales_in_blocks(&self) -> bool {
        self.scales.format == Format::Bf16
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PageLayout {
    pub(crate) config: CacheConfig,
    pub(crate) page_bytes: usize,
    pub(crate) record_bytes: usize,
    /// The size of a packed token.
    pub(crate) token_bytes: usize,
    planes: [Plane; 4],
    /// Latent values are a part of the keys' planes.
    by_kind: [KvPlanes; 2],
}

impl PageLayout {
    /// The layout of pages that each hold the given number of `layers`.
    pub(crate) fn new(config: CacheConfig, layers: usize) -> Result<Self> {
        check(config)?;
        let mut start = 0;
        let planes = contents(config).map(|(format, len, order)| {
            let plane = Plane { start, format, len, order };
            start = plane.end();
            plane
        });
        let keys = KvPlanes { elements: planes[0], scales: planes[2] };
        let values = if config.is_latent {
            KvPlanes { elements: Plane { len: config.value_dim, ..keys.elements }, ..keys }
        } else {
            KvPlanes { elements: planes[1], scales: planes[3] }
        };
        Ok(Self {
            config,
            page_bytes: element_count("a page", &[layers, config.kv_heads, start])?,
            record_bytes: start,
            token_bytes: planes.iter().map(Plane::token_bytes).sum(),
            planes,
            by_kind: [keys, values],
        })
    }

    /// The bytes of some heads' records within a page.
    #[inline]
    pub(crate) fn records(&self, slot: LayerSlot, heads: Range<usize>) -> Range<usize> {
        let start = (slot.within * self.config.kv_heads + heads.start) * self.record_bytes;
        start..start + heads.len() * self.record_bytes
    }

    #[inline]
    pub(crate) fn record(&self, slot: LayerSlot, head: usize) -> Range<usize> {
        self.records(slot, head..head + 1)
    }

    /// The bytes of every record in a page.
    pub(crate) fn all_records(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.page_bytes).step_by(self.record_bytes.max(1));
        starts.map(|start| start..start + self.record_bytes)
    }

    #[inline]
    fn stored(&self, kind: KvKind) -> &KvPlanes {
        &self.by_kind[kind as usize]
    }

    #[inline]
    pub(crate) fn panel<'a>(&self, record: &'a [u8], kind: KvKind, panel: usize) -> MatRef<'a> {
        self.stored(kind).elements.panel(record, panel)
    }

    #[inline]
    pub(crate) fn in_place_format(&self) -> Option<Format> {
        // Latent values are transposed, as their keys are.
        let is_plain = !self.config.is_latent && self.config.storage != Storage::Int4;
        is_plain.then_some(self.planes[0].format)
    }

    #[inline]
    pub(crate) fn elements<'a>(&self, record: &'a [u8], kind: KvKind) -> &'a [u8] {
        self.stored(kind).elements.elements(record)
    }

    #[inline]
    pub(crate) fn nibbles<'a>(
        &self,
        record: &'a [u8],
        kind: KvKind,
        panel: usize,
    ) -> nibbles::NibbleBlock<'a> {
        int4::block(self.stored(kind), record, panel)
    }

    /// One scale for each token, if the storage has them.
    #[inline]
    pub(crate) fn scales<'a>(&self, record: &'a [u8], kind: KvKind) -> Option<&'a [f32]> {
        let stored = self.stored(kind);
        (stored.scales.len > 0 && !stored.has_scales_in_blocks())
            .then(|| stored.scales.elements(record))
    }

    /// The elements of a row that an int8 cache rotates. Each panel of 64 is rotated separately.
    /// Elements that also serve as a latent value are left alone, so attention never has to rotate
    /// its result back.
    #[inline]
    pub(crate) fn rotated_elements(&self, kind: KvKind, basis: KeyBasis) -> Range<usize> {
        let CacheConfig { head_dim, value_dim, is_latent, storage, .. } = self.config;
        match (storage, kind, basis) {
            (Storage::Int8, KvKind::Keys, KeyBasis::Rotated) if is_latent => value_dim..head_dim,
            (Storage::Int8, KvKind::Keys, KeyBasis::Rotated) => 0..head_dim,
            _ => 0..0,
        }
    }

    /// Stores `rows`, which is `[tokens, dim]`, from the page's token `first`.
    pub(crate) fn write(
        &self,
        record: &mut [u8],
        (kind, basis): (KvKind, KeyBasis),
        first: usize,
        rows: MatRef<'_>,
    ) {
        let stored = self.stored(kind);
        let rotated = self.rotated_elements(kind, basis);
        match self.config.storage {
            _ if kind == KvKind::Values && self.config.is_latent => {}
            Storage::Int8 => int8::write(stored, record, first, rows, rotated),
            Storage::Int4 => int4::write(stored, record, first, rows),
            _ => stored.elements.write(record, first, rows),
        }
    }

    /// Whether any token of a record is not finite, or is nearly too large for the storage. That is
    /// so of every token that overflowed as it was written.
    pub(crate) fn may_have_overflowed(&self, record: &[u8], kind: KvKind) -> bool {
        /// Far below the scale of any row that is out of range, and far above that of a real one.
        const LARGE_SCALE: f32 = 1e18;
        let KvPlanes { elements, scales } = self.stored(kind);
        match (elements.format, scales.format) {
            (Format::F32, _) => false,
            (Format::F16, _) => reaches(elements.elements(record), f16::INFINITY.to_bits()),
            (Format::Bf16, _) => reaches(elements.elements(record), bf16::INFINITY.to_bits()),
            (_, Format::Bf16) => {
                reaches(scales.elements(record), bf16::from_f32(LARGE_SCALE).to_bits())
            }
            _ => !(0.0..LARGE_SCALE).contains(&largest_magnitude(scales.elements(record))),
        }
    }

    /// The inverse of `write`.
    pub(crate) fn read(
        &self,
        record: &[u8],
        (kind, basis): (KvKind, KeyBasis),
        first: usize,
        rows: MatMut<'_>,
    ) {
        let stored = self.stored(kind);
        let rotated = self.rotated_elements(kind, basis);
        match self.config.storage {
            Storage::Int8 => int8::read(stored, record, first, rows, rotated),
            Storage::Int4 => int4::read(stored, record, first, rows),
            _ => stored.elements.read(record, first, rows),
        }
    }

    /// Fills `packed` with some of a record's tokens. Their padding is left alone.
    pub(crate) fn pack(&self, record: &[u8], tokens: Range<usize>, packed: &mut [u8]) {
        for (plane, placement) in self.packed_planes(tokens.len()) {
            plane.read(record, tokens.start, MatMut::new(packed, plane.format, placement));
        }
    }

    /// The inverse of `pack`.
    pub(crate) fn unpack(&self, record: &mut [u8], tokens: Range<usize>, packed: &[u8]) {
        for (plane, placement) in self.packed_planes(tokens.len()) {
            plane.write(record, tokens.start, MatRef::new(packed, plane.format, placement));
        }
    }

    /// Where each plane's elements lie within a buffer of packed `tokens`.
    fn packed_planes(&self, tokens: usize) -> impl Iterator<Item = (&Plane, Placement)> {
        let mut start = 0;
        self.planes.iter().map(move |plane| {
            let size = plane.format.size();
            let offset = start / size;
            start += plane.token_bytes();
            let strides = [self.token_bytes / size, 1];
            (plane, Placement { offset, shape: [tokens, plane.len], strides })
        })
    }
}

/// Whether any of some 16-bit floats is NaN, or has at least the magnitude with these bits.
fn reaches(floats: &[i16], bound: u16) -> bool {
    dispatch!(|_s| floats.iter().fold(0, |largest, bits| largest.max(bits & i16::MAX)))
        >= bound.cast_signed()
}

fn check(config: CacheConfig) -> Result<()> {
    let CacheConfig { head_dim, value_dim, is_latent, storage, .. } = config;
    let longest = head_dim.max(value_dim);
    // This bounds the sums of the planes' sizes.
    element_count("a head", &[longest, 16 * PAGE_TOKENS])?;
    ensure!(
        !is_latent || value_dim <= head_dim,
        Shape,
        "latent values have {value_dim} elements, but keys have only {head_dim}"
    );
    if storage == Storage::Int4 {
        ensure!(!is_latent, Parameter, "latent values cannot be Int4, which rotates whole keys");
        ensure!(
            longest <= MAX_DIM,
            Shape,
            "a head has {longest} elements, but Int4 takes {MAX_DIM}"
        );
    }
    Ok(())
}

/// The element type, length and order of each plane.
fn contents(config: CacheConfig) -> [(Format, usize, Order); 4] {
    use Order::{NibblePanels, Panels, Transposed};
    let CacheConfig { head_dim, value_dim, is_latent, storage, .. } = config;
    let (format, scales) = match storage {
        Storage::F32 => (Format::F32, 0),
        Storage::F16 => (Format::F16, 0),
        Storage::Bf16 => (Format::Bf16, 0),
        Storage::Int8 => (Format::I8, 1),
        Storage::Int4 => {
            return [
                (Format::I32, head_dim.div_ceil(PER_WORD), Transposed),
                (Format::I32, value_dim.div_ceil(PER_WORD), NibblePanels),
                (Format::Bf16, head_dim.div_ceil(PER_SCALE), Transposed),
                (Format::F32, 1, Transposed),
            ];
        }
    };
    let own_values = usize::from(!is_latent);
    [
        (format, head_dim, Transposed),
        (format, own_values * value_dim, Panels),
        (Format::F32, scales, Transposed),
        (Format::F32, own_values * scales, Transposed),
    ]
}

/// Cuts `tokens` at page boundaries: the page, the first token within it, and the place within `tokens`.
pub(crate) fn by_page(tokens: Range<usize>) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    let pages = if tokens.is_empty() {
        0..0
    } else {
        tokens.start / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS)
    };
    pages.map(move |page| {
        let within = panel_range(page, tokens.end);
        let start = within.start.max(tokens.start);
        (page, start % PAGE_TOKENS, start - tokens.start..within.end - tokens.start)
    })
}
