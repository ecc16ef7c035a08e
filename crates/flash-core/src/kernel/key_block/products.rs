//! Both products of a key block, trimmed to the keys that each tile sees.

use tilewise_dtypes::internal::Format;
use tilewise_kv_pack::internal::KvKind;
use tilewise_tile::floats::{Along, Floats, PagedB};
use tilewise_tile::{
    COLUMN_GROUP, Choice, Extent, Operands, PANEL, PacksInPlace, RowSlot, panel_range,
};

use super::reader::{BlockId, BlockReader, InPlaceReader, NextPage};
use super::{Buffers, KeyBlock};
use crate::kernel::source::{Cached, InPlace, KvSource};
use crate::kernel::visible::extent;
use crate::schedule::{BLOCK_PAGES, BLOCKING};

impl KeyBlock<'_> {
    /// The key block's first page from `page` on that any row sees.
    #[inline]
    pub(super) fn seen_from(&self, page: usize) -> Option<usize> {
        (page..BLOCK_PAGES).find(|&page| self.seen[page] != 0)
    }

    /// Queries x keys into the scores, or weights x values into `out`. The page that is read after
    /// the last is `then`.
    #[inline(always)]
    pub(super) fn multiply_pages(
        &mut self,
        kind: KvKind,
        then: NextPage,
        out: &mut [[f32; PANEL]],
    ) {
        if let KvSource::PlainRows(source) = self.source {
            return self.multiply_plain_rows(source, kind, out);
        }
        if self.whole
            && self.rows.len() <= BLOCKING.tile_rows
            && let Choice::Floats(Floats::EXACT) = self.rows.job.product
            && let KvSource::InPlace(InPlace::Cached(cached)) = self.source
            && let Some(format) = cached.pages.in_place_format()
        {
            return self.multiply_cache_pages(cached, format, kind, then, out);
        }
        let (in_place, to) = (|source| InPlaceReader { source, upcoming: None }, (kind, then, out));
        match (self.rows.job.product, self.source) {
            (Choice::Floats(p), KvSource::InPlace(b)) => self.multiply_blocks(p, in_place(b), to),
            (Choice::Floats(p), KvSource::Scattered(b)) => self.multiply_blocks(p, b, to),
            (Choice::Bf16Pairs(p), KvSource::InPlace(b)) => {
                self.multiply_blocks(p, in_place(b), to)
            }
            (Choice::Bf16Pairs(p), KvSource::Scattered(b)) => self.multiply_blocks(p, b, to),
            (Choice::Bf16Tiles(p), KvSource::InPlace(b)) => {
                self.multiply_blocks(p, in_place(b), to)
            }
            (Choice::Bf16Tiles(p), KvSource::Scattered(b)) => self.multiply_blocks(p, b, to),
            (Choice::Nibbles(p), KvSource::Nibbles(b)) => self.multiply_blocks(p, b, to),
            (other, _) => unreachable!("{other:?} was not chosen for this source"),
        }
    }

    /// The fast path of decoding: one tile sees every key, and they are in our cache.
    #[inline(always)]
    fn multiply_cache_pages(
        &mut self,
        cached: &Cached<'_>,
        format: Format,
        kind: KvKind,
        then: NextPage,
        out: &mut [[f32; PANEL]],
    ) {
        let pages = &mut [&[][..]; BLOCK_PAGES];
        for (page, bytes) in pages.iter_mut().enumerate() {
            *bytes = cached.record(self.first_page + page).elements(kind);
        }
        let then = then.map(|(kind, page)| cached.record(self.first_page + page).elements(kind));
        let heads = self.rows.job.schedule.heads;
        let [queries, scores] =
            [&mut *self.buffers.queries, self.buffers.scores].map(RowSlot::floats);
        let (along, len, a, c) = match kind {
            KvKind::Keys => (Along::Depth, heads.dim, queries, scores),
            KvKind::Values => (Along::Width, heads.value_dim, scores, out),
        };
        PagedB { format, pages, along, len, then }.multiply(
            self.rows.len(),
            a.as_flattened(),
            c.as_flattened_mut(),
        );
    }

    #[inline(never)]
    fn multiply_blocks<P: PacksInPlace>(
        &mut self,
        product: P,
        mut reader: impl BlockReader<P>,
        (kind, then, out): (KvKind, NextPage, &mut [[f32; PANEL]]),
    ) {
        let height = self.rows.len();
        let heads = self.rows.job.schedule.heads;
        let dims = [heads.dim, heads.value_dim];
        for page in 0..BLOCK_PAGES {
            if self.seen[page] == 0 {
                continue;
            }
            let (parts, tiles) = self.find_parts(kind, page);
            let next_page = self.seen_from(page + 1).map(|page| (kind, page)).or(then);
            let next_page = next_page.map(|(kind, page)| (kind, self.first_page + page));
            let Buffers { queries, scores, staging, gathered } = &mut self.buffers;
            let (parts, scores) =
                (&mut self.parts[..parts], &mut scores[page * height..][..height]);
            for panel in 0..dims[kind as usize].div_ceil(PANEL) {
                let id = BlockId { kind, page: self.first_page + page, panel, next_page, dims };
                let (b, depth, mut prefetch) = reader.block(id, tiles, gathered);
                for part in &mut *parts {
                    match kind {
                        KvKind::Keys => (part.depth, part.accumulate) = (0..depth, panel > 0),
                        KvKind::Values => part.columns = 0..panel_range(panel, dims[1]).len(),
                    }
                }
                let (a, c) = match kind {
                    KvKind::Keys => (&queries[panel * height..], RowSlot::floats(scores)),
                    KvKind::Values => (&*scores, &mut out[panel * height..][..height]),
                };
                let (a, prefetch) = (RowSlot::packed::<P>(a), &mut prefetch);
                product.multiply(parts, Operands { a, b, c, staging, prefetch });
            }
        }
    }

    /// Fills in the parts of a page's product: adjacent tiles that see the same keys are one part.
    /// Returns the number of parts, and of tiles.
    #[inline(always)]
    fn find_parts(&mut self, kind: KvKind, page: usize) -> (usize, usize) {
        if self.whole {
            self.parts[0] = Extent::whole(self.rows.len(), [PANEL; 2], page > 0);
            return (1, BLOCKING.tiles(self.rows.len()));
        }
        let (mut parts, mut tiles) = (0, 0);
        for (rows, seen) in BLOCKING.row_tiles(self.rows.len()).zip(&self.tiles) {
            if seen[page] == 0 {
                continue;
            }
            tiles += 1;
            let (keys, mut part) = (extent(seen[page]), Extent { rows, ..Extent::default() });
            if kind == KvKind::Keys {
                let start = keys.start - keys.start % COLUMN_GROUP;
                part.columns = start..keys.end.next_multiple_of(COLUMN_GROUP);
            } else {
                (part.depth, part.accumulate) = (keys, seen[..page].iter().any(|&bits| bits != 0));
            }
            match self.parts[..parts].last_mut() {
                Some(last) if last.is_continued_by(&part) => last.rows.end = part.rows.end,
                _ => (self.parts[parts], parts) = (part, parts + 1),
            }
        }
        (parts, tiles)
    }
}
