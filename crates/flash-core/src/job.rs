//! One run's arguments, checked against the plan.

use std::ops::Range;

use tilewise_dtypes::internal::Format;
use tilewise_dtypes::{Result, ensure};
use tilewise_kv_pack::Storage;
use tilewise_kv_pack::internal::Pages;
use tilewise_simd::Cpu;
use tilewise_strided::Raw;
use tilewise_tile::{Choice, WeightKind, choose};

use crate::context::Origin;
use crate::schedule::{Schedule, SegmentPlan};
use crate::shapes::{BatchSizes, Tokens};
use crate::{Context, Output, Scoring};

/// Everything that the kernel reads and writes. Once this exists, nothing can fail.
pub(crate) struct Job<'a> {
    pub(crate) schedule: &'a Schedule,
    pub(crate) queries: &'a Raw<'a>,
    pub(crate) context: &'a Origin<'a>,
    pub(crate) out: Output<'a>,
    pub(crate) scoring: Scoring<'a>,
    /// The micro-kernel of both products.
    pub(crate) product: Choice,
}

/// The options of a call that has passed [`Job::check`], with their masks broadcast.
pub(crate) struct Checked<'a>(Scoring<'a>);

/// Evaluates `body` with `product` bound to one of those that attention chooses.
macro_rules! with_product {
    ($choice:expr, |$product:ident| $body:expr) => {
        match $choice {
            tilewise_tile::Choice::Floats($product) => $body,
            tilewise_tile::Choice::Bf16Pairs($product) => $body,
            tilewise_tile::Choice::Bf16Tiles($product) => $body,
            tilewise_tile::Choice::Nibbles($product) => $body,
            _ => unreachable!("no other product takes keys and values"),
        }
    };
}
pub(crate) use with_product;

impl<'a> Job<'a> {
    /// Checks the arguments against a schedule of the batch.
    pub(crate) fn check(
        schedule: &Schedule,
        queries: &Raw<'_>,
        context: &Context<'_>,
        out: &Output<'_>,
        scoring: &Scoring<'a>,
    ) -> Result<Checked<'a>> {
        let segments = &schedule.segments[..];
        let sizes = BatchSizes {
            heads: schedule.heads,
            sequences: segments.len(),
            queries: Tokens::of(segments.iter().map(|segment| segment.queries.len())),
            keys: Tokens::of(segments.iter().map(|segment| segment.keys.len())),
        };
        sizes.check_tensors(queries, &context.0, out)?;
        for (index, segment) in segments.iter().enumerate() {
            check_keys(&context.0, index, segment)?;
        }
        sizes.resolve(scoring).map(Checked)
    }

    /// `schedule` is of the batch that the arguments were checked against.
    pub(crate) fn new(
        schedule: &'a Schedule,
        queries: &'a Raw<'a>,
        context: &'a Context<'a>,
        out: Output<'a>,
        Checked(scoring): Checked<'a>,
    ) -> Self {
        // Every float type, and `i8`, is multiplied by the same kernels as `f32`.
        let weights = match context.0 {
            Origin::Cached { cache, .. } if cache.storage() == Storage::Int4 => WeightKind::Nibbles,
            _ => WeightKind::Elements(Format::F32),
        };
        let product =
            choose(weights, scoring.activations, Cpu::current()).expect("floats suit all storage");
        Self { schedule, queries, context: &context.0, out, scoring, product }
    }

    /// The element type of the context, if that is our cache.
    #[inline]
    pub(crate) fn storage(&self) -> Option<Storage> {
        match self.context {
            Origin::Cached { cache, .. } => Some(cache.storage()),
            _ => None,
        }
    }
}

/// Checks that the context holds every key that a segment reads.
fn check_keys(context: &Origin<'_>, index: usize, segment: &SegmentPlan) -> Result<()> {
    let SegmentPlan { keys, seen, .. } = segment;
    match *context {
        Origin::Tensors(_) => Ok(()),
        Origin::Paged(ref paged) => paged.check_sequence(index, keys.len(), seen),
        Origin::Cached { cache, layer, sequences } => {
            let Range { start, end } = Pages::new(cache, sequences[index], layer)?.kept;
            ensure!(
                keys.len() <= end,
                Shape,
                "segment {index} has {} keys, but layer {layer} of its sequence has {end}",
                keys.len()
            );
            ensure!(
                seen.is_empty() || seen.start >= start,
                DroppedKeys,
                "segment {index} sees key {}, but keys before {start} are dropped",
                seen.start
            );
            Ok(())
        }
    }
}
