//! Keys and values that are found row by row: in the caller's pages or tensors, or along a branch of a tree.

use std::ops::Range;

use tilewise_kv_pack::internal::KvKind;
use tilewise_strided::{MatMut, MatRef, Placement, Raw, copy};
use tilewise_tile::floats::plain_rows::{RUN, RowRun};
use tilewise_tile::{COLUMN_GROUP, PANEL, panel_range};

use super::Branch;
use super::prefetch::RunPrefetcher;
use crate::kernel::rows::StripRows;
use crate::kernel::segment::SegmentLayout;
use crate::paged::{PageList, Paged};

/// Memory for one block that has been gathered.
pub(in crate::kernel) type Gathered = [[f32; PANEL]; PANEL];

pub(in crate::kernel) struct Scattered<'a> {
    by_kind: [Head<'a>; 2],
    pages: PageList<'a>,
    /// Only these positions are sure to have a page.
    seen: Range<usize>,
    branch: Option<&'a Branch>,
}

/// One head's keys or values.
struct Head<'a> {
    tensor: &'a Raw<'a>,
    offset: usize,
    /// For pages, tokens and elements.
    strides: [usize; 3],
    dim: usize,
}

impl<'a> Scattered<'a> {
    pub(super) fn of_pages(
        paged: &'a Paged<'a>,
        rows: &StripRows<'_>,
        branch: Option<&'a Branch>,
    ) -> Self {
        let by_kind = paged.tensors.each_ref().map(|tensor| {
            let strides = tensor.layout.strides();
            // An empty tensor may have any strides.
            let offset = rows.strip.kv_head.wrapping_mul(strides[2]);
            Head {
                tensor,
                offset,
                strides: [strides[0], strides[1], strides[3]],
                dim: tensor.shape()[3],
            }
        });
        Self { by_kind, pages: paged.list(rows.sequence()), seen: rows.strip.keys.clone(), branch }
    }

    pub(super) fn of_tensors(
        tensors: &'a [Raw<'a>; 2],
        rows: &StripRows<'_>,
        branch: Option<&'a Branch>,
    ) -> Self {
        let by_kind = tensors.each_ref().map(|tensor| {
            let first = rows.segment.keys.start;
            let layout = SegmentLayout::of_vectors(&tensor.layout, rows.sequence(), first);
            Head {
                tensor,
                offset: layout.offset(0, rows.strip.kv_head),
                strides: [0, layout.token_stride, layout.dim_stride],
                dim: tensor.shape()[tensor.shape().len() - 1],
            }
        });
        Self { by_kind, pages: PageList::WHOLE, seen: rows.strip.keys.clone(), branch }
    }

    /// The rows of `page` to prefetch while one of the `panels` of the previous page is multiplied.
    /// Each panel prefetches some whole rows, since memory serves those faster than parts of every
    /// row.
    #[inline]
    pub(in crate::kernel) fn upcoming(
        &self,
        page: Option<(KvKind, usize)>,
        [panel, panels]: [usize; 2],
    ) -> RunPrefetcher<'a, impl Iterator<Item = MatRef<'a>>> {
        let (kind, all) =
            page.map_or((KvKind::Keys, 0..0), |(kind, page)| (kind, self.positions(page)));
        let cut = |panel: usize| all.start + all.len() * panel / panels;
        let share = cut(panel)..cut(panel + 1);
        let runs = self.runs(kind, share.clone(), 0..self.by_kind[kind as usize].dim);
        RunPrefetcher::new(runs.map(|(_, run)| run), share.len())
    }

    /// Widens a block into `gathered`, in the shape that [`InPlace::block`](super::InPlace::block)
    /// gives. Before it copies each run of keys, it calls `prefetch` with the length of the run and
    /// the number of keys that are left, the run included. The caller can then spread its
    /// prefetches evenly.
    pub(in crate::kernel) fn gather<'s>(
        &self,
        kind: KvKind,
        [page, panel]: [usize; 2],
        mut prefetch: impl FnMut([usize; 2]),
        gathered: &'s mut Gathered,
    ) -> MatRef<'s> {
        let staging = gathered.as_flattened_mut();
        let columns = panel_range(panel, self.by_kind[kind as usize].dim);
        let dims = columns.len();
        let positions = self.positions(page);
        if positions.len() < PANEL || !dims.is_multiple_of(COLUMN_GROUP) {
            staging.fill(0.0);
        }
        let shape = match kind {
            KvKind::Keys => [dims, PANEL],
            KvKind::Values => [PANEL, dims.next_multiple_of(COLUMN_GROUP)],
        };
        let block = MatMut::rows(staging, shape, PANEL);
        let mut by_key = if kind == KvKind::Keys { block.transposed() } else { block };

        let mut left = positions.len();
        for (keys, run) in self.runs(kind, positions, columns) {
            prefetch([keys.len(), left]);
            left -= keys.len();
            copy(run, by_key.part(keys, 0..dims));
        }
        MatRef::rows(staging, shape, PANEL)
    }

    /// The 16 tokens from `position`, for some `heads` from the strip's first. A position that the strip
    /// does not see may have no page, so it gets the row of the nearest one that it does.
    #[inline]
    pub(in crate::kernel) fn run(&self, kind: KvKind, position: usize, heads: usize) -> RowRun<'a> {
        let Head { tensor, offset, strides, dim } = self.by_kind[kind as usize];
        let (seen, page_tokens) = (&self.seen, self.pages.page_tokens);
        let start_of = |position: usize| {
            let key = position.clamp(seen.start, seen.end - 1);
            offset
                + self.pages.entry(key / page_tokens) as usize * strides[0]
                + key % page_tokens * strides[1]
        };
        let is_in_one_page = position % page_tokens + RUN <= page_tokens;
        let starts = if is_in_one_page && seen.start <= position && position + RUN <= seen.end {
            let first = start_of(position);
            std::array::from_fn(|token| first + token * strides[1])
        } else {
            std::array::from_fn(|token| start_of(position + token))
        };
        let head_stride = tensor.layout.strides()[tensor.shape().len() - 2];
        RowRun { format: tensor.format, data: tensor.bytes, starts, heads, head_stride, dim }
    }

    fn positions(&self, page: usize) -> Range<usize> {
        self.seen.start.max(page * PANEL)..self.seen.end.min((page + 1) * PANEL)
    }

    /// Cuts some positions of a page into runs of evenly spaced rows. Yields each run's positions
    /// within the page, and its `[keys, dims]` matrix.
    #[inline]
    fn runs(
        &self,
        kind: KvKind,
        mut positions: Range<usize>,
        dims: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, MatRef<'a>)> {
        let Head { tensor, offset, strides, .. } = self.by_kind[kind as usize];
        std::iter::from_fn(move || {
            let position = positions.start;
            if positions.is_empty() || dims.is_empty() {
                return None;
            }
            let (key, adjacent) =
                self.keys_from(position, positions.len().min(RUN - position % RUN));
            let page_tokens = self.pages.page_tokens;
            let [page, token] = [self.pages.entry(key / page_tokens) as usize, key % page_tokens];
            let count = adjacent.min(page_tokens - token);
            positions.start += count;
            let run = tensor.matrix(Placement {
                offset: offset + page * strides[0] + token * strides[1] + dims.start * strides[2],
                shape: [count, dims.len()],
                strides: [strides[1], strides[2]],
            });
            Some((position % PANEL..position % PANEL + count, run))
        })
    }

    /// The key at `position`, and how many of the `most` from there on are adjacent.
    #[inline]
    fn keys_from(&self, position: usize, most: usize) -> (usize, usize) {
        let Some(branch) = self.branch else { return (position, most) };
        let keys = &branch.keys[position - branch.first..][..most];
        (keys[0], keys.iter().zip(keys[0]..).take_while(|&(&key, next)| key == next).count())
    }
}
