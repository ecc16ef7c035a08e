//! Both products of a key block, for one query on keys and values in plain rows.

use std::ops::Range;

use tilewise_kv_pack::internal::KvKind;
use tilewise_simd::dispatch;
use tilewise_tile::floats::plain_rows::{RUN, RowRun};
use tilewise_tile::{PANEL, RowSlot};

use super::KeyBlock;
use crate::kernel::source::Scattered;
use crate::kernel::visible::extent;
use crate::schedule::{BLOCK_PAGES, KEY_BLOCK};

/// The prefetch distance, in elements. 8 KiB of f16 is about twice what arrives in one memory latency.
const PREFETCH_ELEMENTS: usize = 4096;

impl KeyBlock<'_> {
    /// Queries x keys into the scores, or weights x values into `out`. Every row sees the same keys.
    #[inline(never)]
    pub(super) fn multiply_plain_rows(
        &mut self,
        source: &Scattered<'_>,
        kind: KvKind,
        out: &mut [[f32; PANEL]],
    ) {
        let (height, first_key, span) =
            (self.rows.len(), self.first_page * PANEL, self.seen_span());
        let heads = self.rows.job.schedule.heads;
        let kv_heads = height / heads.group();
        let distance =
            (PREFETCH_ELEMENTS.div_ceil(RUN * kv_heads * heads.dim) * RUN).min(span.len());
        // The keys of this block are followed by its values, and those by the keys of the next.
        let runs = |key: usize| -> [RowRun<'_>; 2] {
            let upcoming = match (kind, (key + distance).checked_sub(span.end)) {
                (_, None) => (kind, key + distance),
                (KvKind::Keys, Some(beyond)) => (KvKind::Values, span.start + beyond),
                (KvKind::Values, Some(beyond)) => (KvKind::Keys, KEY_BLOCK + beyond),
            };
            [(kind, key), upcoming].map(|(kind, key)| source.run(kind, first_key + key, kv_heads))
        };
        let [queries, scores] =
            [&mut *self.buffers.queries, self.buffers.scores].map(RowSlot::floats);
        let pages = (0..BLOCK_PAGES).filter(|&page| self.seen[page] != 0);
        for (index, page) in pages.enumerate() {
            let scores = &mut scores[page * height..][..height];
            let columns =
                (0..PANEL).step_by(RUN).map(|column| (column, (self.seen[page] >> column) as u16));
            let columns = columns.filter(|&(_, visible)| visible != 0);
            if kind == KvKind::Keys {
                for (column, _) in columns {
                    let [keys, upcoming] = &runs(page * PANEL + column);
                    keys.score(upcoming, queries, scores, column);
                }
                continue;
            }
            // As in the register tile, each page is accumulated from zero and then added to the result.
            let acc = if index == 0 { &mut *out } else { &mut self.buffers.gathered[..out.len()] };
            acc.fill([0.0; PANEL]);
            for (column, visible) in columns {
                let [values, upcoming] = &runs(page * PANEL + column);
                values.add_weighted(upcoming, (scores, column, visible), acc);
            }
            if index > 0 {
                let terms =
                    out.as_flattened_mut().iter_mut().zip(self.buffers.gathered.as_flattened());
                dispatch!(|_s| terms.for_each(|(total, page)| *total += page));
            }
        }
    }

    /// The keys of this block from the first run that is seen to the last.
    fn seen_span(&self) -> Range<usize> {
        let pages = self.seen.iter().enumerate().filter(|(_, bits)| **bits != 0);
        let keys = pages.map(|(page, &bits)| {
            page * PANEL + extent(bits).start..page * PANEL + extent(bits).end
        });
        let Range { start, end } = keys.reduce(|a, b| a.start..b.end).unwrap_or_default();
        start - start % RUN..end.next_multiple_of(RUN)
    }
}
