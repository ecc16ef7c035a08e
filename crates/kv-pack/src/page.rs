//! Where keys and values lie within a page.
//!
//! A page holds 64 tokens for every head of some layers. Each head's record is:
//!
//! 1. keys as `[head_dim][64 tokens]`, so that a vector of scores needs no horizontal sum;
//! 2. values in panels of `[64 tokens][64 dims]`, the last one narrower and padded with zeros;
//! 3. for int8, 64 key scales and 64 value scales.
//!
//! The layout is the same on every tier, and attention reads a record from front to back.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Format, cast, cast_mut, element_count};
use tilewise_strided::{MatMut, MatRef, Placement, copy, quantize_row};
use tilewise_tile::{COLUMN_GROUP, PANEL, panel_range};

use crate::layers::Home;
use crate::{CacheConfig, Storage};

/// The tokens in a page.
pub const PAGE_TOKENS: usize = PANEL;

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The keys.
    Keys,
    /// The values.
    Values,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PageLayout {
    pub(crate) config: CacheConfig,
    pub(crate) page_bytes: usize,
    format: Format,
    padded_value_dim: usize,
    record_bytes: usize,
}

impl PageLayout {
    /// For pages of so many `layers`.
    pub(crate) fn new(config: CacheConfig, layers: usize) -> Result<Self> {
        let CacheConfig { kv_heads, head_dim, value_dim, storage, .. } = config;
        let (format, scale_bytes) = match storage {
            Storage::F32 => (Format::F32, 0),
            Storage::F16 => (Format::F16, 0),
            Storage::Bf16 => (Format::Bf16, 0),
            Storage::Int8 => (Format::I8, 2 * size_of::<f32>()),
        };
        // This bounds the sums below.
        element_count("a head", &[head_dim.max(value_dim), 16 * PAGE_TOKENS])?;
        let padded_value_dim = value_dim.next_multiple_of(COLUMN_GROUP);
        let record_bytes =
            PAGE_TOKENS * ((head_dim + padded_value_dim) * format.size() + scale_bytes);
        let page_bytes = element_count("a page", &[layers, kv_heads, record_bytes])?;
        Ok(Self { config, page_bytes, format, padded_value_dim, record_bytes })
    }

    /// The bytes of one head's record within a page.
    #[inline]
    pub(crate) fn record(&self, home: Home, head: usize) -> Range<usize> {
        let start = (home.within * self.config.kv_heads + head) * self.record_bytes;
        start..start + self.record_bytes
    }

    pub(crate) fn dim(&self, half: Half) -> usize {
        match half {
            Half::Keys => self.config.head_dim,
            Half::Values => self.config.value_dim,
        }
    }

    /// One panel as `[tokens, dims]`, padding included.
    #[inline]
    fn placement(&self, half: Half, panel: usize) -> Placement {
        let offset = panel * PANEL * PAGE_TOKENS;
        match half {
            Half::Keys => {
                let width = panel_range(panel, self.config.head_dim).len();
                Placement { offset, shape: [PAGE_TOKENS, width], strides: [1, PAGE_TOKENS] }
            }
            Half::Values => {
                let width = panel_range(panel, self.padded_value_dim).len();
                let offset = self.config.head_dim * PAGE_TOKENS + offset;
                Placement { offset, shape: [PAGE_TOKENS, width], strides: [width, 1] }
            }
        }
    }

    #[inline]
    pub(crate) fn panel<'a>(&self, record: &'a [u8], half: Half, panel: usize) -> MatRef<'a> {
        MatRef::new(record, self.format, self.placement(half, panel))
    }

    #[inline]
    fn scale_bytes(&self, half: Half) -> Option<Range<usize>> {
        let len = PAGE_TOKENS * size_of::<f32>();
        (self.format == Format::I8).then(|| {
            let start = self.record_bytes - if half == Half::Keys { 2 * len } else { len };
            start..start + len
        })
    }

    #[inline]
    pub(crate) fn scales<'a>(&self, record: &'a [u8], half: Half) -> Option<&'a [f32]> {
        self.scale_bytes(half).map(|bytes| cast(&record[bytes]))
    }

    /// Stores `rows`, which is `[tokens, dim]`, from the page's token `first`.
    pub(crate) fn write(
        &self,
        record: &mut [u8],
        half: Half,
        first: usize,
        rows: MatRef<'_>,
        scratch: &mut [f32],
    ) {
        let Some(scales) = self.scale_bytes(half) else {
            return self.write_panels(record, half, first, rows);
        };
        let [tokens, dim] = rows.shape();
        let (wide, narrow) = scratch.split_at_mut(dim);
        let narrow: &mut [i8] = cast_mut(narrow);
        for token in 0..tokens {
            copy(rows.part(token..token + 1, 0..dim), MatMut::row(wide));
            let scale = quantize_row(wide, MatMut::row(&mut narrow[token * dim..][..dim]));
            cast_mut(&mut record[scales.clone()])[first + token] = scale;
        }
        self.write_panels(record, half, first, MatRef::rows(narrow, [tokens, dim], dim));
    }

    /// The `f32` elements of scratch that `write` needs: one wide row, and a page of narrow ones.
    pub(crate) fn write_scratch(&self) -> usize {
        let dim = self.config.head_dim.max(self.config.value_dim);
        if self.format == Format::I8 { dim + dim * PAGE_TOKENS / size_of::<f32>() } else { 0 }
    }

    fn write_panels(&self, record: &mut [u8], half: Half, first: usize, rows: MatRef<'_>) {
        let [tokens, dim] = rows.shape();
        for panel in 0..dim.div_ceil(PANEL) {
            let dims = panel_range(panel, dim);
            let mut stored = MatMut::new(record, self.format, self.placement(half, panel));
            copy(
                rows.part(0..tokens, dims.clone()),
                stored.part(first..first + tokens, 0..dims.len()),
            );
        }
    }

    /// The inverse of `write`.
    pub(crate) fn read(&self, record: &[u8], half: Half, first: usize, mut rows: MatMut<'_>) {
        let [tokens, dim] = rows.as_ref().shape();
        for panel in 0..dim.div_ceil(PANEL) {
            let dims = panel_range(panel, dim);
            let stored = self.panel(record, half, panel).part(first..first + tokens, 0..dims.len());
            let Some(scales) = self.scales(record, half) else {
                copy(stored, rows.part(0..tokens, dims));
                continue;
            };
            let wide = &mut [0.0_f32; PANEL][..dims.len()];
            for token in 0..tokens {
                copy(stored.part(token..token + 1, 0..dims.len()), MatMut::row(wide));
                wide.iter_mut().for_each(|x| *x *= scales[first + token]);
                copy(MatRef::row(wide), rows.part(token..token + 1, dims.clone()));
            }
        }
    }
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
