//! Handing out a step's blocks, and prefetching those that follow.

use tilewise_kv_pack::internal::Half;
use tilewise_strided::MatRef;
use tilewise_tile::nibbles::{NibbleBlock, Nibbles};
use tilewise_tile::{PANEL, Prefetch, Product, Region};

use crate::kernel::source::{Cached, Gathered, InPlace, Scattered};

/// A block, and the page that is read after its own. Pages count from the sequence's first.
#[derive(Clone, Copy)]
pub(super) struct BlockId {
    pub(super) half: Half,
    pub(super) page: usize,
    pub(super) panel: usize,
    pub(super) next_page: Option<(Half, usize)>,
    /// The head sizes of keys and of values.
    pub(super) dims: [usize; 2],
}

impl BlockId {
    /// The very next block, or the same panel of the next page.
    #[inline(always)]
    fn ahead(&self, by_a_page: bool) -> Option<(Half, usize, usize)> {
        let has = |half: Half, panel: usize| panel * PANEL < self.dims[half as usize];
        let ((half, page), panel) = match self.panel + 1 {
            _ if by_a_page => (self.next_page?, self.panel),
            following if has(self.half, following) => ((self.half, self.page), following),
            _ => (self.next_page?, 0),
        };
        has(half, panel).then_some((half, page, panel))
    }
}

/// A source of blocks in the form that the product `P` takes.
pub(super) trait Feed<P: Product> {
    /// A block, its depth, and what to prefetch while so many `tiles` multiply it. Blocks are asked
    /// for in order.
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
pub(super) struct InPlaceFeed<'a> {
    pub(super) source: &'a InPlace<'a>,
    /// The next block, if it was looked up to be prefetched.
    pub(super) upcoming: Option<MatRef<'a>>,
}

impl<P: for<'s> Product<B<'s> = MatRef<'s>>> Feed<P> for InPlaceFeed<'_> {
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        _: &'s mut Gathered,
    ) -> (MatRef<'s>, usize, Prefetch) {
        let block = match self.upcoming.take() {
            Some(block) => block,
            None => self.source.block(id.half, id.page, id.panel),
        };
        let by_a_page = tiles > 2 || !id.dims[id.half as usize].is_multiple_of(PANEL);
        let mut region = Region::EMPTY;
        if let Some((half, page, panel)) = id.ahead(by_a_page) {
            let block = self.source.block(half, page, panel);
            region = Region::of(block);
            self.upcoming = (!by_a_page).then_some(block);
        }
        (block, block.shape()[0], Prefetch::new(region, tiles))
    }
}

impl Feed<Nibbles> for &Cached<'_> {
    /// Blocks of nibbles are so small that prefetching the very next one would be too late.
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        _: &'s mut Gathered,
    ) -> (NibbleBlock<'s>, usize, Prefetch) {
        let block = |(half, page, panel)| self.record(page).nibbles(half, panel);
        let region = id.ahead(true).map_or(Region::EMPTY, |next| block(next).start_prefetch());
        let block = block((id.half, id.page, id.panel));
        (block, block.shape()[0], Prefetch::new(region, tiles))
    }
}

impl<P: for<'s> Product<B<'s> = MatRef<'s>>> Feed<P> for &Scattered<'_> {
    /// The tiles prefetch half of the upcoming rows, and the gathering loop the rest.
    #[inline(always)]
    fn block<'s>(
        &'s mut self,
        id: BlockId,
        tiles: usize,
        gathered: &'s mut Gathered,
    ) -> (MatRef<'s>, usize, Prefetch) {
        let panels = id.dims[id.half as usize].div_ceil(PANEL);
        let mut upcoming = self.upcoming(id.next_page, [id.panel, panels]);
        let for_tiles = upcoming.hand_over().map_or(Region::EMPTY, Region::of);
        let block =
            self.gather(id.half, [id.page, id.panel], |share| upcoming.prefetch(share), gathered);
        (block, block.shape()[0], Prefetch::new(for_tiles, tiles))
    }
}
