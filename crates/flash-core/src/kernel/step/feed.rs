//! Handing out a step's blocks, and fetching those that follow.

use tilewise_kv_pack::internal::Half;
use tilewise_strided::MatRef;
use tilewise_tile::{Lookahead, PANEL, Region, STAGING};

use super::operand::{Operand, Use};
use crate::kernel::source::{Cached, InPlace, Scattered};

/// A block, and the page that is read after its own. Pages count from the sequence's first.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) half: Half,
    pub(super) page: usize,
    pub(super) panel: usize,
    pub(super) next_page: Option<(Half, usize)>,
    /// The head sizes of keys and of values.
    pub(super) dims: [usize; 2],
}

impl Turn {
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

pub(super) trait Feed {
    /// A turn's block, and the fetches that go with it. Turns come in order.
    fn operand<'s>(
        &'s mut self,
        turn: Turn,
        how: Use,
        staging: &'s mut [f32],
    ) -> (Operand<'s>, Lookahead);
}

/// | When | Fetches | Because |
/// |---|---|---|
/// | One or two tiles | The very next block | Each block is then looked up only once |
/// | More tiles | The same panel of the next page | There is time for a longer lead |
/// | A ragged last panel | The same panel of the next page | A small panel has no time to fetch a whole one |
pub(super) struct InPlaceFeed<'a> {
    pub(super) source: &'a InPlace<'a>,
    /// The next block, if it was looked up to be fetched.
    pub(super) upcoming: Option<MatRef<'a>>,
}

impl Feed for InPlaceFeed<'_> {
    #[inline(always)]
    fn operand<'s>(
        &'s mut self,
        turn: Turn,
        how: Use,
        staging: &'s mut [f32],
    ) -> (Operand<'s>, Lookahead) {
        let block = match self.upcoming.take() {
            Some(block) => block,
            None => self.source.block(turn.half, turn.page, turn.panel),
        };
        let by_a_page = how.tiles > 2 || !turn.dims[turn.half as usize].is_multiple_of(PANEL);
        let mut region = Region::EMPTY;
        if let Some((half, page, panel)) = turn.ahead(by_a_page) {
            let block = self.source.block(half, page, panel);
            region = Region::of(block);
            self.upcoming = (!by_a_page).then_some(block);
        }
        (Operand::new(block, how, staging), Lookahead::new(region, how.tiles))
    }
}

impl Feed for &Cached<'_> {
    /// Blocks of nibbles are so small that the very next one would come too late.
    #[inline(always)]
    fn operand<'s>(&'s mut self, turn: Turn, _: Use, _: &'s mut [f32]) -> (Operand<'s>, Lookahead) {
        let block = |(half, page, panel)| self.record(page).nibbles(half, panel);
        let ahead = turn.ahead(true).map_or(&[][..], |next| block(next).announce());
        (Operand::Nibbles(block((turn.half, turn.page, turn.panel)), ahead), Lookahead::none())
    }
}

impl Feed for &Scattered<'_> {
    #[inline(always)]
    fn operand<'s>(
        &'s mut self,
        turn: Turn,
        how: Use,
        staging: &'s mut [f32],
    ) -> (Operand<'s>, Lookahead) {
        let (gathered, staging) = staging.split_at_mut(STAGING);
        let panels = turn.dims[turn.half as usize].div_ceil(PANEL);
        let mut upcoming = self.upcoming(turn.next_page, [turn.panel, panels]);
        let for_tile = upcoming.hand_over().map_or(Region::EMPTY, Region::of);
        let block = self.gather(
            turn.half,
            [turn.page, turn.panel],
            |share| upcoming.fetch(share),
            gathered,
        );
        // It is wide already, so no number of bands makes another copy worth while.
        (Operand::new(block, Use { bands: 1, ..how }, staging), Lookahead::new(for_tile, how.tiles))
    }
}
