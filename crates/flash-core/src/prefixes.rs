//! Finding the sequences of a decode batch that start with the same pages.
//!
//! Such sequences become rows of one strip, so the pages that they share are read once. Key blocks
//! and their merge tree depend only on position, so every row keeps its bits.

use std::cmp::Ordering;
use std::ops::Range;

use tilewise_kv_pack::internal::{PAGE_TOKENS, Pages};

use crate::context::Origin;
use crate::paged::PageList;
use crate::schedule::{BLOCKING, KEY_BLOCK, SegmentPlan};

/// The most rows in a strip of several sequences. By then arithmetic takes far longer than reading
/// the keys, and a taller strip would only need more scratch.
pub(crate) const MAX_SHARED_ROWS: usize = 11 * BLOCKING.tile_rows;
/// Sequences are joined only if they share one key in this many. A joined strip reads the other
/// keys somewhat slower, since it prefetches nothing from one key block to the next.
const LEAST_SHARE: usize = 3;

/// A sequence that could share a strip.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Member {
    pub(crate) segment: usize,
    /// The identity of its first page, which tells most sequences apart without another lookup.
    pub(crate) first_page: usize,
    /// The key blocks that it shares with the member before it.
    pub(crate) shared_blocks: usize,
}

impl SegmentPlan {
    /// Whether it starts with a whole key block, and leaves room in a strip for another like it.
    pub(crate) fn can_share(&self, group: usize) -> bool {
        (1..=MAX_SHARED_ROWS / 2).contains(&(self.queries.len() * group))
            && self.nodes.is_empty()
            && self.origin == 0
            && self.seen.start == 0
            && self.seen.end >= KEY_BLOCK
    }
}

/// The identity of each page of a sequence.
enum PageIds<'a> {
    Cached(Pages<'a>),
    Paged(PageList<'a>),
}

impl<'a> PageIds<'a> {
    fn of(context: &Origin<'a>, segment: usize) -> Option<Self> {
        match *context {
            Origin::Tensors(_) => None,
            Origin::Paged(ref paged) => Some(Self::Paged(paged.list(segment))),
            Origin::Cached { cache, layer, sequences } => {
                Pages::new(cache, sequences[segment], layer).ok().map(Self::Cached)
            }
        }
    }

    fn page_tokens(&self) -> usize {
        match self {
            Self::Cached(_) => PAGE_TOKENS,
            Self::Paged(list) => list.page_tokens,
        }
    }

    fn id(&self, page: usize) -> usize {
        match self {
            Self::Cached(pages) => pages.id(page),
            Self::Paged(list) => list.entry(page) as usize,
        }
    }
}

/// The whole key blocks that two members share, and their order by pages.
fn compare(context: &Origin<'_>, segments: &[SegmentPlan], pair: [Member; 2]) -> (usize, Ordering) {
    if pair[0].first_page != pair[1].first_page {
        return (0, pair[0].first_page.cmp(&pair[1].first_page));
    }
    let pair = pair.map(|member| member.segment);
    let [Some(a), Some(b)] = pair.map(|segment| PageIds::of(context, segment)) else {
        return (0, Ordering::Equal);
    };
    let [a_keys, b_keys] = pair.map(|segment| segments[segment].seen.end);
    let (keys, page_tokens) = (a_keys.min(b_keys), a.page_tokens());
    match (0..keys.div_ceil(page_tokens)).find(|&page| a.id(page) != b.id(page)) {
        Some(page) => (page * page_tokens / KEY_BLOCK, a.id(page).cmp(&b.id(page))),
        None => (keys / KEY_BLOCK, a_keys.cmp(&b_keys)),
    }
}

/// Sorts `members` so that those with a common prefix are adjacent, and fills in what each shares.
/// Returns whether joining them would save enough. The context has been checked against `segments`.
pub(crate) fn find(context: &Origin<'_>, segments: &[SegmentPlan], members: &mut [Member]) -> bool {
    if members.len() < 2 || matches!(context, Origin::Tensors(_)) {
        return false;
    }
    for member in &mut *members {
        member.first_page = PageIds::of(context, member.segment).map_or(0, |pages| pages.id(0));
    }
    members.sort_unstable_by(|&a, &b| compare(context, segments, [a, b]).1);
    let mut saved_keys = 0;
    for index in 0..members.len() {
        let pair = [index.saturating_sub(1), index].map(|index| members[index]);
        let blocks = if index == 0 { 0 } else { compare(context, segments, pair).0 };
        let is_enough = blocks * KEY_BLOCK >= segments[pair[1].segment].seen.end / LEAST_SHARE;
        members[index].shared_blocks = if is_enough { blocks } else { 0 };
        saved_keys += members[index].shared_blocks * KEY_BLOCK;
    }
    // Without its kernels for plain rows, the rest of a batch on the caller's pages is slower.
    let all_keys = segments.iter().map(|segment| segment.seen.len()).sum::<usize>();
    saved_keys > if matches!(context, Origin::Paged(_)) { all_keys / LEAST_SHARE } else { 0 }
}

/// Cuts sorted `members` into the fewest strips, of nearly equal numbers of members.
pub(crate) fn strips<'a>(
    members: &'a [Member],
    rows_of: impl Fn(&Member) -> usize + 'a,
) -> impl Iterator<Item = Range<usize>> + 'a {
    let mut end = 0;
    members.chunk_by(|_, next| next.shared_blocks > 0).flat_map(move |family| {
        let (start, len) = (end, family.len());
        end += len;
        let tallest = family.iter().map(&rows_of).max().unwrap_or(1);
        let strips = len.div_ceil(MAX_SHARED_ROWS / tallest);
        (0..strips)
            .map(move |strip| start + strip * len / strips..start + (strip + 1) * len / strips)
    })
}
