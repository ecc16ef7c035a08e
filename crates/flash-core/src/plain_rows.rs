//! Deciding when a batch decodes on the kernels for plain rows, and how many heads a strip then takes.

use tilewise_dtypes::internal::Layout;
use tilewise_tile::floats::plain_rows::MAX_GROUP;
use tilewise_tile::{Activations, COLUMN_GROUP, PANEL};

use crate::context::Origin;
use crate::{Heads, Scoring, Segment};

/// A strip reads at least this many elements of each token, if there are that many. With less than
/// 1 KiB of f16, memory is slower and the overhead of each call shows.
const LEAST_ELEMENTS: usize = 512;

/// Whether each sequence has at most one query, with heads that the kernels take.
pub(crate) fn suits_batch(heads: Heads, segments: &[Segment<'_>]) -> bool {
    [heads.dim, heads.value_dim].iter().all(|&dim| dim > 0 && dim.is_multiple_of(COLUMN_GROUP))
        && (1..=MAX_GROUP).contains(&heads.group())
        && most_heads(heads) > 0
        && segments.iter().all(|it| it.queries <= 1 && it.visibility.parents.is_empty())
}

/// Whether the kernels can read the context's rows, and all heads see the same keys.
pub(crate) fn suits_call(context: &Origin<'_>, scoring: &Scoring<'_>) -> bool {
    let tensors = match context {
        Origin::Tensors(tensors) => tensors,
        Origin::Paged(paged) => &paged.tensors,
        Origin::Cached { .. } => return false,
    };
    let varies_by_head = |layout: Layout| matches!(layout.axes().nth_back(2), Some((2.., 1..)));
    let masks = [scoring.mask.map(|(_, layout)| layout), scoring.bias.map(|bias| bias.layout)];
    scoring.activations == Activations::F32
        && !masks.into_iter().flatten().any(varies_by_head)
        && tensors.iter().all(|tensor| tensor.layout.strides().last() == Some(&1))
}

/// The KV heads in a strip: as many as leave a strip for each thread. It does not
/// depend on the number of keys, so that a plan's scratch need not grow while it decodes.
pub(crate) fn heads_per_strip(heads: Heads, sequences: usize, threads: usize) -> usize {
    let for_threads = heads.kv.div_ceil(threads.div_ceil(sequences.max(1)));
    let most = for_threads.max(LEAST_ELEMENTS / heads.dim).min(most_heads(heads));
    heads.kv.div_ceil(heads.kv.div_ceil(most))
}

/// The most KV heads whose accumulators fit in one block of 16 KiB, and so stay in L1.
fn most_heads(heads: Heads) -> usize {
    PANEL / (heads.group() * heads.value_dim.div_ceil(PANEL))
}
