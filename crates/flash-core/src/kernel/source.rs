//! One KV head of one sequence, as blocks of at most 64 x 64.

use tilewise_kv_pack::internal::{Half, Pages};
use tilewise_strided::{MatRef, Placement, Raw};
use tilewise_tile::panel_range;

use super::segment::SegmentLayout;
use crate::context::Origin;
use crate::job::Job;
use crate::schedule::StripPlan;

pub(super) struct Source<'a> {
    stored: Stored<'a>,
    /// For keys and for values.
    dims: [usize; 2],
}

enum Stored<'a> {
    /// Both are `[keys, dim]`.
    Tensors {
        keys: MatRef<'a>,
        values: MatRef<'a>,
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
            let layout = SegmentLayout::of_vectors(&tensor.layout, strip.segment, tokens.start);
            let offset = if tokens.is_empty() { 0 } else { layout.offset(0, strip.kv_head) };
            tensor.matrix(Placement {
                offset,
                shape: [tokens.len(), dim],
                strides: [layout.token_stride, layout.dim_stride],
            })
        };
        let heads = job.schedule.heads;
        let stored = match job.context {
            Origin::Tensors { keys, values } => Stored::Tensors {
                keys: head_of(keys, heads.dim),
                values: head_of(values, heads.value_dim),
            },
            Origin::Cached { cache, layer, sequences } => {
                let pages = Pages::new(cache, sequences[strip.segment], *layer)
                    .expect("the job checked its handles");
                Stored::Cached { pages, head: strip.kv_head, keys: tokens.len() }
            }
        };
        Self { stored, dims: [heads.dim, heads.value_dim] }
    }

    #[inline]
    pub(super) fn dim(&self, half: Half) -> usize {
        self.dims[usize::from(half == Half::Values)]
    }

    /// The right operand of a product: `[dims, keys]` for keys, and `[keys, dims]` for values.
    #[inline(always)]
    pub(super) fn block(&self, half: Half, page: usize, panel: usize) -> MatRef<'a> {
        match (&self.stored, half) {
            (Stored::Tensors { keys, .. }, Half::Keys) => part_of(keys, page, panel).transposed(),
            (Stored::Tensors { values, .. }, Half::Values) => part_of(values, page, panel),
            (Stored::Cached { pages, head, .. }, Half::Keys) => {
                pages.panel(*head, page, half, panel).transposed()
            }
            (Stored::Cached { pages, head, keys }, Half::Values) => {
                let whole = pages.panel(*head, page, half, panel);
                whole.part(0..panel_range(page, *keys).len(), 0..whole.shape()[1])
            }
        }
    }

    /// A page's scales, if it is quantised.
    #[inline]
    pub(super) fn scales(&self, half: Half, page: usize) -> Option<&'a [f32]> {
        match &self.stored {
            Stored::Tensors { .. } => None,
            Stored::Cached { pages, head, .. } => pages.scales(*head, page, half),
        }
    }
}

#[inline]
fn part_of<'a>(tensor: &MatRef<'a>, page: usize, panel: usize) -> MatRef<'a> {
    let [keys, dim] = tensor.shape();
    tensor.part(panel_range(page, keys), panel_range(panel, dim))
}
