//! What a step fetches while it multiplies a block.
//!
//! | When | Fetches | Because |
//! |---|---|---|
//! | One or two tiles | The very next block | Each block is then looked up only once |
//! | More tiles | The same panel of the next page | There is time for a longer lead |
//! | A ragged last panel | The same panel of the next page | A small panel has no time to fetch a whole one |

use tilewise_kv_pack::internal::Half;
use tilewise_strided::MatRef;
use tilewise_tile::{Lookahead, PANEL, Region};

use crate::kernel::source::Source;

/// Hands out a step's blocks of keys or of values, in order.
pub(super) struct Feed<'a> {
    source: &'a Source<'a>,
    half: Half,
    first_page: usize,
    dim: usize,
    /// The next block, if it was looked up to be fetched.
    upcoming: Option<MatRef<'a>>,
}

impl<'a> Feed<'a> {
    #[inline(always)]
    pub(super) fn new(source: &'a Source<'a>, half: Half, first_page: usize) -> Self {
        Self { source, half, first_page, dim: source.dim(half), upcoming: None }
    }

    #[inline(always)]
    pub(super) fn panels(&self) -> usize {
        self.dim.div_ceil(PANEL)
    }

    #[inline(always)]
    pub(super) fn block(&mut self, page: usize, panel: usize) -> MatRef<'a> {
        match self.upcoming.take() {
            Some(block) => block,
            None => self.source.block(self.half, self.first_page + page, panel),
        }
    }

    /// The fetches that go with a block, over so many `tiles`.
    #[inline(always)]
    pub(super) fn lookahead(
        &mut self,
        [page, panel]: [usize; 2],
        next_page: Option<(Half, usize)>,
        tiles: usize,
    ) -> Lookahead {
        let a_page_ahead = tiles > 2 || !self.dim.is_multiple_of(PANEL);
        let (target, panel) = match panel + 1 {
            _ if a_page_ahead => (next_page, panel),
            following if following < self.panels() => (Some((self.half, page)), following),
            _ => (next_page, 0),
        };
        let mut region = Region::EMPTY;
        if let Some((half, page)) = target
            && panel * PANEL < self.source.dim(half)
        {
            let block = self.source.block(half, self.first_page + page, panel);
            region = Region::of(block);
            self.upcoming = (!a_page_ahead).then_some(block);
        }
        Lookahead::new(region, tiles)
    }
}
