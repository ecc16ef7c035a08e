//! One KV head of one sequence, as blocks of at most 64 x 64.

use tilewise_dtypes::internal::{Block, Raw, panel_range};
use tilewise_kv_pack::internal::{Half, Pages};

use crate::context::Origin;
use crate::job::{Job, Place};
use crate::plan::StripPlan;

pub(super) enum Source<'a> {
    /// Both are `[keys, dim]`.
    Tensors {
        keys: Block<'a>,
        values: Block<'a>,
    },
    Cached {
        pages: Pages<'a>,
        head: usize,
        keys: usize,
    },
}

impl<'a> Source<'a> {
    pub(super) fn new(job: &Job<'a>, strip: &StripPlan) -> Self {
        let tokens = &job.schedule.segments[strip.segment].keys;
        let head_of = |tensor: &Raw<'a>, dim: usize| {
            let place = Place::of_vectors(&tensor.layout, strip.segment, tokens.start);
            let offset = if tokens.is_empty() { 0 } else { place.offset(0, strip.kv_head) };
            tensor.block(offset, [tokens.len(), dim], [place.token_stride, place.dim_stride])
        };
        match job.context {
            Origin::Tensors { keys, values } => {
                let heads = job.schedule.heads;
                Self::Tensors {
                    keys: head_of(keys, heads.dim),
                    values: head_of(values, heads.value_dim),
                }
            }
            Origin::Cached { cache, layer, sequences } => {
                let pages = Pages::new(cache, sequences[strip.segment], *layer)
                    .expect("the job checked its handles");
                Self::Cached { pages, head: strip.kv_head, keys: tokens.len() }
            }
        }
    }

    /// The right operand of a product: `[dims, keys]` for keys, and `[keys, dims]` for values.
    #[inline(always)]
    pub(super) fn block(&self, half: Half, page: usize, panel: usize) -> Block<'a> {
        match (self, half) {
            (Self::Tensors { keys, .. }, Half::Keys) => part_of(keys, page, panel).transposed(),
            (Self::Tensors { values, .. }, Half::Values) => part_of(values, page, panel),
            (Self::Cached { pages, head, .. }, Half::Keys) => {
                pages.panel(*head, page, half, panel).transposed()
            }
            (Self::Cached { pages, head, keys }, Half::Values) => {
                let whole = pages.panel(*head, page, half, panel);
                whole.part(0..panel_range(page, *keys).len(), 0..whole.shape()[1])
            }
        }
    }

    /// A page's scales, if it is quantised.
    #[inline]
    pub(super) fn scales(&self, half: Half, page: usize) -> Option<&'a [f32]> {
        match self {
            Self::Tensors { .. } => None,
            Self::Cached { pages, head, .. } => pages.scales(*head, page, half),
        }
    }
}

#[inline]
fn part_of<'a>(tensor: &Block<'a>, page: usize, panel: usize) -> Block<'a> {
    let [keys, dim] = tensor.shape();
    tensor.part(panel_range(page, keys), panel_range(panel, dim))
}
