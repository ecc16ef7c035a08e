//! Looking up the 64 x 64 blocks of keys and values, and choosing what to prefetch during each.

use tilewise_kv_pack::internal::KvKind;
use tilewise_strided::MatRef;
use tilewise_tile::nibbles::{NibbleBlock, Nibbles};
use tilewise_tile::{PANEL, Prefetch, Product, Region};

use crate::kernel::source::{Cached, Gathered, InPlace, Scattered};

/// The keys or values that are read next, and so are prefetched, with the index of their page.
pub(super) type NextPage = Option<(KvKind, usize)>;

/// A block, and the page that is read after its own. Pages count from the sequence's first.
#[derive(Clone, Copy)]
pub(super) struct BlockId {
    pub(super) kind: KvKind,
    pub(super) page: usize,
    pub(super) panel: usize,
    pub(super) next_page: NextPage,
    /// The head sizes of keys and of values.
    pub(super) dims: [usize; 2],
}

impl BlockId {
    /// The block to prefetch: the same panel of the next page if `by_a_page`, and otherwise the
    /// block that is multiplied next.
    #[inline(always)]
    fn ahead(&self, by_a_page: bool) -> Option<(KvKind, usize, usize)> {
        let has = |kind: KvKind, panel: usize| panel * PANEL < self.dims[kind as usize];
        let ((kind, page), panel) = match self.panel + 1 {
            _ if by_a_page => (self.next_page?, self.panel),
            following if has(self.kind, following) => ((self.kind, self.page), following),
            _ => (self.next_page?, 0),
        };
        has(kind, panel).then_some((kind, page, panel))
    }
}

/// A source of blocks in the form that the product `P` takes.
pub(super) trait BlockReader<P: Product> {
    /// Returns a block, its depth, and what to prefetch while that many `tiles` multiply it. Blocks
    /// must be asked for in order.
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        gathered: &'s mut Gathered,
    ) -> (P::B<'s>, usize, Prefetch);
}

/// | When | Prefetches | Because |
/// |---|---|---|
/// | One or two tiles | The very next block | Each block is then looked up only once |
/// | More tiles | The same panel of the next page | There is time for a longer distance |
/// | A ragged last panel | The same panel of the next page | A narrow panel ends too soon to prefetch a full one |
pub(super) struct InPlaceReader<'a> {
    pub(super) source: &'a InPlace<'a>,
    /// The next block, if it was looked up to be prefetched.
    pub(super) upcoming: Option<MatRef<'a>>,
}

impl<P: for<'s> Product<B<'s> = MatRef<'s>>> BlockReader<P> for InPlaceReader<'_> {
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        _: &'s mut Gathered,
    ) -> (MatRef<'s>, usize, Prefetch) {
        let block = match self.upcoming.take() {
            Some(block) => block,
            None => self.source.block(id.kind, id.page, id.panel),
        };
        let by_a_page = tiles > 2 || !id.dims[id.kind as usize].is_multiple_of(PANEL);
        let mut region = Region::EMPTY;
        if let Some((kind, page, panel)) = id.ahead(by_a_page) {
            let block = self.source.block(kind, page, panel);
            region = Region::of(block);
            self.upcoming = (!by_a_page).then_some(block);
        }
        (block, block.shape()[0], Prefetch::new(region, tiles))
    }
}

impl BlockReader<Nibbles> for &Cached<'_> {
    /// Blocks of nibbles are so small that prefetching the very next one would be too late.
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        _: &'s mut Gathered,
    ) -> (NibbleBlock<'s>, usize, Prefetch) {
        let block = |(kind, page, panel)| self.record(page).nibbles(kind, panel);
        let region = id.ahead(true).map_or(Region::EMPTY, |next| block(next).start_prefetch());
        let block = block((id.kind, id.page, id.panel));
        (block, block.shape()[0], Prefetch::new(region, tiles))
    }
}

impl<P: for<'s> Product<B<'s> = MatRef<'s>>> BlockReader<P> for &Scattered<'_> {
    /// The tiles prefetch half of the upcoming rows, and the gathering loop the rest.
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        gathered: &'s mut Gathered,
    ) -> (MatRef<'s>, usize, Prefetch) {
        let panels = id.dims[id.kind as usize].div_ceil(PANEL);
        let mut upcoming = self.upcoming(id.next_page, [id.panel, panels]);
        let for_tiles = upcoming.take_half().map_or(Region::EMPTY, Region::of);
        let block =
            self.gather(id.kind, [id.page, id.panel], |share| upcoming.prefetch(share), gathered);
        (block, block.shape()[0], Prefetch::new(for_tiles, tiles))
    }
}
