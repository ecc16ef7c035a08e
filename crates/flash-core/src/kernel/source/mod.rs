//! One KV head of one sequence, as blocks of at most 64 x 64.

mod cached;
mod prefetch;
mod scattered;

pub(super) use cached::Cached;
pub(super) use scattered::{Gathered, Scattered};
use tilewise_kv_pack::Storage;
use tilewise_kv_pack::internal::KvKind;
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::panel_range;

use super::rows::StripRows;
use super::segment::SegmentLayout;
use crate::context::Origin;
use crate::schedule::KEY_BLOCK;

/// The key at each position of one key block, for one branch of a tree.
pub(super) struct Branch {
    pub(super) first: usize,
    pub(super) keys: [usize; KEY_BLOCK],
}

pub(super) enum KvSource<'a> {
    InPlace(InPlace<'a>),
    Nibbles(Cached<'a>),
    Scattered(Scattered<'a>),
    /// Rows that are multiplied where they lie, for all the strip's KV heads.
    PlainRows(Scattered<'a>),
}

/// Blocks that a tile can read where they lie.
pub(super) enum InPlace<'a> {
    /// Keys and values, each as `[keys, dim]`.
    Tensors([MatRef<'a>; 2]),
    Cached(Cached<'a>),
}

impl<'a> KvSource<'a> {
    /// With a `branch`, the source serves only that key block, and comes with scratch for
    /// rearranged pages.
    pub(super) fn new(rows: &StripRows<'a>, branch: Option<(&'a Branch, &'a mut [f32])>) -> Self {
        match (rows.job.context, branch) {
            (Origin::Tensors(tensors), _) if rows.job.schedule.reads_plain_rows => {
                Self::PlainRows(Scattered::of_tensors(tensors, rows, None))
            }
            (Origin::Paged(paged), _) if rows.job.schedule.reads_plain_rows => {
                Self::PlainRows(Scattered::of_pages(paged, rows, None))
            }
            (Origin::Tensors(tensors), None) => {
                Self::InPlace(InPlace::Tensors(tensors.each_ref().map(|t| head_of(t, rows))))
            }
            (Origin::Tensors(tensors), Some((branch, _))) => {
                Self::Scattered(Scattered::of_tensors(tensors, rows, Some(branch)))
            }
            (Origin::Paged(paged), branch) => {
                Self::Scattered(Scattered::of_pages(paged, rows, branch.map(|(branch, _)| branch)))
            }
            (&Origin::Cached { cache, layer, sequences }, branch) => {
                let cached = Cached::new(cache, sequences[rows.sequence()], layer, rows, branch);
                match cache.storage() {
                    Storage::Int4 => Self::Nibbles(cached),
                    _ => Self::InPlace(InPlace::Cached(cached)),
                }
            }
        }
    }

    /// A factor for each key of a page, if the products need one.
    #[inline]
    pub(super) fn scales(&self, kind: KvKind, page: usize) -> Option<&'a [f32]> {
        match self {
            Self::InPlace(InPlace::Cached(cached)) | Self::Nibbles(cached) => {
                cached.record(page).scales(kind)
            }
            _ => None,
        }
    }
}

impl<'a> InPlace<'a> {
    /// The right operand of a product: `[dims, keys]` for keys, and `[keys, dims]` for values.
    #[inline(always)]
    pub(super) fn block(&self, kind: KvKind, page: usize, panel: usize) -> MatRef<'a> {
        match (self, kind) {
            (Self::Tensors([keys, _]), KvKind::Keys) => part_of(keys, page, panel).transposed(),
            (Self::Tensors([_, values]), KvKind::Values) => part_of(values, page, panel),
            (Self::Cached(cached), KvKind::Keys) => {
                cached.record(page).panel(kind, panel).transposed()
            }
            (Self::Cached(cached), KvKind::Values) => {
                let whole = cached.record(page).panel(kind, panel);
                whole.part(0..panel_range(page, cached.keys).len(), 0..whole.shape()[1])
            }
        }
    }
}

fn head_of<'a>(tensor: &Raw<'a>, rows: &StripRows<'_>) -> MatRef<'a> {
    let tokens = &rows.segment.keys;
    let layout = SegmentLayout::of_vectors(&tensor.layout, rows.sequence(), tokens.start);
    tensor.matrix(Placement {
        offset: if tokens.is_empty() { 0 } else { layout.offset(0, rows.strip.kv_head) },
        shape: [tokens.len(), tensor.shape()[tensor.shape().len() - 1]],
        strides: [layout.token_stride, layout.dim_stride],
    })
}

#[inline]
fn part_of<'a>(tensor: &MatRef<'a>, page: usize, panel: usize) -> MatRef<'a> {
    let [keys, dim] = tensor.shape();
    tensor.part(panel_range(page, keys), panel_range(panel, dim))
}
